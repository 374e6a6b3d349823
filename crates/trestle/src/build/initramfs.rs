//! A built-in VM's initramfs: init, a layer of Debian's packages and a layer of our own files.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use service_manifest::{FILES_LAYER, INIT_MANIFEST, PACKAGES_LAYER, Step};
use system_plan::{Program, Software};

use super::debian::Layer;
use super::{Builder, Output, can_driver, crates};

const MODULES: &str = "/usr/lib/modules";
const FOLDER: u32 = 0o040_755;
const PLAIN: u32 = 0o100_644;
const EXECUTABLE: u32 = 0o100_755;

impl Builder {
    pub fn initramfs(&self, software: &Software, output: &mut Output) -> Result<Vec<u8>> {
        let linux = self.linux_for(software)?;
        output.inputs.extend(linux.inputs.iter().cloned());
        let mut archive = Archive::default();
        archive.add("/init", &fs::read(self.programs.folder().join("trestle-init"))?)?;
        if !software.packages.is_empty() {
            let layer = Layer::get(&self.cache, &software.packages)?;
            output.inputs.extend(layer.inputs);
            archive.add(PACKAGES_LAYER, &fs::read(layer.image)?)?;
        }
        let mut add =
            |path: &str, contents: &[u8]| archive.add(&format!("{FILES_LAYER}{path}"), contents);
        let mut init = software.init.clone();
        if software.kernel_config.contains(can_driver::OPTION) {
            output.inputs.extend(can_driver::source(&self.cache)?.1);
            init.setup.push(Step::LoadModule(format!("{MODULES}/{}", can_driver::MODULE)));
        }
        add(INIT_MANIFEST, &serde_json::to_vec(&init)?)?;
        for &program in &software.programs {
            let name = Path::new(program.path()).file_name().unwrap_or_default();
            let built = self.programs.folder().join(name);
            add(
                program.path(),
                &fs::read(if program == Program::Module { &linux.module } else { &built })?,
            )?;
        }
        for name in &software.backends {
            add(&format!("/usr/bin/{name}"), &fs::read(self.programs.folder().join(name))?)?;
        }
        let mut folders = Vec::new();
        if !software.kernel_config.is_empty() {
            folders.push((MODULES, linux.stock_modules));
        }
        for wanted in &software.crates {
            folders.push(("/usr/bin", crates::programs(&self.cache, wanted)?));
            output.inputs.extend(crates::inputs(&self.cache, wanted)?);
        }
        for (destination, folder) in folders {
            let files = fs::read_dir(&folder)?.map(|file| Ok(file?.file_name()));
            for name in files.collect::<Result<BTreeSet<_>>>()? {
                add(&format!("{destination}/{}", name.display()), &fs::read(folder.join(name))?)?;
            }
        }
        software.files.iter().try_for_each(|(path, contents)| add(path, contents))?;
        Ok(cpio::newc::trailer(archive.bytes)?)
    }
}

#[derive(Default)]
struct Archive {
    bytes: Vec<u8>,
    folders: BTreeSet<String>,
}

impl Archive {
    fn add(&mut self, path: &str, contents: &[u8]) -> Result<()> {
        let path = path.trim_start_matches('/');
        for (end, _) in path.match_indices('/') {
            if self.folders.insert(path[..end].into()) {
                self.add_entry(&path[..end], FOLDER, &[])?;
            }
        }
        let runs = contents.starts_with(b"#!") || contents.starts_with(b"\x7fELF");
        self.add_entry(path, if runs { EXECUTABLE } else { PLAIN }, contents)
    }

    fn add_entry(&mut self, path: &str, mode: u32, contents: &[u8]) -> Result<()> {
        let len = contents.len().try_into().with_context(|| format!("{path} is too large"))?;
        let mut entry = cpio::NewcBuilder::new(path).mode(mode).write(&mut self.bytes, len);
        entry.write_all(contents)?;
        Ok(entry.finish().map(drop)?)
    }
}
