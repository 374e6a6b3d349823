//! The commands that look after the user's folder and machine.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use system_plan::DEFAULT_SYSTEM;

use crate::build::programs::Programs;
use crate::host::cache::{Cache, remove_folder};
use crate::host::sdk::{Release, Sdk};
use crate::host::tools::{self, BUILD_TOOLS, RUN_TOOLS};
use crate::status::say;

pub fn init(file: &Path) -> Result<()> {
    let written =
        File::create_new(file).and_then(|mut file| file.write_all(DEFAULT_SYSTEM.as_bytes()));
    written.with_context(|| format!("cannot create {}", file.display()))?;
    say(format_args!("wrote {}", file.display()));
    Ok(())
}

/// Installs nothing. Returns whether a system can run on seL4 as things are.
pub fn doctor() -> Result<bool> {
    let cache = Cache::open()?;
    let packages = match tools::missing_packages(&[BUILD_TOOLS, RUN_TOOLS]).as_slice() {
        [] => Ok("installed".into()),
        missing => Err(tools::install_command(missing)),
    };
    let rust = match tools::missing_rust_targets(cache.root(), &tools::BOARD_TARGETS) {
        _ if Programs::shipped().is_some() => {
            Ok("not needed: the board's programs came with this tool".into())
        }
        Ok(missing) if missing.is_empty() => Ok("has the board's targets".into()),
        Ok(missing) => Err(format!("rustup target add {}", missing.join(" "))),
        Err(error) => Err(error.to_string()),
    };
    let sdk = match Sdk::find(&cache) {
        Some(sdk) => sdk
            .map(|sdk| format!("{}, in {}", sdk.version(), sdk.folder().display()))
            .map_err(|error| format!("{error:#}")),
        None => Err(format!(
            "run-qemu downloads it on x86-64, and `--hypervisor kvm` runs without it. By hand:\n{}",
            Release::for_this_machine().instructions(&cache)
        )),
    };
    let findings = [("System packages", packages), ("Rust", rust), ("Microkit SDK", sdk)];
    let mut out = Vec::new();
    for (what, finding) in &findings {
        match finding {
            Ok(detail) => writeln!(out, "ok       {what}: {detail}")?,
            Err(remedy) => {
                writeln!(out, "missing  {what}: {}", remedy.replace('\n', "\n         "))?
            }
        }
    }
    writeln!(out, "The cache is {}.", cache.root().display())?;
    super::print(std::io::stdout(), String::from_utf8(out)?)?;
    Ok(findings.iter().all(|(_, finding)| finding.is_ok()))
}

/// Disks live in state folders, which this never touches.
pub fn clean(with_sdk: bool) -> Result<()> {
    let cache = Cache::open()?;
    cache.claim()?;
    for entry in fs::read_dir(cache.root())? {
        let entry = entry?;
        let is_kept =
            entry.file_name() == "locks" || Sdk::is_folder_name(&entry.file_name()) && !with_sdk;
        if !is_kept && entry.file_type()?.is_dir() {
            remove_folder(&entry.path())?;
        }
    }
    say(format_args!(
        "emptied {}{}",
        cache.root().display(),
        if with_sdk { "" } else { ", but for the SDK" }
    ));
    Ok(())
}
