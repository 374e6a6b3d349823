//! The regions that the planner maps into a PD, at the addresses in [`vm_config::pd::address`].
//! A PD asks only for those that its setup names.
#![expect(unsafe_code, reason = "turning the layout's addresses into references")]

use core::mem::MaybeUninit;

use console_wire::{Port, Records, Ring};
use linked_list_allocator::{Heap, LockedHeap};
use microkit_rt::memory::{self, Foreign, Registers};
use vm_config::PAGE;
use vm_config::pd::{BootWords, FACT_BYTES, VmmSetup, address};
use vm_control::{Desk, Notice};
use vmm::boot::Images;
use vmm::devices::VirtioPages;
use vmm::{Events, Slot};

use crate::timer_page::TimerPage;

const HEAP_BYTES: usize = 512 << 10;
const _: () = assert!(size_of::<Port>() as u64 <= address::PORT_SIZE);
const _: () = assert!(size_of::<Ring>() as u64 <= address::COMPONENT_LOG_SIZE);

#[global_allocator]
static ALLOCATOR: LockedHeap = LockedHeap::empty();

/// Only for a PD's first step.
pub(crate) fn start_heap() {
    static mut HEAP: MaybeUninit<[u8; HEAP_BYTES]> = MaybeUninit::uninit();
    // SAFETY: nothing else names `HEAP`, and nothing that used it before a restart runs again.
    unsafe {
        ALLOCATOR.force_unlock();
        *ALLOCATOR.lock() = Heap::new((&raw mut HEAP).cast(), HEAP_BYTES);
    }
}

pub(crate) fn setup() -> &'static [u8] {
    constant(address::SETUP, address::SETUP_SIZE)
}

pub fn port(index: usize) -> &'static Port {
    // SAFETY: the planner maps it, and a port is all atomics.
    unsafe { memory::shared(address::port(index)) }
}

pub fn records(port: usize) -> &'static Records {
    // SAFETY: the planner maps the logbook, which is all atomics.
    unsafe { memory::shared(address::LOGBOOK + port as u64 * Records::SIZE) }
}

pub fn notice(setup: &VmmSetup) -> Option<&'static Notice> {
    // SAFETY: the planner maps it for such a VM, and it is all atomics.
    setup.vm.awaits_notice.then(|| unsafe { memory::shared(address::NOTICE) })
}

pub fn boot_words(physical: u64) -> Foreign {
    // SAFETY: the planner maps them for the keeper, and no Rust object lives there.
    unsafe { Foreign::new(address::physical(physical), BootWords::BYTES) }
}

pub fn component_log(index: usize) -> &'static Ring {
    // SAFETY: the planner maps one for each component, and a ring is all atomics.
    unsafe { memory::shared(address::component_log(index)) }
}

pub fn timer_page(index: usize) -> &'static TimerPage {
    // SAFETY: the planner maps it, and it is all atomics.
    unsafe { memory::shared(address::timer_page(index)) }
}

pub fn virtio(device: usize) -> VirtioPages<'static> {
    // SAFETY: the planner maps both for each device, and they are all atomics.
    unsafe {
        VirtioPages {
            registers: memory::shared(address::registers(device)),
            link: memory::shared(address::link(device)),
        }
    }
}

pub fn events(setup: &'static VmmSetup) -> Option<Events<'static>> {
    // SAFETY: the planner maps a service VM's event page and links, and they are all atomics.
    setup.vm.is_service.then(|| unsafe {
        let links = setup.vm.served.iter().enumerate();
        let links = links.map(|(index, link)| (memory::shared(address::served_link(index)), link));
        Events::new(memory::shared(address::EVENTS), links.collect())
    })
}

pub fn desk(setup: &VmmSetup) -> Option<&'static Desk> {
    // SAFETY: the planner maps it for a managed guest, and it is all atomics.
    setup.vm.management.is_some().then(|| unsafe { memory::shared(address::DESK) })
}

/// A VMM calls this once.
pub fn slot(setup: &'static VmmSetup) -> Option<Slot<'static>> {
    let config = setup.vm.management.as_ref()?;
    // SAFETY: the planner maps the link, which is all atomics, and maps the store in this PD alone.
    let (link, store) = unsafe {
        let len = config.store_bytes.try_into().ok()?;
        (
            memory::shared(address::CONTROL_LINK),
            core::slice::from_raw_parts_mut(address::STORE as *mut u8, len),
        )
    };
    Some(Slot::new(config, link, desk(setup)?, store))
}

pub fn images(setup: &VmmSetup) -> Images<'static> {
    Images {
        kernel: constant(address::KERNEL, setup.kernel_len as u64),
        initrd: constant(address::INITRD, setup.initrd_len as u64),
    }
}

pub fn ram(setup: &VmmSetup) -> Foreign {
    // SAFETY: the planner maps the VM's RAM there, and no Rust object lives in it.
    unsafe { Foreign::new(address::RAM, setup.memory_bytes) }
}

core::arch::global_asm!(include_str!("stub.s"), lines = const vm_config::INTERRUPT_LINES);

/// Fills the page of code that each vCPU starts in.
pub fn write_stub() {
    // SAFETY: `stub.s` defines it, with that size, among the constants.
    unsafe extern "C" {
        safe static VCPU_STUB: [u8; 512];
    }
    // SAFETY: the planner maps the page there, and no Rust object lives in it.
    unsafe { Foreign::new(address::STUB, PAGE) }.write_through(0, &VCPU_STUB);
}

pub fn device(physical: u64) -> Registers {
    // SAFETY: the planner maps the page of each device that a setup names.
    unsafe { Registers::new(address::physical(physical)) }
}

/// Data that the firmware left at a physical address.
pub fn firmware_data(physical: u64, size: u64) -> &'static [u8] {
    constant(address::physical(physical), size)
}

/// What the boot script copied from the firmware's device tree, if anything.
pub fn firmware_fact(physical: u64) -> Option<&'static [u8]> {
    let (len, value) = firmware_data(physical, FACT_BYTES).split_at(8);
    value.get(..u32::from_le_bytes(*len.first_chunk()?) as usize).filter(|value| !value.is_empty())
}

fn constant(address: u64, size: u64) -> &'static [u8] {
    // SAFETY: the planner maps these regions read-only, and into no VM.
    unsafe { memory::constant(address, size.try_into().expect("a 64-bit target")) }
}
