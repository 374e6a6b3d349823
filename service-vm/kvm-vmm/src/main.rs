//! One boot of one guest on Linux/KVM. The process ends when the guest reboots, and init starts
//! it again. The devices, the boot code and the bridge are those that run on seL4.

mod kvm;
mod monitor;

use std::fs::{self, File};
use std::io::Read;
use std::thread;

use anyhow::{Context, Result};
use console_wire::{Event, Port, Text};
use kvm::{Kvm, Stop};
use monitor::Monitor;
use nix::sys::signal::{SigSet, Signal};
use sel4_virt_sys::Link;
use service_manifest::KvmGuest;
use vhost_bridge::{LocalPort, Settings, serve};
use virtio_mmio_front::RegisterPage;
use vmm::boot::{self, Images};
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
    let mut kvm = Kvm::new(&guest.vm)?;
    let ram = kvm.add_memory(guest.vm.ram)?;
    let (mut pages, mut fronts) = (Vec::new(), Vec::new());
    for (index, (virtio, device)) in guest.vm.virtio.iter().zip(&guest.devices).enumerate() {
        let (registers, link) = (forever(RegisterPage::new_zeroed()), forever(Link::new_zeroed()));
        kvm.add_registers(guest.vm.map.virtio(index), registers)?;
        let window = virtio.pool.map_or_else(
            || Ok(ram.file.try_clone()?),
            |pool| kvm.add_memory(pool).map(|pool| pool.file),
        )?;
        let (port, front) = LocalPort::new(link, window)?;
        thread::spawn(move || {
            let Err(error) = serve(device, port, &Settings::default());
            eprintln!("kvm-vmm: {}: {error:#}", device.label);
        });
        pages.push(VirtioPages { registers, link });
        fronts.push(front);
    }

    let mut seed = [0; 32];
    File::open("/dev/urandom")?.read_exact(&mut seed)?;
    let images = Images { kernel: &fs::read(&guest.kernel)?, initrd: &fs::read(&guest.initrd)? };
    let layout =
        boot::load(&guest.vm, images, Some(seed), |address, bytes| ram.write(address, bytes))?;
    let (lines, vcpus) = kvm.start(&guest.vm, &layout)?;

    let port = forever(Port::new_zeroed());
    let mut devices = Devices::new(&guest.vm, port, None, pages);
    devices.set_page_bytes(layout.page_bytes);
    let monitor = forever(Monitor::new(devices, lines, fronts, port, &guest.ports)?);
    monitor.log(Event::Booting);
    let (stopped, stops) = std::sync::mpsc::channel();
    for mut vcpu in vcpus {
        let stopped = stopped.clone();
        thread::spawn(move || stopped.send(vcpu.run(monitor)));
    }
    let failed = stopped.clone();
    thread::spawn(move || failed.send(monitor.serve_events().map(|never| match never {})));
    // The service VM is the host, so its guests go down with it.
    thread::spawn(move || {
        stopped.send(termination.wait().map(|_| Stop::Reboot).map_err(Into::into))
    });

    match stops.recv()? {
        Ok(Stop::Reboot) => monitor.stop(Event::Rebooting),
        Ok(Stop::Crash) => monitor.stop(Event::Crashed),
        Ok(Stop::PowerOff) => {
            monitor.stop(Event::PoweredOff);
            _ = stops.recv();
        }
        Err(error) => {
            monitor.stop(Event::Panicked(Text::of(format_args!("{error:#}"))));
            return Err(error);
        }
    }
    Ok(())
}
