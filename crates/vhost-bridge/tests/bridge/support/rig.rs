//! One device: a front on the test's thread, and its bridge on another.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use sel4_virt_sys::{CONTROL, Link, Offer, Ring, Session, Window, status};
use service_manifest::ServedDevice;
use store::Store;
use tempfile::TempDir;
use vhost_bridge::{LocalFront, LocalPort, Settings, serve};
use virtio_mmio_front::{Fault, Front, Outcome, RegisterPage, register as reg};
use vmm_sys_util::epoll::{ControlOperation, Epoll, EpollEvent, EventSet};
use zerocopy::FromZeros;

pub const MIB: u64 = 1 << 20;
pub const WINDOW: Window = Window { base: 0x4000_0000, size: 2 * MIB };
pub const PROGRAMS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs");
/// Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// Not in /tmp, which may refuse direct I/O.
fn scratch() -> TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

/// Where [`Rig::start`] puts a queue.
pub fn ring(queue: u64) -> Ring {
    let base = WINDOW.base + queue * 0x4000;
    Ring { size: 16, ready: 1, descriptors: base, available: base + 0x1000, used: base + 0x2000 }
}

pub struct Rig {
    pub link: &'static Link,
    pub page: &'static RegisterPage,
    pub window: File,
    pub fault: Option<Fault>,
    pub port: LocalFront,
    /// Short, as the path of a socket must be.
    pub directory: TempDir,
    pub store: Store,
    _data_disk: TempDir,
    front: Front<'static>,
    unserved: Option<LocalPort>,
}

impl Rig {
    pub fn new() -> Self {
        let link = Box::leak(Box::new(Link::new_zeroed()));
        let page = Box::leak(Box::new(RegisterPage::new_zeroed()));
        let window = tempfile::tempfile_in("/dev/shm").unwrap();
        window.set_len(WINDOW.size).unwrap();
        let (unserved, port) = LocalPort::new(link, window.try_clone().unwrap()).unwrap();
        let device = virtio_mmio_front::Wiring {
            id: 2,
            window: WINDOW,
            has_own_window: false,
            polled: false,
        };
        let front = Front::new(device, page, link);
        let directory = tempfile::tempdir().unwrap();
        let data_disk = scratch();
        let store = Store::new(data_disk.path(), &directory.path().join("store"));
        store.begin(&[]).unwrap();
        let unserved = Some(unserved);
        Self {
            link,
            page,
            window,
            fault: None,
            port,
            directory,
            store,
            _data_disk: data_disk,
            front,
            unserved,
        }
    }

    pub fn serving(device: ServedDevice) -> Self {
        let mut rig = Self::new();
        rig.serve(device, PATIENCE);
        rig
    }

    /// The file of a device's disk, which is made if need be.
    pub fn image(&self, device: &ServedDevice) -> std::path::PathBuf {
        self.store.prepare(&device.storage.as_ref().unwrap().volume).unwrap()
    }

    /// Starts a bridge. A second one replaces the first, which hears nothing more from the front.
    pub fn serve(&mut self, device: ServedDevice, reply_deadline: Duration) {
        let port = self.unserved.take().unwrap_or_else(|| {
            let port;
            (port, self.port) =
                LocalPort::new(self.link, self.window.try_clone().unwrap()).unwrap();
            port
        });
        let settings = Settings {
            run_directory: self.directory.path().join("run"),
            relay_program: env!("CARGO_BIN_EXE_trestle-relay").into(),
            store: self.store.clone(),
            reply_deadline,
            exit_deadline: Duration::from_secs(1),
        };
        thread::spawn(move || serve(&device, port, &settings).unwrap());
    }

    /// A guest's write, which returns when its vCPU would resume.
    pub fn write(&mut self, offset: usize, value: u64) {
        let outcome = self.front.write(offset, 4, || value);
        self.act(outcome);
        self.wait_until("an answer", |rig| !rig.front.is_waiting());
    }

    pub fn wait_until(&mut self, what: &str, done: impl Fn(&Self) -> bool) {
        let epoll = Epoll::new().unwrap();
        let readable = EpollEvent::new(EventSet::IN, 0);
        epoll.ctl(ControlOperation::Add, self.port.as_raw_fd(), readable).unwrap();
        let deadline = Instant::now() + PATIENCE;
        while !done(self) {
            let left = deadline.saturating_duration_since(Instant::now()).as_millis();
            assert!(left > 0, "timed out waiting for {what}");
            let _ = epoll.wait(left.try_into().unwrap(), &mut [EpollEvent::default()]);
            self.poll();
        }
    }

    fn poll(&mut self) {
        self.port.collect().unwrap();
        let outcome = self.front.poll();
        self.act(outcome);
    }

    fn act(&mut self, outcome: Outcome) {
        self.fault = self.fault.or(outcome.fault);
        if outcome.wake_bridge {
            self.port.wake().unwrap();
        }
    }

    /// Waits for an interrupt, and acknowledges it.
    pub fn expect_interrupt(&mut self, cause: u32) {
        self.wait_until("an interrupt", |rig| rig.page.get(reg::INTERRUPT_STATUS) & cause != 0);
        self.write(reg::INTERRUPT_ACK, cause.into());
    }

    pub fn expect_failure(&mut self) {
        self.wait_until("a fault", |rig| rig.fault.is_some());
        assert_eq!(self.fault, Some(Fault::Backend));
    }

    /// Waits until the bridge has answered the latest session.
    pub fn settle(&mut self) {
        self.wait_until("the bridge", |rig| {
            let session = rig.link.bridge_end().read().unwrap();
            rig.link.front_end().read().is_ok_and(|offer| offer.applied == session.generation)
        });
    }

    pub fn offer(&self) -> Offer {
        loop {
            if let Ok(offer) = self.link.front_end().read() {
                return offer;
            }
        }
    }

    pub fn reset(&mut self) {
        self.fault = None;
        self.write(reg::STATUS, 0);
    }

    pub fn write_features(&mut self, features: u64) {
        for half in 0..2 {
            self.write(reg::DRIVER_FEATURES_SEL, half);
            self.write(reg::DRIVER_FEATURES, features >> (32 * half));
        }
    }

    pub fn write_ring(&mut self, queue: u64, ring: Ring) {
        self.write(reg::QUEUE_SEL, queue);
        self.write(reg::QUEUE_NUM, ring.size.into());
        self.write(reg::QUEUE_DESC_LOW, ring.descriptors);
        self.write(reg::QUEUE_DRIVER_LOW, ring.available);
        self.write(reg::QUEUE_DEVICE_LOW, ring.used);
        self.write(reg::QUEUE_READY, ring.ready.into());
    }

    /// Does what a driver does, with every offered feature and queue 0.
    pub fn start(&mut self) {
        self.start_without(0);
    }

    pub fn start_without(&mut self, declined: u64) {
        self.reset();
        let found = status::ACKNOWLEDGE | status::DRIVER;
        self.write(reg::STATUS, found.into());
        self.write_features(self.offer().features & !declined);
        self.write(reg::STATUS, (found | status::FEATURES_OK).into());
        self.write_ring(0, ring(0));
        self.write(reg::STATUS, (found | status::FEATURES_OK | status::DRIVER_OK).into());
        self.settle();
        assert_eq!(self.fault, None);
    }

    /// Publishes a change behind the front's back.
    pub fn forge(&mut self, change: impl FnOnce(&mut Session)) {
        let mut session = self.link.bridge_end().read().unwrap();
        change(&mut session);
        session.generation += 1;
        self.link.front_end().publish(&session);
        self.link.front_end().raise(1 << CONTROL);
        self.port.wake().unwrap();
        self.settle();
    }

    /// Makes queue 0 look as if it had been in use.
    pub fn set_indices(&self, available: u16, used: u16) {
        for (part, index) in [(ring(0).available, available), (ring(0).used, used)] {
            self.window.write_all_at(&index.to_le_bytes(), part - WINDOW.base + 2).unwrap();
        }
    }

    /// The child of this process that was given this rig's socket, and its arguments.
    pub fn backend(&self) -> (Pid, String) {
        self.find_backend().expect("no backend is running")
    }

    fn find_backend(&self) -> Option<(Pid, String)> {
        let socket = self.directory.path().to_str().unwrap();
        let parent = format!("PPid:\t{}\n", Pid::this());
        let child = |entry: fs::DirEntry| {
            let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?);
            let read = |name| fs::read_to_string(entry.path().join(name)).ok();
            let arguments = read("status")?.contains(&parent).then(|| read("cmdline"))??;
            arguments.contains(socket).then_some((pid, arguments))
        };
        fs::read_dir("/proc").unwrap().flatten().find_map(child)
    }

    /// Returns once the bridge has started another.
    pub fn kill_backend(&mut self) {
        let (old, _) = self.backend();
        kill(old, Signal::SIGKILL).unwrap();
        self.wait_until("a new backend", |rig| rig.find_backend().is_some_and(|new| new.0 != old));
    }
}
