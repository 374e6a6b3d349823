//! What an SDK says about one of its builds of seL4.

use std::fs;
use std::path::PathBuf;
use vm_config::PhysicalAddress;

use anyhow::{Context, Result, ensure};
use microkit_rt::abi::ASSUMED;
use object::{Object, elf::FileHeader64, read::elf::ProgramHeader};
use serde::Deserialize;
use system_plan::board::KernelMemory;
use vm_config::pd::KernelNumbers;
use vm_config::{PhysicalRange, RegisterNumbers};

use super::{Sdk, Version};
use crate::build::inputs::Input;
use crate::host::cache::key;
use crate::host::cross_compiler;

type Elf<'a> = object::read::elf::ElfFile<'a, FileHeader64<object::LittleEndian>>;

pub struct Kernel {
    folder: PathBuf,
    /// Such as `rpi4b_2gb/release`.
    name: String,
    version: Version,
}

impl Sdk {
    pub fn kernel(&self, board: &str, config: &str) -> Result<Kernel> {
        let name = format!("{board}/{config}");
        let folder = self.folder.join("board").join(&name);
        let sdk = self.folder.display();
        ensure!(folder.is_dir(), "the SDK in {sdk} has no {config} kernel for {board}");
        Ok(Kernel { folder, name, version: self.version })
    }
}

impl Kernel {
    pub fn read(&self, file: &str) -> Result<Vec<u8>> {
        let path = self.folder.join(file);
        fs::read(&path).with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn sets_traps(&self) -> bool {
        self.version.sets_traps
    }

    /// Its version ends in a hash of its programs.
    pub fn input(&self) -> Result<Input> {
        let programs = walkdir::WalkDir::new(self.folder.join("elf")).min_depth(1);
        let programs =
            programs.sort_by_file_name().into_iter().map(|file| Ok(fs::read(file?.path())?));
        Ok(Input::new([
            &format!("microkit-sdk/{}", self.name),
            &key(self.version.name, programs.collect::<Result<Vec<_>>>()?),
            "GPL-2.0-only for seL4; BSD-2-Clause",
            "https://github.com/seL4/microkit",
        ]))
    }

    pub fn numbers(&self) -> Result<KernelNumbers> {
        let assumed = ASSUMED.iter().map(|(name, _)| *name);
        let values = self.constants(RegisterNumbers::NAMES.into_iter().chain(assumed))?;
        let (registers, others) = values.split_first_chunk().context("constants are missing")?;
        for ((name, ours), theirs) in ASSUMED.iter().zip(others) {
            ensure!(ours == theirs, "this SDK's {name} is {theirs}, and Trestle needs {ours}");
        }
        Ok(KernelNumbers {
            invocations: serde_json::from_slice(&self.read("invocations_all.json")?)?,
            registers: RegisterNumbers(registers.map(i64::cast_unsigned)),
        })
    }

    /// Only a compiler can evaluate the headers' enumerations.
    fn constants<'a>(&self, names: impl Iterator<Item = &'a str>) -> Result<Vec<i64>> {
        let list = names.collect::<Vec<_>>().join(", ");
        let source = format!(
            "#include <microkit.h>\nlong values[] __attribute__((section(\"ours\"))) = {{ {list} }};\n"
        );
        let include = self.folder.join("include");
        let bytes = cross_compiler::section("constants.c", &source, &[&include], "ours")
            .with_context(|| format!("cannot use the headers in {}", include.display()))?;
        Ok(bytes.as_chunks().0.iter().copied().map(i64::from_le_bytes).collect())
    }

    /// The virtual address at which the loader starts it.
    pub fn entry(&self) -> Result<u64> {
        Ok(Elf::parse(&self.read("elf/sel4.elf")?)?.entry())
    }

    pub fn memory(&self) -> Result<KernelMemory> {
        #[derive(Deserialize)]
        struct Platform {
            memory: Vec<Bank>,
        }
        #[derive(Deserialize)]
        struct Bank {
            start: u64,
            end: u64,
        }

        let Platform { memory } = serde_json::from_slice(&self.read("platform_gen.json")?)?;
        let range = |bank: Bank| PhysicalRange {
            base: PhysicalAddress(bank.start),
            size: bank.end - bank.start,
        };
        Ok(KernelMemory {
            banks: memory.into_iter().map(range).collect(),
            kernel_base: PhysicalAddress(self.physical_base("elf/sel4.elf")?),
            loader_base: self.physical_base("elf/loader.elf")?,
        })
    }

    fn physical_base(&self, file: &str) -> Result<u64> {
        let bytes = self.read(file)?;
        let elf = Elf::parse(&bytes)?;
        let loaded = elf.elf_program_headers().iter();
        let loaded = loaded.filter(|header| header.p_type(elf.endian()) == object::elf::PT_LOAD);
        let base = loaded.map(|header| header.p_paddr(elf.endian())).min();
        base.with_context(|| format!("the SDK's {file} is empty"))
    }
}
