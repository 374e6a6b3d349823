//! The guest's side of a split virtqueue (virtio 1.2, 2.7), for tests and benchmarks.

pub mod folder_rig;
pub mod relay_rig;
pub mod rigs;

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering, fence};

use rustix::fs::{MemfdFlags, memfd_create};
use virtio_queue::desc::split::Descriptor;
use virtio_queue::{Queue, QueueState};
use vm_memory::{Bytes, FileOffset, GuestAddress, GuestMemoryMmap};

pub const NEXT: u16 = 1;
pub const WRITE: u16 = 2;
pub const INDIRECT: u16 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Buffer {
    pub address: u64,
    pub len: u32,
    pub flags: u16,
}

impl Buffer {
    pub fn split_at(self, len: u32) -> [Self; 2] {
        [
            Self { len, ..self },
            Self { address: self.address + u64::from(len), len: self.len - len, ..self },
        ]
    }
}

/// Shared memory, which is handed out and never taken back.
#[derive(Clone)]
pub struct Window {
    pub memory: Arc<GuestMemoryMmap>,
    pub file: Arc<File>,
    free: Arc<AtomicU64>,
}

impl Default for Window {
    fn default() -> Self {
        let file = Arc::new(File::from(memfd_create("window", MemfdFlags::CLOEXEC).unwrap()));
        file.set_len(Self::SIZE.into()).unwrap();
        let backing = Some(FileOffset::from_arc(file.clone(), 0));
        let range = (GuestAddress(Self::BASE), Self::SIZE as usize, backing);
        let memory = Arc::new(GuestMemoryMmap::from_ranges_with_files([range]).unwrap());
        Self { memory, file, free: Arc::new(Self::BASE.into()) }
    }
}

impl Window {
    pub const BASE: u64 = 0x4000_0000;
    pub const SIZE: u32 = 32 << 20;
    pub const END: u64 = Self::BASE + Self::SIZE as u64;

    /// A page-aligned buffer for the device to write.
    pub fn writable(&self, len: u32) -> Buffer {
        let pages = u64::from(len).next_multiple_of(4096);
        Buffer { address: self.free.fetch_add(pages, Ordering::Relaxed), len, flags: WRITE }
    }

    /// A page-aligned buffer for the device to read.
    pub fn readable(&self, bytes: &[u8]) -> Buffer {
        let buffer = self.writable(bytes.len().try_into().unwrap());
        self.write(buffer.address, bytes);
        Buffer { flags: 0, ..buffer }
    }

    pub fn read(&self, buffer: Buffer) -> Vec<u8> {
        let mut bytes = vec![0; buffer.len as usize];
        self.memory.read_slice(&mut bytes, GuestAddress(buffer.address)).unwrap();
        bytes
    }

    pub fn write(&self, address: u64, bytes: &[u8]) {
        self.memory.write_slice(bytes, GuestAddress(address)).unwrap();
    }

    /// An indirect table of `buffers`.
    pub fn table(&self, buffers: &[Buffer]) -> Buffer {
        let table = self.writable(u32::try_from(16 * buffers.len()).unwrap());
        for (index, &buffer) in (0..).zip(buffers) {
            let next = (usize::from(index) + 1 < buffers.len()).then_some(index + 1);
            self.describe(table.address, index, buffer, next);
        }
        Buffer { flags: INDIRECT, ..table }
    }

    pub fn describe(&self, table: u64, index: u16, buffer: Buffer, next: Option<u16>) {
        let flags = buffer.flags | next.map_or(0, |_| NEXT);
        let descriptor = Descriptor::new(buffer.address, buffer.len, flags, next.unwrap_or(0));
        self.memory.write_obj(descriptor, GuestAddress(table + 16 * u64::from(index))).unwrap();
    }

    fn load(&self, address: u64) -> u16 {
        self.memory.load(GuestAddress(address), Ordering::Acquire).unwrap()
    }

    fn store(&self, address: u64, value: u16) {
        self.memory.store(value, GuestAddress(address), Ordering::Release).unwrap();
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Used {
    pub head: u16,
    pub len: u32,
}

/// Uses descriptors in rotation, which suits a device that completes in order.
pub struct Driver {
    pub window: Window,
    pub size: u16,
    pub descriptors: u64,
    pub available: u64,
    pub used: u64,
    pub event_idx: bool,
    next_descriptor: u16,
    next_avail: u16,
    next_used: u16,
    calls: Arc<AtomicUsize>,
}

impl Driver {
    pub fn new(window: &Window, size: u16) -> Self {
        let part = |entry_len| window.writable(6 + entry_len * u32::from(size)).address;
        Self {
            window: window.clone(),
            size,
            descriptors: part(16),
            available: part(2),
            used: part(8),
            event_idx: true,
            next_descriptor: 0,
            next_avail: 0,
            next_used: 0,
            calls: Arc::default(),
        }
    }

    /// The queue as a device would be given it, to resume at the used index.
    pub fn queue(&self) -> Queue {
        let state = QueueState {
            max_size: self.size,
            size: self.size,
            next_avail: self.used_index(),
            next_used: self.used_index(),
            event_idx_enabled: self.event_idx,
            ready: true,
            desc_table: self.descriptors,
            avail_ring: self.available,
            used_ring: self.used,
        };
        state.try_into().unwrap()
    }

    /// What a device calls to interrupt this driver.
    pub fn call(&self) -> impl Fn() + Send + 'static {
        let calls = self.calls.clone();
        move || _ = calls.fetch_add(1, Ordering::Relaxed)
    }

    pub fn calls(&self) -> usize {
        self.calls.load(Ordering::Relaxed)
    }

    /// Makes a chain available, and returns its head.
    pub fn add(&mut self, buffers: &[Buffer]) -> u16 {
        let head = self.next_descriptor;
        for (position, &buffer) in buffers.iter().enumerate() {
            let index = self.next_descriptor;
            self.next_descriptor = (index + 1) % self.size;
            let next = (position + 1 < buffers.len()).then_some(self.next_descriptor);
            self.window.describe(self.descriptors, index, buffer, next);
        }
        self.offer(head);
        head
    }

    /// Makes available whatever chain starts at `head`.
    pub fn offer(&mut self, head: u16) {
        self.window.store(self.available + 4 + 2 * u64::from(self.next_avail % self.size), head);
        self.set_available_index(self.next_avail.wrapping_add(1));
    }

    pub fn set_available_index(&mut self, index: u16) {
        self.next_avail = index;
        self.window.store(self.available + 2, index);
    }

    /// Whether the device wants a kick for the chain that was added last.
    pub fn must_kick(&self) -> bool {
        fence(Ordering::SeqCst);
        if self.event_idx {
            let event = self.window.load(self.used + 4 + 8 * u64::from(self.size));
            event.wrapping_add(1) == self.next_avail
        } else {
            self.window.load(self.used) == 0
        }
    }

    /// Asks for a call at the next completion, or for none.
    pub fn want_call(&self, wanted: bool) {
        if self.event_idx {
            let event = self.next_used.wrapping_sub((!wanted).into());
            self.window.store(self.available + 4 + 2 * u64::from(self.size), event);
        } else {
            self.window.store(self.available, (!wanted).into());
        }
        fence(Ordering::SeqCst);
    }

    pub fn used_index(&self) -> u16 {
        self.window.load(self.used + 2)
    }

    pub fn take(&mut self) -> Option<Used> {
        (self.next_used != self.used_index()).then(|| {
            let entry = GuestAddress(self.used + 4 + 8 * u64::from(self.next_used % self.size));
            let [head, len]: [u32; 2] = self.window.memory.read_obj(entry).unwrap();
            self.next_used = self.next_used.wrapping_add(1);
            Used { head: head.try_into().unwrap(), len }
        })
    }

    pub fn take_all(&mut self) -> Vec<Used> {
        std::iter::from_fn(|| self.take()).collect()
    }
}

/// The header of a virtio-blk request.
pub fn block_header(kind: u32, sector: u64) -> Vec<u8> {
    [u64::from(kind), sector].map(u64::to_le_bytes).concat()
}
