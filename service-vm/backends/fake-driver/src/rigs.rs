//! Each device with a fake driver in front of it and a stand-in for its medium behind.

use std::fs;
use std::os::fd::AsFd;
use std::os::unix::net::UnixDatagram;
use std::time::{Duration, Instant};

use backends::{Block, DeviceModel, Image, Net, Progress, Ring};
use tempfile::NamedTempFile;
use virtio_bindings::virtio_blk::VIRTIO_BLK_F_FLUSH;
use virtio_bindings::virtio_net::VIRTIO_NET_F_MRG_RXBUF;

use crate::{Buffer, Driver, Used, Window, block_header};

pub const MERGED: u64 = 1 << VIRTIO_NET_F_MRG_RXBUF;
pub const FLUSH: u64 = 1 << VIRTIO_BLK_F_FLUSH;
pub const IMAGE_LEN: usize = 1 << 20;
pub const OK: u8 = 0;
pub const IO_ERROR: u8 = 1;
pub const UNSUPPORTED: u8 = 2;

pub fn ring(driver: &Driver) -> Ring {
    Ring::new(driver.queue(), driver.window.memory.clone(), driver.call())
}

/// Bytes that differ at every offset that a bug might confuse.
pub fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251 + index / 251).to_le_bytes()[0]).collect()
}

pub fn wait_until(mut is_done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_done() {
        assert!(start.elapsed() < Duration::from_secs(60), "timed out");
        std::thread::sleep(Duration::from_micros(200));
    }
}

/// It lies beside the program, as the system's temporary folder may have no direct I/O.
pub fn image_of(bytes: &[u8]) -> NamedTempFile {
    let folder = std::env::current_exe().unwrap().with_file_name("");
    let file = tempfile::Builder::new().prefix("disk").tempfile_in(folder).unwrap();
    fs::write(&file, bytes).unwrap();
    file
}

pub struct NetRig {
    pub net: Net,
    pub window: Window,
    pub rx: Driver,
    pub tx: Driver,
    /// The far side of the tap.
    pub wire: UnixDatagram,
    /// The device's side, to see what it has left there.
    pub tap: UnixDatagram,
}

impl NetRig {
    pub fn new(size: u16, features: u64) -> Self {
        Self::with_event_idx(size, features, true)
    }

    pub fn with_event_idx(size: u16, features: u64, event_idx: bool) -> Self {
        let (tap, wire) = UnixDatagram::pair().unwrap();
        wire.set_nonblocking(true).unwrap();
        let mut net = Net::new(tap.as_fd().try_clone_to_owned().unwrap()).unwrap();
        let window = Window::default();
        let [rx, tx] = [0, 1].map(|queue| {
            let mut driver = Driver::new(&window, size);
            driver.event_idx = event_idx;
            net.start(queue, ring(&driver), features).unwrap();
            driver
        });
        Self { net, window, rx, tx, wire, tap }
    }

    pub fn work(&mut self) -> Progress {
        self.net.work().unwrap()
    }

    pub fn post(&mut self, count: usize, len: u32) -> Vec<Buffer> {
        let buffers: Vec<_> = (0..count).map(|_| self.window.writable(len)).collect();
        buffers.iter().for_each(|&buffer| _ = self.rx.add(&[buffer]));
        buffers
    }

    pub fn arrive(&mut self, packet: &[u8]) {
        self.wire.send(packet).unwrap();
        self.work();
    }

    pub fn sent(&self) -> Vec<Vec<u8>> {
        queued(&self.wire)
    }
}

pub fn queued(socket: &UnixDatagram) -> Vec<Vec<u8>> {
    let mut packet = vec![0; 1 << 17];
    std::iter::from_fn(|| socket.recv(&mut packet).ok().map(|len| packet[..len].to_vec())).collect()
}

pub struct BlockRig {
    pub block: Block,
    pub window: Window,
    pub driver: Driver,
    pub file: NamedTempFile,
}

impl Default for BlockRig {
    /// The image holds [`pattern`].
    fn default() -> Self {
        Self::open(image_of(&pattern(IMAGE_LEN)), false, 256)
    }
}

impl BlockRig {
    pub fn open(file: NamedTempFile, read_only: bool, size: u16) -> Self {
        Self::serve(Image::open(file.path(), read_only).unwrap(), file, size)
    }

    pub fn serve(image: Image, file: NamedTempFile, size: u16) -> Self {
        let mut block = Block::new(image, 2).unwrap();
        let window = Window::default();
        let driver = Driver::new(&window, size);
        block.start(0, ring(&driver), FLUSH).unwrap();
        Self { block, window, driver, file }
    }

    /// Adds a request, and returns its status byte.
    pub fn add(&mut self, kind: u32, sector: u64, data: &[Buffer]) -> Buffer {
        let (table, status) = block_request(&self.window, kind, sector, data);
        self.driver.add(&[table]);
        status
    }

    pub fn finish(&mut self, count: usize) -> Vec<Used> {
        let mut used = Vec::new();
        wait_until(|| {
            self.block.work().unwrap();
            used.extend(self.driver.take_all());
            used.len() >= count
        });
        used
    }

    /// Runs a request, and returns its status.
    pub fn run(&mut self, kind: u32, sector: u64, data: &[Buffer]) -> u8 {
        let status = self.add(kind, sector, data);
        self.finish(1);
        self.window.read(status)[0]
    }

    pub fn erase(&mut self, kind: u32, sector: u64, count: u32, flags: u32) -> u8 {
        let segment = [sector, u64::from(flags) << 32 | u64::from(count)];
        self.run(kind, 0, &[self.window.readable(&segment.map(u64::to_le_bytes).concat())])
    }

    pub fn contents(&self) -> Vec<u8> {
        fs::read(&self.file).unwrap()
    }
}

/// An indirect table for a request, and its status byte.
pub fn block_request(window: &Window, kind: u32, sector: u64, data: &[Buffer]) -> (Buffer, Buffer) {
    let header = window.readable(&block_header(kind, sector));
    let status = window.writable(1);
    window.write(status.address, &[0xff]);
    (window.table(&[&[header], data, &[status]].concat()), status)
}
