//! The vhost-user session around a device: one connection, one worker thread, a clean exit.

use std::convert::Infallible;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, Weak};
use std::{process, thread};

use anyhow::{Context, anyhow};
use nix::sys::signal::{SigSet, Signal};
use vhost::vhost_user::{self, Listener, VhostUserProtocolFeatures, VhostUserVirtioFeatures};
use vhost_user_backend::{
    Error, VhostUserBackend, VhostUserDaemon, VringEpollHandler, VringMutex, VringT,
};
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};
use virtio_queue::{Queue, QueueT};
use vm_memory::{GuestAddressSpace, GuestMemoryAtomic, GuestMemoryMmap};
use vmm_sys_util::epoll::EventSet;
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use crate::device::feature_mask;
use crate::{DeviceModel, MAX_QUEUE_SIZE, Progress, Ring, log};

const EDGE: EventSet = EventSet::IN.union(EventSet::EDGE_TRIGGERED);
/// Above every queue's number, so that the library passes the event on without reading anything.
const WORK: u64 = u16::MAX as u64;

#[derive(clap::Args)]
pub struct Options {
    /// Where to listen for the front end
    #[arg(long, value_name = "PATH")]
    socket: PathBuf,
    /// Rely on the front end to follow every call with a kick
    #[arg(long)]
    polled: bool,
}

impl Options {
    fn cannot_listen(&self) -> String {
        format!("cannot listen at {}", self.socket.display())
    }

    /// The socket is never removed, as its path means something else after a change of root.
    pub fn listen_for_good(&self) -> anyhow::Result<Listener> {
        Ok(UnixListener::bind(&self.socket).with_context(|| self.cannot_listen())?.into())
    }
}

/// Serves one connection, and ends the process when that closes or on SIGTERM.
///
/// Call it before starting any thread. It returns only if it cannot start.
pub fn serve(device: impl DeviceModel, options: &Options) -> anyhow::Result<Infallible> {
    let listener = Listener::new(&options.socket, true).with_context(|| options.cannot_listen())?;
    serve_at(listener, device, options)
}

/// As [`serve`], for a backend that has to listen before it gives up its rights.
pub fn serve_at(
    listener: Listener,
    device: impl DeviceModel,
    options: &Options,
) -> anyhow::Result<Infallible> {
    let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]);
    signals.thread_block()?;
    let backend = Arc::new(Backend::new(device, options.polled)?);
    let signalled = backend.clone();
    thread::Builder::new().spawn(move || {
        signalled.signal_thread_runs.get_or_init(|| ());
        signalled.exit(signals.wait().map(drop).map_err(Into::into))
    })?;

    let memory = GuestMemoryAtomic::new(GuestMemoryMmap::new());
    let mut daemon = VhostUserDaemon::new("vhost-user".into(), backend.clone(), memory)
        .map_err(|error| anyhow!("{error}"))?;
    backend.exit(converse(&backend, &mut daemon, listener))
}

fn converse<D: DeviceModel>(
    backend: &Backend<D>,
    daemon: &mut VhostUserDaemon<Arc<Backend<D>>>,
    mut listener: Listener,
) -> anyhow::Result<()> {
    let worker = daemon.get_epoll_handlers().pop().context("there is no worker thread")?;
    backend.worker.get_or_init(|| Arc::downgrade(&worker));
    worker.register_listener(backend.wake.as_raw_fd(), EDGE, WORK)?;
    let source = backend.state().device.event_source();
    worker.register_listener(source, EDGE, WORK).context("cannot wait for the device")?;

    // A thread makes calls as it starts that seccomp will refuse.
    backend.wake.write(1)?;
    backend.worker_runs.wait();
    backend.signal_thread_runs.wait();
    daemon.start(&mut listener).map_err(|error| anyhow!("{error}"))?;
    drop(listener);
    match daemon.wait() {
        Ok(())
        | Err(Error::HandleRequest(
            vhost_user::Error::Disconnected | vhost_user::Error::PartialMessage,
        )) => Ok(()),
        Err(error) => Err(anyhow!("{error}")),
    }
}

struct Backend<D: DeviceModel> {
    /// Taken before any vring's lock.
    state: Mutex<State<D>>,
    device_features: u64,
    /// Brings the worker back, after it has let go of the state for a moment.
    wake: EventFd,
    worker: OnceLock<Weak<VringEpollHandler<Arc<Self>>>>,
    worker_runs: OnceLock<()>,
    signal_thread_runs: OnceLock<()>,
}

struct State<D> {
    device: D,
    memory: Arc<GuestMemoryMmap>,
    features: u64,
    is_polled: bool,
    /// For each queue that the device is serving, the library's record of it.
    started: Vec<Option<VringMutex>>,
}

impl<D: DeviceModel> Backend<D> {
    fn new(device: D, is_polled: bool) -> io::Result<Self> {
        let started = vec![None; device.queue_count()];
        let memory = Arc::new(GuestMemoryMmap::new());
        Ok(Self {
            device_features: device.features(),
            state: Mutex::new(State { device, memory, features: 0, is_polled, started }),
            wake: EventFd::new(EFD_CLOEXEC | EFD_NONBLOCK)?,
            worker: OnceLock::new(),
            worker_runs: OnceLock::new(),
            signal_thread_runs: OnceLock::new(),
        })
    }

    fn state(&self) -> MutexGuard<'_, State<D>> {
        // After a panic, a fresh process that resumes from the rings is the safe way on.
        self.state.lock().unwrap_or_else(|_| process::abort())
    }

    fn exit(&self, outcome: anyhow::Result<()>) -> ! {
        // Held to the end, so that the worker starts nothing new.
        let mut state = self.state();
        let stopped = state.stop_all().context("cannot finish the I/O in flight");
        if let Err(error) = outcome.and(stopped) {
            log(format_args!("{error:#}"));
            process::exit(1);
        }
        process::exit(0)
    }

    /// Watches a kick eventfd for edges, which saves reading it on every kick.
    fn watch_edges(&self, vring: &VringMutex) -> io::Result<()> {
        // The lock keeps the library from changing the registration meanwhile.
        let vring = vring.get_ref();
        let worker = self.worker.get().and_then(Weak::upgrade);
        if let (Some(worker), Some(kick)) = (worker, vring.get_kick())
            && worker.unregister_listener(kick.as_raw_fd(), EventSet::IN, WORK).is_ok()
        {
            worker.register_listener(kick.as_raw_fd(), EDGE, WORK)?;
        }
        Ok(())
    }

    fn work(&self, event: u16, vrings: &[VringMutex]) -> io::Result<()> {
        self.worker_runs.get_or_init(|| ());
        if let Some(vring) = vrings.get(usize::from(event)) {
            self.watch_edges(vring)?;
        }
        let mut state = self.state();
        for (queue, vring) in vrings.iter().enumerate() {
            state.follow(queue, vring)?;
        }
        let progress = state.device.work()?;
        drop(state);
        match progress {
            Progress::Idle => Ok(()),
            Progress::More => self.wake.write(1),
        }
    }
}

impl<D: DeviceModel> State<D> {
    /// Starts or stops a queue to match what the front end last said.
    fn follow(&mut self, queue: usize, vring: &VringMutex) -> io::Result<()> {
        let record = vring.get_ref();
        let wanted = record.is_enabled() && record.get_queue().ready();
        if wanted == self.started[queue].is_some() {
            return Ok(());
        }
        let layout = record.get_queue().state();
        drop(record);
        if !wanted {
            return self.stop(queue);
        }
        let caller = vring.clone();
        // This fails only if the counter is full, and then a call is pending anyway.
        let call = move || drop(caller.signal_used_queue());
        // A predecessor may have died between publishing and calling.
        call();
        let layout = Queue::try_from(layout).map_err(io::Error::other)?;
        let ring = Ring::new(layout, self.memory.clone(), call).polled(self.is_polled);
        self.device.start(queue, ring, self.features)?;
        self.started[queue] = Some(vring.clone());
        Ok(())
    }

    fn stop(&mut self, queue: usize) -> io::Result<()> {
        if let Some(vring) = self.started.get_mut(queue).and_then(Option::take)
            && let Some(ring) = self.device.stop(queue)?
        {
            vring.set_queue_next_avail(ring.next_avail());
            vring.set_queue_next_used(ring.next_used());
        }
        Ok(())
    }

    fn stop_all(&mut self) -> io::Result<()> {
        (0..self.started.len()).try_for_each(|queue| self.stop(queue))
    }
}

impl<D: DeviceModel> VhostUserBackend for Backend<D> {
    type Bitmap = ();
    type Vring = VringMutex;

    fn num_queues(&self) -> usize {
        self.state().started.len()
    }

    fn max_queue_size(&self) -> usize {
        MAX_QUEUE_SIZE.into()
    }

    /// The bridge also asks this as its ping, which a stuck worker should leave unanswered.
    fn features(&self) -> u64 {
        if !D::WAITS_FOR_IO {
            drop(self.state());
        }
        feature_mask(&[VIRTIO_F_VERSION_1, VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC])
            | VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits()
            | self.device_features
    }

    fn acked_features(&self, features: u64) {
        self.state().features = features;
    }

    fn protocol_features(&self) -> VhostUserProtocolFeatures {
        let mut features = VhostUserProtocolFeatures::REPLY_ACK | VhostUserProtocolFeatures::MQ;
        features.set(VhostUserProtocolFeatures::CONFIG, !self.state().device.config().is_empty());
        features
    }

    /// Each ring takes this from the library's record when it starts.
    fn set_event_idx(&self, _enabled: bool) {}

    /// Fields that are newer than this device read as zero.
    fn get_config(&self, offset: u32, size: u32) -> Vec<u8> {
        let config = self.state().device.config();
        let from_offset = config.into_iter().skip(offset as usize);
        from_offset.chain(std::iter::repeat(0)).take(size as usize).collect()
    }

    fn set_config(&self, offset: u32, bytes: &[u8]) -> io::Result<()> {
        self.state().device.write_config(offset as usize, bytes);
        Ok(())
    }

    fn update_memory(&self, memory: GuestMemoryAtomic<GuestMemoryMmap>) -> io::Result<()> {
        // By now every thread has started, and nothing from a guest has been read.
        self.state().device.confinement().apply()?;
        // Started queues point into the old mapping. The worker starts them again.
        let mut state = self.state();
        state.stop_all()?;
        state.memory = memory.memory().into_inner();
        self.wake.write(1)
    }

    fn stop_vring(&self, queue: u32) -> io::Result<()> {
        self.state().stop(queue as usize)?;
        // Draining may have consumed events that were meant for the other queues.
        self.wake.write(1)
    }

    fn handle_event(
        &self,
        event: u16,
        _: EventSet,
        vrings: &[VringMutex],
        _thread: usize,
    ) -> io::Result<()> {
        // On an error the library would end this thread alone, and leave a mute backend.
        self.work(event, vrings).or_else(|error| self.exit(Err(error.into())))
    }
}
