//! The loop that makes a backend match the front's session. First start, reset, reconnect and a
//! restart of the bridge all take this one path.

use std::convert::Infallible;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use sel4_virt_sys::{Health, MAX_QUEUES, Offer, Ring, Session, Window, feature};
use service_manifest::Device;
use zerocopy::FromZeros;

use crate::backend::{Backend, Queue, Site};
use crate::kind::{self, Kind};
use crate::memory::Memory;
use crate::peer::Peer;
use crate::retry::Retry;
use crate::signals::Signal;
use crate::{Port, Settings};

const AWAIT_LIMIT: Duration = Duration::from_secs(8);

/// Serves one device on the calling thread, and returns only if the port stops working. Any other
/// problem is logged to standard error, and reaches the front as [`Health::FAILED`].
///
/// The device's backend is sent SIGTERM when the calling thread ends.
pub fn serve(device: &Device, port: impl Port, settings: &Settings) -> Result<Infallible> {
    let mut front = Peer::new(&device.label, &port)?;
    let began = Instant::now();
    while device.awaited.as_ref().is_some_and(|it| !it.exists()) && began.elapsed() < AWAIT_LIMIT {
        thread::sleep(Duration::from_millis(20));
    }
    let error = match prepare(device, &port) {
        Ok((memory, queues)) => {
            let site = Site { device, settings, memory: &memory };
            return Bridge::new(site, &queues, front).run();
        }
        Err(error) => error,
    };
    front.log(&error);
    loop {
        front.read();
        front.answer(Health::FAILED)?;
        front.wait(Vec::new())?;
    }
}

fn prepare(device: &Device, port: &impl Port) -> Result<(Memory, Vec<Signal>)> {
    ensure!(device.queue_sizes.len() <= MAX_QUEUES, "a link has at most {MAX_QUEUES} queues");
    let queues = (0..).zip(&device.queue_sizes).map(|(queue, _)| Signal::bind(port, queue));
    let window = Window { base: device.window_base, size: device.window_size };
    Ok((Memory::map(port.window(), window)?, queues.collect::<Result<_>>()?))
}

/// A connected backend, and how much of the session it has been given.
struct Attached {
    backend: Box<dyn Backend>,
    features: Option<u64>,
    rings: [Option<Ring>; MAX_QUEUES],
}

/// Why the backend does not match the session.
enum Trouble {
    /// Another backend may do better.
    Backend(anyhow::Error),
    /// Only a reset helps.
    Session(anyhow::Error),
}

impl From<anyhow::Error> for Trouble {
    fn from(error: anyhow::Error) -> Self {
        Self::Backend(error)
    }
}

struct Bridge<'a> {
    site: Site<'a>,
    queues: &'a [Signal],
    front: Peer<'a>,
    kind: Box<dyn Kind + 'a>,
    attached: Option<Attached>,
    /// The count of resets that everything below belongs to.
    resets: Option<u32>,
    config_serial: u32,
    retry: Retry,
    failed: bool,
    /// An earlier backend may have completed requests without a call.
    owes_call: bool,
}

impl<'a> Bridge<'a> {
    fn new(site: Site<'a>, queues: &'a [Signal], mut front: Peer<'a>) -> Self {
        let sizes = &site.device.queue_sizes;
        front.offer.queue_max = std::array::from_fn(|queue| sizes.get(queue).map_or(0, |&max| max));
        Self {
            site,
            queues,
            front,
            kind: kind::of(site.device),
            attached: None,
            resets: None,
            config_serial: 0,
            retry: Retry::default(),
            failed: false,
            owes_call: false,
        }
    }

    fn run(mut self) -> Result<Infallible> {
        loop {
            self.front.read();
            if let Some(session) = self.front.session {
                self.retire(&session)?;
            }
            if !self.failed {
                let began = Instant::now();
                match self.reconcile() {
                    Ok(()) => {
                        self.retry.succeeded();
                        self.front.forget_log();
                    }
                    Err(Trouble::Session(error)) => self.give_up(error),
                    Err(Trouble::Backend(error)) => {
                        self.recover(&error, began);
                        if !self.failed {
                            continue;
                        }
                    }
                }
            }
            self.front.answer(if self.failed { Health::FAILED } else { Health::SERVING })?;
            self.front
                .wait(self.attached.as_ref().map_or(Vec::new(), |it| it.backend.watched()))?;
        }
    }

    /// Ends whatever belongs to an earlier session than this one.
    fn retire(&mut self, session: &Session) -> Result<()> {
        let before = self.resets.replace(session.resets);
        if before.is_none() && session.is_running() {
            // Only an earlier bridge can have let the driver get this far.
            self.inherit(session.rings.into_iter().filter(Ring::is_live));
        }
        let was_reset = before.is_some_and(|resets| resets != session.resets);
        if was_reset {
            self.retry = Retry::default();
            (self.failed, self.owes_call, self.config_serial) = (false, false, 0);
        }
        let features = self.attached.as_ref().and_then(|attached| attached.features);
        if features.is_some_and(|it| was_reset || !session.is_running() || it != session.features) {
            // Only a backend's exit proves that it has left the guest's memory alone.
            self.attached = None;
            if !session.is_running() && session.config_write.serial == self.config_serial {
                // The vCPU need not wait for the next backend too.
                self.front.answer(Health::SERVING)?;
            }
        }
        Ok(())
    }

    fn reconcile(&mut self) -> Result<(), Trouble> {
        let is_new = self.attached.is_none();
        let attached = match &mut self.attached {
            Some(attached) => attached,
            empty => {
                let backend = self.kind.launch(self.site)?;
                self.front.offer.features =
                    self.kind.features(backend.features()) & feature::CARRIED;
                empty.insert(Attached { backend, features: None, rings: [None; MAX_QUEUES] })
            }
        };
        let mut config_is_stale = attached.backend.poll()? || is_new;
        let session = self.front.session.unwrap_or_else(Session::new_zeroed);

        let write = session.config_write;
        // Noted first, so that a write which kills one backend is not sent to the next.
        if std::mem::replace(&mut self.config_serial, write.serial) != write.serial
            && self.kind.has_writable_config()
            && let Some(bytes) = write.bytes.get(..write.len as usize)
        {
            attached.backend.write_config(write.offset, bytes)?;
            config_is_stale = true;
        }
        if config_is_stale {
            let mut config = attached.backend.read_config()?;
            self.kind.patch_config(&mut config);
            self.front.offer.config = config;
        }
        if !session.is_running() {
            return Ok(());
        }

        let memory = self.site.memory;
        let sizes = check(&session, &self.front.offer, self.site).map_err(Trouble::Session)?;
        if attached.features.is_none() {
            self.kind.accept(session.features)?;
            let features = session.features & attached.backend.features() & feature::CARRIED;
            attached.backend.start(features, memory)?;
            attached.features = Some(session.features);
        }
        let mut started = Vec::new();
        for (index, signal) in self.queues.iter().enumerate() {
            let (ring, given) = (session.rings[index], &mut attached.rings[index]);
            if given.is_some_and(|given| given != ring) {
                attached.backend.stop_ring(index)?;
                *given = None;
            }
            if let (None, Some(size)) = (&given, sizes[index]) {
                // A driver zeroes a new ring, so this is right for a first start too.
                let base = memory.used_index(&ring)?;
                *given = Some(ring);
                attached.backend.start_ring(&Queue { index, ring, size, base, signal }, memory)?;
                started.push(signal);
            }
        }
        let owes_call = std::mem::take(&mut self.owes_call);
        for signal in started {
            // The driver's own kick may have gone to an earlier backend.
            signal.kick.write(1).context("cannot kick the backend")?;
            if owes_call {
                signal.call.write(1).context("cannot call the driver")?;
            }
        }
        Ok(())
    }

    /// Ends a backend that has failed, then either pauses before the next or gives up.
    fn recover(&mut self, error: &anyhow::Error, began: Instant) {
        let took = began.elapsed();
        self.front.log(error);
        if let Some(Attached { backend, rings, .. }) = self.attached.take() {
            drop(backend);
            self.inherit(rings.into_iter().flatten());
        }
        match self.retry.failed(took, self.site.settings.reply_deadline) {
            _ if self.failed => {}
            Some(pause) => thread::sleep(pause),
            None => self.give_up(anyhow!("its backend keeps failing")),
        }
    }

    /// Takes over rings from a backend that has gone. If it completed requests out of order, the
    /// rings do not show which are still outstanding.
    fn inherit(&mut self, rings: impl Iterator<Item = Ring>) {
        for ring in rings {
            self.owes_call = true;
            if !self.kind.completes_in_order() && !self.site.memory.is_idle(&ring) {
                return self.give_up(anyhow!("its backend was lost with requests outstanding"));
            }
        }
    }

    fn give_up(&mut self, reason: anyhow::Error) {
        self.front.log(&reason.context("out of service until the guest resets it"));
        self.attached = None;
        self.failed = true;
    }
}

/// Checks a running session, and returns the size of each live ring.
fn check(session: &Session, offer: &Offer, site: Site) -> Result<[Option<u16>; MAX_QUEUES]> {
    let features = session.features & !feature::ACCESS_PLATFORM;
    ensure!(
        features & !offer.features == 0 && features & feature::VERSION_1 != 0,
        "the driver's features, {features:#x}, lack VERSION_1 or are not among {:#x}",
        offer.features
    );
    let mut sizes = [None; MAX_QUEUES];
    for (index, ring) in session.rings.iter().enumerate().filter(|(_, ring)| ring.is_live()) {
        let size = ring.check(offer.queue_max[index], site.memory.window);
        sizes[index] = Some(size.with_context(|| format!("queue {index} is unusable"))?);
    }
    Ok(sizes)
}
