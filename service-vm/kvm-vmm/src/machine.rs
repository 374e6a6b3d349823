//! A guest on KVM, as the host of its life cycle.

use std::fs::{self, File};
use std::io::Read;
use std::sync::Weak;

use anyhow::{Context, Error, Result};
use service_manifest::KvmGuest;
use virtio_mmio_front::RegisterPage;
use vm_config::Line;
use vmm::boot::{self, Images};
use vmm::devices::Devices;
use vmm::life_cycle::{Host, Life, Scrub};

use crate::kvm::{Kvm, Lines, Memory};
use crate::monitor::Monitor;
use crate::surroundings::Surroundings;
use crate::threads::VcpuThread;

/// What lasts from one boot to the next.
pub struct Parts {
    pub guest: &'static KvmGuest,
    pub ram: Memory,
    pub own_windows: Vec<Memory>,
    pub registers: Vec<&'static RegisterPage>,
    pub devices: Devices<'static>,
    pub surroundings: Surroundings,
}

struct Boot {
    lines: Lines,
    _threads: Vec<VcpuThread>,
}

pub struct Machine {
    pub parts: Parts,
    pub life: Life,
    /// How many vCPUs are waiting for a bridge.
    pub held_vcpus: usize,
    boot: Option<Boot>,
    monitor: Weak<Monitor>,
}

impl Machine {
    pub fn new(parts: Parts, monitor: Weak<Monitor>) -> Self {
        Self { life: Life::new(&parts.guest.vm), parts, held_vcpus: 0, boot: None, monitor }
    }

    pub fn update_lines(&mut self) {
        self.boot.iter_mut().for_each(|boot| boot.lines.set(self.parts.devices.levels()));
    }

    fn new_boot(&mut self) -> Result<Boot> {
        let Parts { guest, ram, own_windows, registers, devices, surroundings } = &mut self.parts;
        devices.reset(&guest.vm, surroundings);
        let mut kvm = Kvm::new(&guest.vm)?;
        [&*ram].into_iter().chain(&*own_windows).try_for_each(|memory| kvm.add_memory(memory))?;
        for (index, page) in registers.iter().enumerate() {
            kvm.add_registers(guest.vm.map.virtio(index).0, page)?;
        }
        let mut seed = [0; 32];
        File::open("/dev/urandom")?.read_exact(&mut seed)?;
        let board = vm_config::FromBoard { seed: Some(seed), serial_number: None };
        let images =
            Images { kernel: &fs::read(&guest.kernel)?, initrd: &fs::read(&guest.initrd)? };
        let layout =
            boot::load(&guest.vm, images, board, |address, bytes| ram.write(address, bytes))?;
        devices.set_page_bytes(layout.page_bytes);
        let (lines, vcpus) = kvm.start(&guest.vm, &layout)?;
        let threads = vcpus.into_iter().map(|vcpu| {
            let monitor = self.monitor.upgrade().context("the process is ending")?;
            VcpuThread::spawn(move |gate| monitor.run_vcpu(vcpu, gate))
        });
        Ok(Boot { lines, _threads: threads.collect::<Result<_>>()? })
    }
}

impl Host<'static> for Machine {
    type Kernel = Surroundings;
    type BootError = String;

    fn life(&mut self) -> &mut Life {
        &mut self.life
    }

    fn devices(&mut self) -> (&mut Devices<'static>, &mut Surroundings) {
        (&mut self.parts.devices, &mut self.parts.surroundings)
    }

    fn start_guest(&mut self) -> Result<(), String> {
        self.boot = Some(self.new_boot().map_err(|error: Error| format!("{error:#}"))?);
        Ok(())
    }

    fn halt_guest(&mut self) {
        self.boot = None;
    }

    fn press_power_button(&mut self) {
        self.boot.iter().for_each(|boot| boot.lines.pulse(Line::PowerButton));
    }

    fn is_holding_guest(&self) -> bool {
        self.held_vcpus != 0
    }

    /// KVM cleans each page as a new VM first touches it, and no guest here is a slot.
    fn scrub(&mut self, _: Scrub, _: u64, _: u64) -> bool {
        false
    }
}
