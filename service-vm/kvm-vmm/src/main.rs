//! One guest on Linux/KVM. The devices, the boot code, the life cycle and the bridge are those that
//! run on seL4.

mod kvm;
mod machine;
mod monitor;
mod surroundings;
mod threads;

use std::fs::{self, File};
use std::thread;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use console_wire::{Event, Port, Stream, Text};
use kvm::Memory;
use machine::Parts;
use monitor::Monitor;
use nix::sys::signal::{SigSet, Signal};
use sel4_virt_sys::Link;
use service_manifest::KvmGuest;
use surroundings::Surroundings;
use vhost_bridge::{LocalPort, Settings, serve};
use virtio_mmio_front::RegisterPage;
use vmm::devices::{Devices, VirtioPages};
use zerocopy::FromZeros;

fn forever<T>(value: T) -> &'static T {
    Box::leak(Box::new(value))
}

fn main() -> Result<()> {
    let manifest = std::env::args_os().nth(1).context("usage: kvm-vmm MANIFEST")?;
    let guest: &KvmGuest = forever(serde_json::from_slice(&fs::read(manifest)?)?);
    let result = run(guest);
    if let Err(error) = &result {
        eprintln!("kvm-vmm: {}: {error:#}", guest.vm.name);
    }
    result
}

fn run(guest: &'static KvmGuest) -> Result<()> {
    let termination = SigSet::from(Signal::SIGTERM);
    termination.thread_block()?;
    let open = |path: &String| {
        File::options().read(true).write(true).open(path).with_context(|| path.clone())
    };
    let serial = guest.ports.iter().map(open).collect::<Result<Vec<_>>>()?;
    let monitor = Monitor::start(assemble(guest, serial[Stream::Log as usize].try_clone()?)?)?;
    for (stream, file) in Stream::ALL.into_iter().zip(serial) {
        let monitor = monitor.clone();
        thread::spawn(move || monitor.feed(stream, file));
    }
    let (ended, ends) = std::sync::mpsc::channel();
    let (failed, serving, leaving) = (ended.clone(), monitor.clone(), monitor.clone());
    thread::spawn(move || failed.send(serving.serve_events().map(|never| match never {})));
    // The service VM is the host, so its guests go down with it.
    thread::spawn(move || {
        ended.send(termination.wait().map(|_| leaving.leave()).map_err(Into::into))
    });
    ends.recv()?
        .inspect_err(|error| monitor.report(Event::Panicked(Text::of(format_args!("{error:#}")))))
}

/// Makes the guest's memory and devices, and starts a bridge for each device.
fn assemble(guest: &'static KvmGuest, serial: File) -> Result<Parts> {
    let ram = Memory::new(guest.vm.ram)?;
    let (mut own_windows, mut pages, mut fronts) = (Vec::new(), Vec::new(), Vec::new());
    for (virtio, device) in guest.vm.virtio.iter().zip(&guest.devices) {
        let (registers, link) = (forever(RegisterPage::new_zeroed()), forever(Link::new_zeroed()));
        let window = virtio.own_window.map(Memory::new).transpose()?;
        let (port, front) =
            LocalPort::new(link, window.as_ref().unwrap_or(&ram).file.try_clone()?)?;
        thread::spawn(move || {
            let Err(error) = serve(device, port, &Settings::default());
            eprintln!("kvm-vmm: {}: {error:#}", device.label);
        });
        own_windows.extend(window);
        pages.push(VirtioPages { registers, link });
        fronts.push(front);
    }
    let registers = pages.iter().map(|pages| pages.registers).collect();
    let port = forever(Port::new_zeroed());
    let surroundings = Surroundings::new(fronts, port, serial);
    let mut devices = Devices::new(&guest.vm, port, None, pages);
    devices.set_wall_clock(SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs(), &surroundings);
    Ok(Parts { guest, ram, own_windows, registers, devices, surroundings })
}
