//! The start of an image that Microkit has written: its loader, and the header that that reads.

use anyhow::{Context, Result, ensure};
use object::{Object, ObjectSymbol};

use crate::host::cross_compiler;
use crate::host::sdk::Kernel;

const MAGIC: u64 = 0x5e14_dead_14de_5ead;
/// The kernel's entry point is among this many words at the header's start.
const HEADER_WORDS: usize = 8;
/// The second half of a vector table is for exceptions from lower levels, and the loader enters none.
const UNUSED_VECTORS: u64 = 0x400;
const LARGE_PAGE: u64 = 2 << 20;
/// More than the IPC buffer and the boot information, which seL4 maps after the initial task.
const TAIL_BYTES: u64 = 16 << 10;

pub struct LoaderImage {
    pub bytes: Vec<u8>,
    /// The address of the first byte.
    base: u64,
    /// Where the header has the kernel's entry point. The kernel's arguments follow it.
    entry_field: u64,
}

fn symbol(loader: &object::File, name: &str) -> Result<u64> {
    let symbol = loader.symbol_by_name(name);
    Ok(symbol.with_context(|| format!("this SDK's loader has no `{name}`"))?.address())
}

impl LoaderImage {
    pub fn new(bytes: Vec<u8>, kernel: &Kernel) -> Result<Self> {
        let (loader, entry) = (kernel.read("elf/loader.elf")?, kernel.entry()?);
        let loader = object::File::parse(&*loader)?;
        let mut image = Self { bytes, base: loader.entry(), entry_field: 0 };
        let header = image.word(symbol(&loader, "loader_data")?)?;
        ensure!(image.word(header)? == MAGIC, "Microkit's image has no header");
        let mut fields = (header..).step_by(8).take(HEADER_WORDS);
        let entry_field = fields.find(|&field| image.word(field).is_ok_and(|word| word == entry));
        image.entry_field = entry_field.context("Microkit's image does not name its kernel")?;
        if !kernel.sets_traps() {
            image.set_traps(symbol(&loader, "arm_vector_table")? + UNUSED_VECTORS, entry)?;
        }
        Ok(image)
    }

    /// Every core leaves the loader for the address in the header, so that is where the code goes in.
    fn set_traps(&mut self, address: u64, kernel_entry: u64) -> Result<()> {
        let mut code = cross_compiler::section("traps.s", include_str!("traps.s"), &[], ".text")?;
        code.extend(kernel_entry.to_le_bytes());
        self.write(address, &code)?;
        self.write(self.entry_field, &address.to_le_bytes())
    }

    /// Microkit's initial task takes the 2 MiB after its own end for scratch space, and forgets its
    /// IPC buffer. If it ends just short of such a boundary, it stops without a word.
    pub fn would_start(&self) -> Result<bool> {
        let physical_end = self.word(self.entry_field + 16)?;
        let end = physical_end.wrapping_sub(self.word(self.entry_field + 24)?);
        Ok(end.next_multiple_of(LARGE_PAGE) - end > TAIL_BYTES)
    }

    fn range(&self, address: u64, len: usize) -> Result<std::ops::Range<usize>> {
        let start = address.checked_sub(self.base).and_then(|start| usize::try_from(start).ok());
        let start = start.filter(|start| start.saturating_add(len) <= self.bytes.len());
        start.map(|start| start..start + len).context("Microkit's image does not match its loader")
    }

    fn word(&self, address: u64) -> Result<u64> {
        Ok(u64::from_le_bytes(self.bytes[self.range(address, 8)?].try_into()?))
    }

    fn write(&mut self, address: u64, bytes: &[u8]) -> Result<()> {
        let range = self.range(address, bytes.len())?;
        self.bytes[range].copy_from_slice(bytes);
        Ok(())
    }
}

#[test]
fn an_initial_task_may_not_end_just_short_of_a_large_page() {
    let starts = |end: u64| {
        let header = [0x80_6000_0000, 0x6024_2000, end, 0x6004_2000].map(u64::to_le_bytes);
        LoaderImage { bytes: header.concat(), base: 0, entry_field: 0 }.would_start().unwrap()
    };
    assert_eq!([0x6103_0000, 0x6104_1000, 0x6105_1000].map(starts), [true, false, true]);
}
