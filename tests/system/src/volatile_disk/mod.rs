//! A board's disk with a volatile write cache, so that a power cut shows a missing flush.
//!
//! The seed decides what a cut leaves of the unflushed writes. Any four seeds in a row, from a
//! multiple of four, leave nothing, some sectors, some 4 KiB blocks and everything.
//!
//! Only `qemu-virt` can have one: QEMU's SD card has no cache, and never sends a flush.

mod cache;
mod exit_watch;

use std::fs::{self, File};
use std::io;
use std::os::unix::net::UnixListener;
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::{Context, Result};
use cache::{Cache, Survivors};
use exit_watch::ExitWatch;
use fastrand::Rng;
use nix::sys::signal::{SIGKILL, kill};
use nix::unistd::Pid;
use trestle::run::nbd::{Connection, Request};
use trestle::run::qemu::option_value;
use trestle::run::state::State;
use trestle::run::{Launch, Machine};
use trestle::storage::Reimport;

use crate::Lab;

const FILE_WORKS: &str = "the volatile disk's file can be read and written";

impl Lab {
    /// As [`Lab::boot`], and on the same disk.
    pub fn boot_volatile(&self, text: &str, seed: u64) -> Result<(Machine, VolatileDisk)> {
        VolatileDisk::boot(self, text, seed, None, Medium::Data)
    }

    /// The same, but it is the disk with the system slots that has the cache.
    pub fn boot_with_volatile_slots(
        &self,
        text: &str,
        seed: u64,
    ) -> Result<(Machine, VolatileDisk)> {
        VolatileDisk::boot(self, text, seed, None, Medium::Slots)
    }

    /// The same, with [`VolatileDisk::cut_after_flushes`] armed before the board starts.
    pub fn boot_volatile_until(
        &self,
        text: &str,
        seed: u64,
        flush: u64,
    ) -> Result<(Machine, VolatileDisk)> {
        VolatileDisk::boot(self, text, seed, Some(flush), Medium::Data)
    }
}

enum Medium {
    Data,
    Slots,
}

/// Dropping it loses all that is unflushed. The next boot needs it to be cut or dropped.
pub struct VolatileDisk(Arc<Mutex<Disk>>);

impl VolatileDisk {
    fn boot(
        lab: &Lab,
        text: &str,
        seed: u64,
        fatal_flush: Option<u64>,
        medium: Medium,
    ) -> Result<(Machine, Self)> {
        assert_ne!(fatal_flush, Some(0), "the first flush is number 1");
        let (layout, socket) = (lab.layout(text)?, lab.path("volatile-disk"));
        let state = State::lock(&lab.path("state"))?;
        let mut peripherals = state.peripherals(&layout, &Reimport::Nothing)?;
        let drive = format!(
            "file.driver=nbd,file.server.type=unix,file.server.path={},discard=unmap",
            option_value(&socket)
        );
        let (replaced, file) = match medium {
            Medium::Data => (&mut peripherals.drive, peripherals.disk.clone()),
            Medium::Slots => (&mut peripherals.slots_drive, peripherals.slots.clone()),
        };
        *replaced = drive;
        if socket.exists() {
            fs::remove_file(&socket)?;
        }
        let listener = UnixListener::bind(socket)?;
        let mut launch = Launch::new(&lab.builder, &lab.platform, &layout, &peripherals)?;
        let file = File::options().read(true).write(true).open(file)?;
        let len = file.metadata()?.len();
        let exit = ExitWatch::attach(&mut launch.qemu)?;
        let machine = lab.start(launch)?;
        let qemu = Pid::from_raw(machine.qemu_id().context("no QEMU")?.cast_signed());
        let cache = Cache::new(file);
        let disk = Disk { cache, seed, qemu, exit, flushes: 0, fatal_flush, is_cut: false };
        let disk = Arc::new(Mutex::new(disk));
        let served = disk.clone();
        std::thread::spawn(move || serve(listener, len, &served));
        Ok((machine, Self(disk)))
    }

    /// Cuts the power now, unless it is cut already, and returns when QEMU has ended.
    pub fn cut(&self, mut machine: Machine) {
        lock(&self.0).cut(machine.qemu_id().is_some());
        // The consoles' last words.
        while machine.step().is_ok() {}
    }

    /// Cuts the power in place of the `nth` flush from now, where 1 is the next. QEMU passes on
    /// only those flushes that follow a write.
    pub fn cut_after_flushes(&self, nth: u64) {
        assert_ne!(nth, 0, "the next flush is number 1");
        let mut disk = lock(&self.0);
        disk.fatal_flush = Some(disk.flushes + nth);
    }

    /// How many have taken effect in this boot.
    pub fn flushes(&self) -> u64 {
        lock(&self.0).flushes
    }

    pub fn is_cut(&self) -> bool {
        lock(&self.0).is_cut
    }
}

impl Drop for VolatileDisk {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            lock(&self.0).lose_power(Survivors::None);
        }
    }
}

fn lock(disk: &Mutex<Disk>) -> MutexGuard<'_, Disk> {
    disk.lock().expect(FILE_WORKS)
}

fn serve(listener: UnixListener, len: u64, disk: &Mutex<Disk>) -> io::Result<()> {
    let mut connection = Connection::open(listener.accept()?.0, len)?;
    // Or QEMU would connect again after a cut, and wait for an answer.
    drop(listener);
    loop {
        let request = connection.request()?;
        let Some(data) = lock(disk).perform(request) else { return Ok(()) };
        connection.answer(&data)?;
    }
}

struct Disk {
    cache: Cache,
    seed: u64,
    qemu: Pid,
    exit: ExitWatch,
    flushes: u64,
    /// The number of the flush that a cut is to replace.
    fatal_flush: Option<u64>,
    is_cut: bool,
}

impl Disk {
    /// None once the power has gone.
    fn perform(&mut self, request: Request) -> Option<Vec<u8>> {
        match request {
            _ if self.is_cut => {}
            Request::Read { offset, len } => {
                return Some(self.cache.read(offset, len).expect(FILE_WORKS));
            }
            Request::Change { change, is_durable } => self.cache.add(change, is_durable),
            // QEMU flushes as it exits, which would hide that the board had not.
            Request::Flush if self.exit.has_begun() => {}
            Request::Flush if self.fatal_flush == Some(self.flushes + 1) => self.cut(true),
            Request::Flush => {
                self.cache.flush().expect(FILE_WORKS);
                self.flushes += 1;
            }
        }
        (!self.is_cut).then(Vec::new)
    }

    fn cut(&mut self, is_qemu_there: bool) {
        if is_qemu_there {
            kill(self.qemu, SIGKILL).expect("QEMU is our child");
        }
        self.lose_power(Survivors::of_seed(self.seed));
    }

    fn lose_power(&mut self, survivors: Survivors) {
        self.is_cut = true;
        self.cache.lose_power(survivors, &mut Rng::with_seed(self.seed)).expect(FILE_WORKS);
    }
}
