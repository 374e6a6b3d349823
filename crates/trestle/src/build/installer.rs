//! Running arm64 install scripts, in QEMU, so that neither root nor binfmt is needed.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};

use super::linux::Linux;
use crate::host::cache::Cache;
use crate::host::process::CommandOutcome;
use crate::host::tools;
use crate::run::qemu::{self, Peripherals, option_value};
use crate::status::Step;

/// The script that runs as process 1, by its name in the root.
pub const SCRIPT: &str = "configure";
/// Its last words, if it succeeds.
const INSTALLED: &str = "Debian is installed";

/// Boots `disk`, whose root is on `device`, with no hypervisor and no way out to any network.
pub fn run(cache: &Cache, disk: &Path, device: &str, step: &mut Step) -> Result<()> {
    step.suspend(|| tools::install(cache, &[tools::RUN_TOOLS]))?;
    let log = tempfile::NamedTempFile::new()?;
    let mut peripherals = Peripherals::new(disk, "52:54:00:00:00:01".into());
    // Nothing watches this QEMU, so an error of the disk must not pause it.
    peripherals.drive += ",cache=unsafe,werror=report,rerror=report";
    peripherals.network += ",restrict=on";
    let mut qemu = qemu::virt(&peripherals, 1);
    qemu.arg("-no-reboot").arg("-kernel").arg(Linux::get(cache)?.image);
    let cmdline = format!("console=ttyAMA0 quiet panic=-1 root={device} rw init=/{SCRIPT}");
    qemu.args(["-append", &cmdline]);
    qemu.args(["-chardev", &format!("stdio,id=log,logfile={}", option_value(log.path()))]);
    qemu.args(["-serial", "chardev:log"]).run_in(step)?;
    let log = String::from_utf8_lossy(&fs::read(log)?).into_owned();
    let lines: Vec<&str> = log.lines().take_while(|line| !line.contains("Kernel panic")).collect();
    let last_lines = lines[lines.len().saturating_sub(25)..].join("\n");
    ensure!(lines.contains(&INSTALLED), "Debian's packages did not install:\n{last_lines}");
    Ok(())
}
