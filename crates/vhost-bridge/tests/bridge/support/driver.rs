//! Lets the `virtio-drivers` crate drive a [`Rig`], copying its buffers through the window.
#![expect(unsafe_code, reason = "the crate's DMA interface is made of raw pointers")]

use std::cell::RefCell;
use std::ptr::NonNull;
use std::rc::Rc;

use sel4_virt_sys::Ring;
use virtio_drivers::device::blk::VirtIOBlk;
use virtio_drivers::transport::{DeviceStatus, DeviceType, InterruptStatus, Transport};
use virtio_drivers::{BufferDirection, Error, Hal, PAGE_SIZE, PhysAddr};
use virtio_mmio_front::register as reg;
use vm_memory::{Bytes, FileOffset, GuestAddress, GuestMemoryBackend, GuestMemoryMmap};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Rig, WINDOW};

pub type Disk = VirtIOBlk<ThroughWindow, Registers>;
pub type SharedRig = Rc<RefCell<Rig>>;

thread_local! {
    /// The window, and the first address in it that has never been handed out.
    static ALLOCATOR: RefCell<Option<(GuestMemoryMmap, u64)>> = const { RefCell::new(None) };
}

/// Maps the rig's window for this thread's drivers. A test does this once.
pub fn share(rig: Rig) -> SharedRig {
    let file = Some(FileOffset::new(rig.window.try_clone().unwrap(), 0));
    let range = (GuestAddress(WINDOW.base), WINDOW.size.try_into().unwrap(), file);
    let memory = GuestMemoryMmap::from_ranges_with_files([range]).unwrap();
    assert!(ALLOCATOR.replace(Some((memory, WINDOW.base))).is_none());
    Rc::new(RefCell::new(rig))
}

pub fn probe(rig: &SharedRig) -> Disk {
    Disk::new(Registers(rig.clone())).unwrap()
}

fn allocate(len: usize) -> (GuestMemoryMmap, GuestAddress) {
    ALLOCATOR.with_borrow_mut(|allocator| {
        let (memory, next) = allocator.as_mut().unwrap();
        let address = GuestAddress(*next);
        *next += len.next_multiple_of(PAGE_SIZE) as u64;
        assert!(*next <= WINDOW.base + WINDOW.size);
        (memory.clone(), address)
    })
}

pub struct ThroughWindow;

// SAFETY: allocations are page-aligned, zeroed and never reused, and stay mapped until the thread
// ends.
unsafe impl Hal for ThroughWindow {
    fn dma_alloc(pages: usize, _: BufferDirection) -> (PhysAddr, NonNull<u8>) {
        let (memory, address) = allocate(pages * PAGE_SIZE);
        (address.0, NonNull::new(memory.get_host_address(address).unwrap()).unwrap())
    }

    unsafe fn dma_dealloc(_: PhysAddr, _: NonNull<u8>, _: usize) -> i32 {
        0
    }

    unsafe fn mmio_phys_to_virt(_: PhysAddr, _: usize) -> NonNull<u8> {
        unreachable!("only the PCI transport maps registers")
    }

    unsafe fn share(buffer: NonNull<[u8]>, _: BufferDirection) -> PhysAddr {
        let (memory, address) = allocate(buffer.len());
        // SAFETY: the caller passes a valid buffer.
        memory.write_slice(unsafe { buffer.as_ref() }, address).unwrap();
        address.0
    }

    unsafe fn unshare(address: PhysAddr, mut buffer: NonNull<[u8]>, direction: BufferDirection) {
        if direction != BufferDirection::DriverToDevice {
            let (memory, _) = allocate(0);
            // SAFETY: the caller passes a valid buffer, which is writable in this direction.
            memory.read_slice(unsafe { buffer.as_mut() }, GuestAddress(address)).unwrap();
        }
    }
}

pub struct Registers(SharedRig);

impl Registers {
    fn get(&self, offset: usize) -> u32 {
        self.0.borrow().page.get(offset)
    }

    fn set(&self, offset: usize, value: impl Into<u64>) {
        self.0.borrow_mut().write(offset, value.into());
    }
}

impl Transport for Registers {
    fn device_type(&self) -> DeviceType {
        DeviceType::Block
    }

    fn read_device_features(&mut self) -> u64 {
        let half = |half: u32| {
            self.set(reg::DEVICE_FEATURES_SEL, half);
            u64::from(self.get(reg::DEVICE_FEATURES)) << (32 * half)
        };
        half(0) | half(1)
    }

    fn write_driver_features(&mut self, features: u64) {
        self.0.borrow_mut().write_features(features);
    }

    fn max_queue_size(&mut self, queue: u16) -> u32 {
        self.set(reg::QUEUE_SEL, queue);
        self.get(reg::QUEUE_NUM_MAX)
    }

    /// The driver polls with no deadline, so the wait for its interrupt happens here.
    fn notify(&mut self, queue: u16) {
        self.set(reg::QUEUE_NOTIFY, queue);
        self.0.borrow_mut().expect_interrupt(reg::USED_BUFFER);
    }

    fn get_status(&self) -> DeviceStatus {
        DeviceStatus::from_bits_retain(self.get(reg::STATUS))
    }

    fn set_status(&mut self, status: DeviceStatus) {
        self.set(reg::STATUS, status.bits());
        assert_eq!(self.0.borrow().fault, None);
    }

    fn set_guest_page_size(&mut self, _: u32) {}

    fn requires_legacy_layout(&self) -> bool {
        false
    }

    fn queue_set(&mut self, queue: u16, size: u32, descriptors: u64, available: u64, used: u64) {
        let ring = Ring { size, ready: 1, descriptors, available, used };
        self.0.borrow_mut().write_ring(queue.into(), ring);
    }

    fn queue_unset(&mut self, queue: u16) {
        if !std::thread::panicking() {
            self.set(reg::QUEUE_SEL, queue);
            self.set(reg::QUEUE_READY, false);
        }
    }

    fn queue_used(&mut self, queue: u16) -> bool {
        self.set(reg::QUEUE_SEL, queue);
        self.get(reg::QUEUE_READY) != 0
    }

    fn ack_interrupt(&mut self) -> InterruptStatus {
        let causes = self.get(reg::INTERRUPT_STATUS);
        self.set(reg::INTERRUPT_ACK, causes);
        InterruptStatus::from_bits_retain(causes)
    }

    fn read_config_generation(&self) -> u32 {
        self.get(reg::CONFIG_GENERATION)
    }

    fn read_config_space<T: FromBytes + IntoBytes>(&self, offset: usize) -> Result<T, Error> {
        let config = self.0.borrow().offer().config;
        Ok(T::read_from_prefix(&config[offset..]).map_err(|_| Error::ConfigSpaceTooSmall)?.0)
    }

    fn write_config_space<T: IntoBytes + Immutable>(
        &mut self,
        _: usize,
        _: T,
    ) -> Result<(), Error> {
        Err(Error::Unsupported)
    }
}
