//! The steps of a VM's set-up.

use std::fs::{self, File};

use anyhow::{Context, Result, ensure};
use nix::kmod::{ModuleInitFlags, finit_module};
use nix::mount::MsFlags;
use service_manifest::Step;

use crate::children::{self, Children};
use crate::root::mount_new;

pub fn run(argv: &[String], children: &Children) -> Result<()> {
    let line = argv.join(" ");
    let status = children.run(&mut children::command(argv));
    let status = status.with_context(|| format!("cannot run `{line}`"))?;
    ensure!(status == 0, "`{line}` ended with status {status}");
    Ok(())
}

pub fn take(step: &Step, children: &Children) -> Result<()> {
    match step {
        Step::Run(argv) => run(argv, children),
        Step::Write { file, value } => fs::write(file, value).context(file.clone()),
        Step::LoadModule(path) => {
            finit_module(File::open(path)?, c"", ModuleInitFlags::empty()).context(path.clone())
        }
        Step::Mount { source, target, kind: Some(kind) } => {
            mount_new(source, target, kind, MsFlags::MS_NOATIME | MsFlags::MS_LAZYTIME, "")
        }
        Step::Mount { source, target, kind: None } => {
            fs::create_dir_all(source)?;
            mount_new(source, target, "", MsFlags::MS_BIND, "")
        }
        Step::BringUp(name) => interfaces::bring_up(name),
        Step::AddBridge { name, mtu } => {
            interfaces::add_bridge(name).and_then(|()| interfaces::set_mtu(name, *mtu))
        }
        Step::AddVlan { name, port, id } => {
            interfaces::bring_up(port).and_then(|()| interfaces::add_vlan(name, port, *id))
        }
        Step::Join { port, bridge } => interfaces::join(port, bridge),
        Step::AddAddress { interface, host, prefix } => {
            interfaces::add_address(interface, *host, *prefix)
        }
    }
}
