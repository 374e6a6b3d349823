//! The two programs, driven over their sockets.

use std::fs;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::path::Path;
use std::process::{Child, Command};
use std::time::Duration;

use fake_driver::{Driver, Window};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;
use vhost::vhost_user::message::{VhostUserConfigFlags, VhostUserHeaderFlag};
use vhost::vhost_user::{Frontend, VhostUserFrontend};
use vhost::{VhostBackend, VhostUserMemoryRegionInfo, VringConfigData};
use virtio_bindings::virtio_blk::{VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT};
use vmm_sys_util::eventfd::{EFD_NONBLOCK, EventFd};

use fake_driver::rigs::{IMAGE_LEN, block_request, image_of, pattern, wait_until};

/// The front end's addresses differ from the guest's by this.
const USER_OFFSET: u64 = 0x7000_0000_0000;

pub struct Process {
    child: Child,
    pub directory: TempDir,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let child = command.current_dir(&directory).args(["--socket", "socket"]).spawn().unwrap();
        Self { child, directory }
    }

    fn net(tap: UnixDatagram) -> Self {
        Self::spawn(Command::new(env!("CARGO_BIN_EXE_trestle-net")).stdin(OwnedFd::from(tap)))
    }

    fn block(image: &Path) -> Self {
        let mut command = Command::new(env!("CARGO_BIN_EXE_trestle-block"));
        Self::spawn(command.args(["--queues", "2", "--image"]).arg(image))
    }

    pub fn connect(&self, window: &Window) -> Frontend {
        // By descriptor, as the full path may be too long for a socket address.
        let directory = fs::File::open(&self.directory).unwrap();
        let path = format!("/proc/self/fd/{}/socket", directory.as_raw_fd());
        let mut stream = None;
        wait_until(|| {
            stream = UnixStream::connect(&path).ok();
            stream.is_some()
        });
        let mut front = Frontend::from_stream(stream.unwrap(), 4);
        front.set_owner().unwrap();
        let features = front.get_features().unwrap();
        let protocol = front.get_protocol_features().unwrap();
        front.set_protocol_features(protocol).unwrap();
        front.set_hdr_flags(VhostUserHeaderFlag::NEED_REPLY);
        front.set_features(features).unwrap();
        share(&front, window);
        front
    }

    pub fn terminate(&self) {
        kill(Pid::from_raw(self.child.id().cast_signed()), Signal::SIGTERM).unwrap();
    }

    pub fn succeeds(&mut self) -> bool {
        wait_until(|| self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap().success()
    }

    /// Whether all its threads stay asleep for a while.
    pub fn is_asleep(&self) -> bool {
        let activity = || -> Vec<String> {
            let threads = fs::read_dir(format!("/proc/{}/task", self.child.id())).unwrap();
            threads
                .map(|it| fs::read_to_string(it.unwrap().path().join("status")).unwrap())
                .collect()
        };
        let before = activity();
        std::thread::sleep(Duration::from_millis(100));
        before == activity() && before.iter().all(|status| status.contains("(sleeping)"))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

fn share(front: &Frontend, window: &Window) {
    let region = VhostUserMemoryRegionInfo {
        guest_phys_addr: Window::BASE,
        memory_size: Window::SIZE.into(),
        userspace_addr: Window::BASE + USER_OFFSET,
        mmap_offset: 0,
        mmap_handle: window.file.as_raw_fd(),
    };
    front.set_mem_table(&[region]).unwrap();
}

pub struct Events {
    pub kick: EventFd,
    call: EventFd,
}

impl Events {
    pub fn start(front: &mut Frontend, queue: usize, driver: &Driver) -> Self {
        let [kick, call] = [(); 2].map(|()| EventFd::new(EFD_NONBLOCK).unwrap());
        let addresses = VringConfigData {
            queue_max_size: driver.size,
            queue_size: driver.size,
            desc_table_addr: driver.descriptors + USER_OFFSET,
            avail_ring_addr: driver.available + USER_OFFSET,
            used_ring_addr: driver.used + USER_OFFSET,
            ..Default::default()
        };
        front.set_vring_num(queue, driver.size).unwrap();
        front.set_vring_base(queue, driver.used_index()).unwrap();
        front.set_vring_addr(queue, &addresses).unwrap();
        front.set_vring_call(queue, &call).unwrap();
        front.set_vring_kick(queue, &kick).unwrap();
        front.set_vring_enable(queue, true).unwrap();
        kick.write(1).unwrap();
        Self { kick, call }
    }

    /// Adds one chain as Linux would, and sleeps on calls until it is used.
    fn round_trip(&self, driver: &mut Driver, chain: fake_driver::Buffer) {
        driver.want_call(true);
        driver.add(&[chain]);
        if driver.must_kick() {
            self.kick.write(1).unwrap();
        }
        wait_until(|| self.call.read().is_ok() && driver.take().is_some());
    }
}

/// Fills a ring with writes, each of its own block.
fn add_writes(driver: &mut Driver) {
    let data = driver.window.readable(&[7; 4096]);
    for block in 0..u64::from(driver.size) {
        driver.add(&[block_request(&driver.window, VIRTIO_BLK_T_OUT, 8 * block, &[data]).0]);
    }
}

fn sparse_image() -> tempfile::NamedTempFile {
    let image = image_of(&[]);
    image.as_file().set_len(4 << 20).unwrap();
    image
}

#[test]
fn packets_cross_both_ways_across_restarts_of_the_rings() {
    let (tap, wire) = UnixDatagram::pair().unwrap();
    let (process, window) = (Process::net(tap), Window::default());
    let mut front = process.connect(&window);
    let (packet, buffer) = (window.readable(&pattern(60)), window.writable(1536));
    for _ in 0..3 {
        let [mut rx, mut tx] = [(); 2].map(|()| Driver::new(&window, 8));
        let events = [Events::start(&mut front, 0, &rx), Events::start(&mut front, 1, &tx)];
        for _ in 0..50 {
            events[1].round_trip(&mut tx, packet);
            assert_eq!(wire.recv(&mut [0; 99]).unwrap(), 60);
            wire.send(&pattern(70)).unwrap();
            events[0].round_trip(&mut rx, buffer);
        }
        assert_eq!([0, 1].map(|queue| front.get_vring_base(queue).unwrap()), [50, 50]);
    }
}

#[test]
fn a_packet_with_nowhere_to_go_leaves_the_daemon_asleep() {
    let (tap, wire) = UnixDatagram::pair().unwrap();
    let (process, window) = (Process::net(tap), Window::default());
    let mut front = process.connect(&window);
    let _events = Events::start(&mut front, 0, &Driver::new(&window, 8));
    wire.send(&pattern(60)).unwrap();
    wait_until(|| process.is_asleep());
}

#[test]
fn reads_go_on_when_the_memory_table_is_replaced() {
    let (image, window) = (image_of(&pattern(IMAGE_LEN)), Window::default());
    let process = Process::block(image.path());
    let mut front = process.connect(&window);
    let mut driver = Driver::new(&window, 8);
    let events = Events::start(&mut front, 1, &driver);
    for _ in 0..20 {
        let data = window.writable(4096);
        events.round_trip(&mut driver, block_request(&window, VIRTIO_BLK_T_IN, 0, &[data]).0);
        assert_eq!(window.read(data), pattern(4096));
        share(&front, &window);
    }
    wait_until(|| process.is_asleep());
}

#[test]
fn config_reads_honour_the_offset() {
    let image = image_of(&pattern(IMAGE_LEN));
    let process = Process::block(image.path());
    let mut front = process.connect(&Window::default());
    let mut read = |offset, len| {
        let flags = VhostUserConfigFlags::empty();
        front.get_config(offset, len, flags, &vec![0; len as usize]).unwrap().1
    };
    assert_eq!(read(0, 8), 2048u64.to_le_bytes());
    assert_eq!(read(34, 2), [2, 0]);
    assert_eq!(read(250, 4), [0; 4]);
}

#[test]
fn a_ring_is_reported_stopped_only_once_its_requests_are_complete() {
    let (image, window) = (sparse_image(), Window::default());
    let process = Process::block(image.path());
    let mut front = process.connect(&window);
    let mut driver = Driver::new(&window, 1024);
    add_writes(&mut driver);
    let _events = Events::start(&mut front, 0, &driver);
    wait_until(|| driver.used_index() > 0);
    let base = front.get_vring_base(0).unwrap();
    assert_eq!(base, u32::from(driver.used_index()));
    assert_eq!(written_blocks(image.path()), base as usize);
}

fn written_blocks(image: &Path) -> usize {
    fs::read(image).unwrap().chunks(4096).filter(|block| block[0] == 7).count()
}

#[test]
fn sigterm_completes_every_write_that_was_begun() {
    let (image, window) = (sparse_image(), Window::default());
    let mut process = Process::block(image.path());
    let mut front = process.connect(&window);
    let mut driver = Driver::new(&window, 1024);
    add_writes(&mut driver);
    let _events = Events::start(&mut front, 0, &driver);
    wait_until(|| driver.used_index() > 0);
    process.terminate();
    assert!(process.succeeds());
    assert_eq!(written_blocks(image.path()), usize::from(driver.used_index()));
}

#[test]
fn after_a_crash_a_new_process_completes_each_request_once() {
    let (image, window) = (sparse_image(), Window::default());
    let mut driver = Driver::new(&window, 1024);
    add_writes(&mut driver);
    for goal in [1, 1024] {
        let process = Process::block(image.path());
        let mut front = process.connect(&window);
        let _events = Events::start(&mut front, 0, &driver);
        wait_until(|| driver.used_index() >= goal);
    }
    assert!(driver.take_all().iter().map(|used| used.head).eq(0..1024));
    assert_eq!(written_blocks(image.path()), 1024);
}

#[test]
fn the_daemon_exits_when_its_connection_closes() {
    let (tap, _wire) = UnixDatagram::pair().unwrap();
    let mut process = Process::net(tap);
    drop(process.connect(&Window::default()));
    assert!(process.succeeds());
}

#[test]
fn sigterm_ends_a_daemon_that_nobody_has_connected_to() {
    let (tap, _wire) = UnixDatagram::pair().unwrap();
    let mut process = Process::net(tap);
    wait_until(|| process.directory.path().join("socket").exists());
    process.terminate();
    assert!(process.succeeds());
}
