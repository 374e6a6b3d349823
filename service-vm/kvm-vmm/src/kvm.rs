//! The kernel seam: KVM supplies the vCPUs, the GIC, the timer and PSCI.
#![expect(unsafe_code, reason = "giving KVM memory, and reading a system register")]

use std::fs::File;
use std::mem::offset_of;
use vm_config::GuestAddress;

use anyhow::{Context, Result, bail};
use kvm_bindings::*;
use kvm_ioctls::{VcpuExit, VcpuFd, VmFd};
use nix::errno::Errno;
use nix::sys::memfd::{MFdFlags, memfd_create};
use virtio_mmio_front::RegisterPage;
use vm_config::{BootLayout, GuestRange, INTERRUPT_LINES, Line, PAGE, VmConfig};
use vm_memory::{Bytes, FileOffset, MmapRegion, VolatileMemory};

/// Each boot has a new one, which leaves nothing of the last in the vCPUs or the GIC.
pub struct Kvm {
    vm: VmFd,
    slots: u32,
}

/// It outlives each boot's [`Kvm`], as the backends have it mapped.
pub struct Memory {
    pub file: File,
    range: GuestRange,
    mapping: &'static MmapRegion,
}

impl Memory {
    pub fn new(range: GuestRange) -> Result<Self> {
        let file = File::from(memfd_create("guest", MFdFlags::MFD_CLOEXEC)?);
        file.set_len(range.size)?;
        let mapping =
            MmapRegion::from_file(FileOffset::new(file.try_clone()?, 0), range.size.try_into()?)?;
        Ok(Self { file, range, mapping: crate::forever(mapping) })
    }

    pub fn write(&self, address: vm_config::GuestAddress, bytes: &[u8]) {
        let offset = usize::try_from(address - self.range.base).expect("a 64-bit target");
        self.mapping.as_volatile_slice().write(bytes, offset).ok();
    }
}

impl Kvm {
    pub fn new(config: &VmConfig) -> Result<Self> {
        let vm = kvm_ioctls::Kvm::new().and_then(|kvm| kvm.create_vm());
        Ok(Self { vm: vm.with_context(|| format!("cannot create {}", config.name))?, slots: 0 })
    }

    pub fn add_memory(&mut self, memory: &Memory) -> Result<()> {
        self.add_slot(memory.range, memory.mapping.as_ptr(), 0)
    }

    pub fn add_registers(&mut self, base: u64, page: &'static RegisterPage) -> Result<()> {
        self.add_slot(
            GuestRange { base: GuestAddress(base), size: PAGE },
            std::ptr::from_ref(page).cast(),
            KVM_MEM_READONLY,
        )
    }

    fn add_slot(&mut self, range: GuestRange, memory: *const u8, flags: u32) -> Result<()> {
        self.slots += 1;
        let region = kvm_userspace_memory_region {
            slot: self.slots,
            flags,
            guest_phys_addr: range.base.0,
            memory_size: range.size,
            userspace_addr: memory as u64,
        };
        // SAFETY: both callers pass memory that is never freed, and that Rust reaches only by
        // volatile or atomic accesses.
        Ok(unsafe { self.vm.set_user_memory_region(region) }?)
    }

    pub fn start(self, config: &VmConfig, layout: &BootLayout) -> Result<(Lines, Vec<Vcpu>)> {
        let type_ = kvm_device_type_KVM_DEV_TYPE_ARM_VGIC_V2;
        let gic = self.vm.create_device(&mut kvm_create_device { type_, fd: 0, flags: 0 })?;
        let vcpus = (0..config.vcpus).map(|index| self.add_vcpu(index as u64, layout));
        let vcpus = vcpus.collect::<Result<_>>()?;
        for (group, attribute, value) in [
            (KVM_DEV_ARM_VGIC_GRP_ADDR, KVM_VGIC_V2_ADDR_TYPE_DIST, config.map.distributor()),
            (KVM_DEV_ARM_VGIC_GRP_ADDR, KVM_VGIC_V2_ADDR_TYPE_CPU, config.map.cpu_interface()),
            (KVM_DEV_ARM_VGIC_GRP_NR_IRQS, 0, GuestAddress(INTERRUPT_LINES as u64)),
            (KVM_DEV_ARM_VGIC_GRP_CTRL, KVM_DEV_ARM_VGIC_CTRL_INIT, GuestAddress(0)),
        ] {
            let addr = &raw const value as u64;
            gic.set_device_attr(&kvm_device_attr {
                flags: 0,
                group,
                attr: attribute.into(),
                addr,
            })?;
        }
        Ok((Lines { vm: self.vm, levels: 0 }, vcpus))
    }

    fn add_vcpu(&self, index: u64, layout: &BootLayout) -> Result<Vcpu> {
        let (vcpu, mut init) = (self.vm.create_vcpu(index)?, kvm_vcpu_init::default());
        self.vm.get_preferred_target(&mut init)?;
        init.features[0] =
            1 << KVM_ARM_VCPU_PSCI_0_2 | u32::from(index != 0) << KVM_ARM_VCPU_POWER_OFF;
        vcpu.vcpu_init(&init)?;
        let entry = [(offset_of!(user_pt_regs, pc), layout.kernel), (0, layout.device_tree)];
        for (offset, value) in entry {
            let id = KVM_REG_ARM64
                | KVM_REG_SIZE_U64
                | u64::from(KVM_REG_ARM_CORE)
                | (offset as u64 / 4);
            vcpu.set_one_reg(id, &value.0.to_le_bytes())?;
        }
        Ok(Vcpu(vcpu))
    }
}

/// The inputs of the kernel's GIC.
pub struct Lines {
    vm: VmFd,
    levels: u128,
}

impl Lines {
    pub fn set(&mut self, levels: u128) {
        for line in vmm::set_bits(std::mem::replace(&mut self.levels, levels) ^ levels) {
            self.drive(line.to_le_bytes()[0], levels >> line & 1 != 0);
        }
    }

    pub fn pulse(&self, line: Line) {
        [true, false].into_iter().for_each(|is_high| self.drive(line.number(), is_high));
    }

    fn drive(&self, line: u8, is_high: bool) {
        let irq = KVM_ARM_IRQ_TYPE_SPI << KVM_ARM_IRQ_TYPE_SHIFT | u32::from(line);
        self.vm.set_irq_line(irq, is_high).expect("the GIC has every line");
    }
}

/// Why a vCPU has left the guest.
pub enum Exit<'a> {
    Read(u64, &'a mut [u8]),
    Write(u64, &'a [u8]),
    /// An access that the syndrome does not describe.
    BadAccess,
    Interrupted,
    Reset,
    WarmReset,
    PowerOff,
}

pub struct Vcpu(VcpuFd);

impl Vcpu {
    pub fn run(&mut self) -> Result<Exit<'_>> {
        const WARM: u64 = KVM_SYSTEM_EVENT_RESET_FLAG_PSCI_RESET2 as u64;
        Ok(match self.0.run() {
            Ok(VcpuExit::MmioRead(address, data)) => Exit::Read(address, data),
            Ok(VcpuExit::MmioWrite(address, data)) => Exit::Write(address, data),
            Ok(VcpuExit::SystemEvent(KVM_SYSTEM_EVENT_RESET, [WARM, ..])) => Exit::WarmReset,
            Ok(VcpuExit::SystemEvent(KVM_SYSTEM_EVENT_RESET, _)) => Exit::Reset,
            Ok(VcpuExit::SystemEvent(..)) => Exit::PowerOff,
            Ok(other) => bail!("unexpected exit {other:?}"),
            Err(error) if error.errno() == Errno::EINTR as i32 => Exit::Interrupted,
            Err(error) if error.errno() == Errno::ENOSYS as i32 => Exit::BadAccess,
            Err(error) => return Err(error.into()),
        })
    }

    pub fn abort_access(&mut self) -> Result<()> {
        let mut events = kvm_vcpu_events::default();
        events.exception.ext_dabt_pending = 1;
        Ok(self.0.set_vcpu_events(&events)?)
    }
}

/// The rate of the system counter, in whose ticks a guest sets its watchdog.
pub fn counter_frequency() -> u64 {
    let hertz;
    // SAFETY: Linux lets a process read this register, and reading it changes nothing.
    unsafe { std::arch::asm!("mrs {}, cntfrq_el0", out(reg) hertz, options(nomem, nostack)) };
    hertz
}
