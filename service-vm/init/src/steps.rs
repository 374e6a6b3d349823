//! The steps of a VM's set-up.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use nix::kmod::{ModuleInitFlags, finit_module};
use nix::mount::MsFlags;
use service_manifest::Step;

use crate::children::Children;
use crate::disk;
use crate::identity::Identity;
use crate::root::mount_new;

/// It gets its parameters from the kernel's command line, as if it were built in.
pub fn load_module(path: &str) -> Result<()> {
    let name = Path::new(path).file_stem().unwrap_or_default().to_string_lossy().replace('-', "_");
    let line = fs::read_to_string("/proc/cmdline")?;
    let words = line.split_whitespace().filter_map(|word| word.split_once('.'));
    let own = words.filter(|(module, _)| module.replace('-', "_") == name);
    let parameters = Vec::from_iter(own.map(|(_, parameter)| parameter)).join(" ");
    finit_module(File::open(path)?, &CString::new(parameters)?, ModuleInitFlags::empty())
        .with_context(|| format!("cannot load {path}"))
}

/// `owner` gets a new disk that is mounted where the root has no folder.
pub fn take(step: &Step, children: &Children, owner: Option<&Identity>) -> Result<()> {
    match step {
        Step::Run(argv) => children.succeed(children.built_in_command(argv), argv),
        Step::Write { file, value } => fs::write(file, value).context(file.clone()),
        Step::Append { file, text } => {
            let opened = File::options().append(true).open(file);
            opened.and_then(|mut it| it.write_all(text.as_bytes())).context(file.clone())
        }
        Step::MountDisk { serial, target, read_only } => {
            disk::mount(serial, target, *read_only, owner, children)
                .with_context(|| format!("cannot mount the disk {serial} at {target}"))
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
        Step::AddDefaultRoute(gateway) => interfaces::add_default_route(*gateway),
    }
}
