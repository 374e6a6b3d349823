//! Work that must come through a fault unharmed: fio with verification, and a TCP transfer.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use trestle::run::Machine;

use crate::lab::PATIENCE;
use crate::network::LOOPBACK;
use crate::{Lab, script};

const VM: &str = "guest";

/// Reads and writes on `/dev/vda`.
pub struct DiskLoad;

impl DiskLoad {
    pub fn start(machine: &mut Machine, options: &str) -> Result<Self> {
        let fio = "fio --name=load --filename=/dev/vda --size=16m --direct=1 --ioengine=libaio \
                   --iodepth=16 --rw=randwrite --bs=16k --time_based --runtime=2h --verify=crc32c \
                   --verify_backlog=64 --verify_fatal=1 --verify_state_save=0 --thread";
        machine.run(VM, &format!("{fio} {options} --output-format=json >fio.json 2>fio.log &"))?;
        Self.await_progress(machine).map(|()| Self)
    }

    /// Returns once more reads have been verified than were in flight.
    pub fn await_progress(&self, machine: &mut Machine) -> Result<()> {
        machine.run(VM, &script!("await-verified-reads")).map(drop)
    }

    /// Returns the longest that a request took.
    pub fn finish(self, machine: &mut Machine) -> Result<Duration> {
        self.await_progress(machine)?;
        let report = machine.run(VM, &script!("stop-fio"))?;
        let job = serde_json::from_str::<serde_json::Value>(&report)?["jobs"][0].take();
        ensure!(job["error"] == 0 && job["read"]["total_ios"].as_u64() > Some(0), "{job}");
        let longest = ["read", "write"].map(|kind| job[kind]["lat_ns"]["max"].as_u64());
        Ok(Duration::from_nanos(longest.into_iter().flatten().max().unwrap_or(0)))
    }
}

/// One connection to the loopback address, over which the guest echoes numbered blocks.
pub struct TcpLoad {
    shared: Arc<(AtomicU64, AtomicBool)>,
    thread: JoinHandle<Result<Duration>>,
}

impl TcpLoad {
    pub fn start(machine: &mut Machine) -> Result<Self> {
        let (listener, shared) =
            (TcpListener::bind("127.0.0.1:0")?, Arc::<(AtomicU64, AtomicBool)>::default());
        machine.run(VM, &format!("nc {LOOPBACK} {} -e cat &", listener.local_addr()?.port()))?;
        let theirs = shared.clone();
        let thread = thread::spawn(move || {
            let ((rounds, is_stopped), mut longest) = (&*theirs, Duration::ZERO);
            let mut stream = listener.accept()?.0;
            stream.set_read_timeout(Some(PATIENCE))?;
            while !is_stopped.load(Relaxed) {
                let first = rounds.load(Relaxed) << 12;
                let sent: Vec<u8> = (first..first + 4096).flat_map(u64::to_le_bytes).collect();
                let (begun, mut echoed) = (Instant::now(), vec![0; sent.len()]);
                stream.write_all(&sent).and_then(|()| stream.read_exact(&mut echoed))?;
                ensure!(echoed == sent, "the echo differs");
                longest = longest.max(begun.elapsed());
                rounds.fetch_add(1, Relaxed);
            }
            Ok(longest)
        });
        Ok(Self { shared, thread })
    }

    pub fn await_progress(&self, lab: &Lab) -> Result<()> {
        let before = self.shared.0.load(Relaxed);
        lab.wait_for(|| self.shared.0.load(Relaxed) > before + 1 || self.thread.is_finished())?;
        ensure!(!self.thread.is_finished(), "the TCP transfer has broken");
        Ok(())
    }

    /// Returns the longest that an echo took.
    pub fn finish(self) -> Result<Duration> {
        self.shared.1.store(true, Relaxed);
        self.thread.join().expect("it does not panic")
    }
}
