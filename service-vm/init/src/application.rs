//! Making a container's or a root file system's image the root.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::mount::{MsFlags, mount};
use nix::unistd::{chdir, pivot_root};
use service_manifest::{Application, BUILT_IN_ROOT, CONTAINER_PROCESS, Service, Verity};

use crate::disk;
use crate::root::{NONE, make_way, mount_new, mount_overlay};

const IMAGE: &str = "/application/image";
const ROOT: &str = "/application/root";
const RESOLVER: &str = "/etc/resolv.conf";

/// Returns the container's service, with what its image adds.
pub fn enter(application: &Application, hostname: &str) -> Result<Option<Service>> {
    let device = disk::find(&application.serial).context("cannot find the application's root")?;
    let device = match &application.verity {
        Some(verity) => verify_reads(&device, verity)?,
        None => device,
    };
    mount_new(&device, IMAGE, "ext4", MsFlags::MS_RDONLY, "")?;
    let mut container = application.container.clone();
    if let Some(service) = &mut container {
        let defaults = serde_json::from_slice(&fs::read(format!("{IMAGE}{CONTAINER_PROCESS}"))?)?;
        service.process = service.process.clone().or(defaults);
        // As under a container engine, where images count on it.
        fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0")?;
    }
    mount_overlay(&[IMAGE], "/application/changes", ROOT)?;
    let hosts = fs::read("/etc/hosts")?;
    // The DHCP client stays in the built-in root.
    make_way(RESOLVER.as_ref())?;
    symlink(format!("/proc/1/root{RESOLVER}"), RESOLVER)?;

    let old_root = format!("{ROOT}{BUILT_IN_ROOT}");
    fs::create_dir_all(&old_root)?;
    pivot_root(ROOT, old_root.as_str())?;
    chdir("/")?;
    for folder in ["/dev", "/proc", "/sys"] {
        fs::create_dir_all(folder)?;
        let source = format!("{BUILT_IN_ROOT}{folder}");
        mount(Some(source.as_str()), folder, NONE, MsFlags::MS_BIND | MsFlags::MS_REC, NONE)?;
    }
    ["/etc", "/root"].iter().try_for_each(fs::create_dir_all)?;
    container.iter().flat_map(|it| &it.process.folder).try_for_each(fs::create_dir_all)?;
    // What an image has in these tells of the machine that built it.
    replace(RESOLVER, "")?;
    replace("/etc/hostname", format!("{hostname}\n"))?;
    let own_hosts = fs::read("/etc/hosts").ok().filter(|_| container.is_none());
    replace("/etc/hosts", [hosts, own_hosts.unwrap_or_default()].concat())?;
    Ok(container)
}

/// Returns a device that fails each read of `disk` that is not what the boot image was built with.
fn verify_reads(disk: &str, Verity { data_bytes, hash }: &Verity) -> Result<String> {
    let (sectors, blocks) = (data_bytes / 512, data_bytes / 4096);
    let table =
        format!("0 {sectors} verity 1 {disk} {disk} 4096 4096 {blocks} {blocks} sha256 {hash} -");
    let mut dmsetup = Command::new("/usr/sbin/dmsetup");
    dmsetup.args(["create", "root", "--readonly", "--noudevsync", "--table", &table]);
    ensure!(dmsetup.status()?.success(), "cannot set up the check of the application's root");
    // The VM has no other such device yet.
    Ok("/dev/dm-0".into())
}

pub fn replace(file: &str, contents: impl AsRef<[u8]>) -> Result<()> {
    make_way(file.as_ref()).and_then(|()| fs::write(file, contents)).context(file.to_owned())
}
