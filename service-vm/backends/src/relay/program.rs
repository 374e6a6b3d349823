//! `trestle-relay`, which serves one queue as the backend's user and under its seccomp list.
//!
//! Its standard input is a socket to the bridge, which sends the files that [`Job`] names and then
//! the job. When the bridge shuts its end down, the relay answers with its debt in nanoseconds.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use sel4_virt_sys::feature;
use service_manifest::Limits;
use vm_memory::{FileOffset, GuestAddress, GuestMemoryMmap};
use vmm_sys_util::epoll::{ControlOperation, Epoll, EpollEvent, EventSet};
use vmm_sys_util::sock_ctrl_msg::ScmSocket;
use zerocopy::{Immutable, IntoBytes, TryFromBytes};

use super::{PrivateRing, Relay, Traffic, refuse};
use crate::{Ring, Serial, seccomp};

/// Waiting for less would spend more on waking than on the requests.
const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
const STOP: u64 = 1;

/// It comes with the window, and the guest's kick and call.
#[derive(Clone, Copy, IntoBytes, TryFromBytes, Immutable)]
#[repr(C)]
pub struct Job {
    pub window_base: u64,
    pub window_size: u64,
    /// The guest's, checked.
    pub ring: sel4_virt_sys::Ring,
    pub features: u64,
    pub traffic: Traffic,
    /// 1 if a [`Forwarding`] follows, and 0 to fail every request.
    pub has_backend: u64,
}

/// It comes with the file of the private rings, and the backend's kick and call.
#[derive(Clone, Copy, IntoBytes, TryFromBytes, Immutable)]
#[repr(C)]
pub struct Forwarding {
    pub ring: sel4_virt_sys::Ring,
    /// Of this queue's ring in that file.
    pub offset: u64,
    /// Zero for no limit.
    pub bytes_per_second: u64,
    pub requests_per_second: u64,
    pub debt_nanoseconds: u64,
    pub serial: Serial,
    /// 0 to leave the serial number to the backend.
    pub has_serial: u32,
}

fn receive<T: TryFromBytes>(mut socket: &UnixStream) -> Result<([File; 3], T)> {
    let file = || socket.recv_with_fd(&mut [0])?.1.context("a file is missing");
    let (files, mut bytes) = ([file()?, file()?, file()?], vec![0; size_of::<T>()]);
    socket.read_exact(&mut bytes)?;
    Ok((files, T::try_read_from_bytes(&bytes).map_err(|_| anyhow!("the job is malformed"))?))
}

fn map(file: File, offset: u64, base: u64, size: u64) -> Result<Arc<GuestMemoryMmap>> {
    let range = (GuestAddress(base), size.try_into()?, Some(FileOffset::new(file, offset)));
    Ok(Arc::new(GuestMemoryMmap::from_ranges_with_files([range])?))
}

/// An eventfd is full only after 2^64 writes.
fn signaller(eventfd: File) -> impl Fn() + Send {
    move || _ = (&eventfd).write(&1u64.to_ne_bytes())
}

/// The device's side of the ring, from its first outstanding request.
fn guest_ring(job: &Job, window: File, call: File) -> Result<Ring> {
    let memory = map(window, 0, job.window_base, job.window_size)?;
    Ring::resume(job.ring, job.features, memory, signaller(call))
}

/// Calls `work` at each signal, and after the pause that it asks for, until the bridge says stop.
fn until_stopped(
    bridge: &UnixStream,
    signals: &[&File],
    mut work: impl FnMut() -> Result<Option<Duration>>,
) -> Result<()> {
    let epoll = Epoll::new()?;
    epoll.ctl(ControlOperation::Add, bridge.as_raw_fd(), EpollEvent::new(EventSet::IN, STOP))?;
    for signal in signals {
        // Every write is an edge, so the eventfd never has to be read.
        let edge = EpollEvent::new(EventSet::IN | EventSet::EDGE_TRIGGERED, 0);
        epoll.ctl(ControlOperation::Add, signal.as_raw_fd(), edge)?;
    }
    seccomp::confine()?;
    loop {
        let timeout = match work()? {
            None => -1,
            Some(Duration::ZERO) => 0,
            Some(pause) => pause.max(SHORTEST_PAUSE).as_millis().try_into().unwrap_or(i32::MAX),
        };
        let mut events = [EpollEvent::default(); 3];
        // An interruption only means looking again.
        let count = epoll.wait(timeout, &mut events).unwrap_or(0);
        if events[..count].iter().any(|event| event.data() == STOP) {
            return Ok(());
        }
    }
}

pub fn run() -> Result<()> {
    let bridge = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    // The seccomp list has `write`, and a socket would use `send`.
    let mut reply = File::from(bridge.as_fd().try_clone_to_owned()?);
    let ([window, kick, call], job) = receive::<Job>(&bridge)?;
    let mut guest = guest_ring(&job, window, call)?;
    if job.has_backend == 0 {
        return until_stopped(&bridge, &[&kick], || {
            Ok(refuse(&mut guest, job.traffic).then_some(Duration::ZERO))
        });
    }
    let ([rings, backend_kick, backend_call], forwarding) = receive::<Forwarding>(&bridge)?;
    let rings = map(rings, forwarding.offset, forwarding.ring.descriptors, PrivateRing::BYTES)?;
    let private =
        PrivateRing::new(rings, forwarding.ring, job.features & feature::INDIRECT_DESC != 0);
    let limits = Limits {
        bytes_per_second: forwarding.bytes_per_second.try_into().ok(),
        requests_per_second: forwarding.requests_per_second.try_into().ok(),
    };
    let start = Instant::now() + Duration::from_nanos(forwarding.debt_nanoseconds);
    let mut relay =
        Relay::new(guest, private, signaller(backend_kick), (job.traffic, limits), start)
            .with_serial((forwarding.has_serial != 0).then_some(forwarding.serial));
    until_stopped(&bridge, &[&kick, &backend_call], || relay.work(Instant::now()))?;
    let debt = relay.finish(Instant::now());
    Ok(reply.write_all(&u64::try_from(debt.as_nanos())?.to_ne_bytes())?)
}
