//! The regions that the plan maps into a PD, at the addresses in [`vm_config::pd::address`].
//! A PD asks only for those that its setup names.
#![expect(unsafe_code, reason = "turning the plan's addresses into references")]

use core::mem::MaybeUninit;

use console_wire::Port;
use linked_list_allocator::LockedHeap;
use microkit_rt::memory::{self, Foreign, Registers};
use vm_config::pd::{FACT_BYTES, VmmSetup, address};
use vmm::Events;
use vmm::boot::Images;
use vmm::devices::VirtioPages;

const HEAP_BYTES: usize = 512 << 10;
const _: () = assert!(size_of::<Port>() as u64 <= address::PORT_SIZE);

#[global_allocator]
static ALLOCATOR: LockedHeap = LockedHeap::empty();

pub(crate) fn start_heap() {
    static mut HEAP: MaybeUninit<[u8; HEAP_BYTES]> = MaybeUninit::uninit();
    let mut allocator = ALLOCATOR.lock();
    assert!(allocator.size() == 0);
    // SAFETY: nothing else names `HEAP`, and the assertion lets it be given away only once.
    unsafe { allocator.init((&raw mut HEAP).cast(), HEAP_BYTES) };
}

pub(crate) fn setup() -> &'static [u8] {
    constant(address::SETUP, address::SETUP_SIZE)
}

pub fn port(index: usize) -> &'static Port {
    // SAFETY: the plan maps it, and a port is all atomics.
    unsafe { memory::shared(address::port(index)) }
}

pub fn virtio(device: usize) -> VirtioPages<'static> {
    // SAFETY: the plan maps both for each device, and they are all atomics.
    unsafe {
        VirtioPages {
            registers: memory::shared(address::registers(device)),
            link: memory::shared(address::link(device)),
        }
    }
}

pub fn events(setup: &'static VmmSetup) -> Option<Events<'static>> {
    // SAFETY: the plan maps a service VM's event page and links, and they are all atomics.
    setup.vm.is_service.then(|| unsafe {
        let links = setup.vm.served.iter().enumerate();
        let links = links.map(|(index, link)| (memory::shared(address::served_link(index)), link));
        Events::new(memory::shared(address::EVENTS), links.collect())
    })
}

pub fn images(setup: &VmmSetup) -> Images<'static> {
    Images {
        kernel: constant(address::KERNEL, setup.kernel_len as u64),
        initrd: constant(address::INITRD, setup.initrd_len as u64),
    }
}

pub fn ram(setup: &VmmSetup) -> Foreign {
    // SAFETY: the plan maps the VM's RAM there, and no Rust object lives in it.
    unsafe { Foreign::new(address::RAM, setup.vm.ram.size) }
}

pub fn device(physical: u64) -> Registers {
    // SAFETY: the plan maps the page of each device that a setup names.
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
    // SAFETY: the plan maps these regions read-only, and into no VM.
    unsafe { memory::constant(address, size.try_into().expect("a 64-bit target")) }
}
