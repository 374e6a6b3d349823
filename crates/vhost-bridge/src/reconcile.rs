//! The loop that makes a backend match the front's session. First start, reset, reconnect and a
//! restart of the bridge all take this one path.

use std::convert::Infallible;
use std::os::fd::AsRawFd;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use sel4_virt_sys::{Health, MAX_QUEUES, Offer, Session, Window, feature, status};
use service_manifest::{DeviceRequest, DeviceStatus, DiskChange, Recovery, ServedDevice};
use zerocopy::FromZeros;

use crate::attached::Attached;
use crate::backend::Site;
use crate::control::Control;
use crate::launch::launch;
use crate::memory::Memory;
use crate::peer::Peer;
use crate::protocol::{self, Geometry, Protocol};
use crate::relay::{Account, GuestQueue, Relay};
use crate::retry::Retry;
use crate::sandbox::Sandbox;
use crate::signals::Signal;
use crate::{Port, Settings, storage};

const SMALL_PAGE: u32 = 4 << 10;
const LARGE_PAGES: [u32; 2] = [16 << 10, 64 << 10];
const AWAIT_LIMIT: Duration = Duration::from_secs(8);
/// How often the rings of an idle device, and of a busy one, are looked at.
const TICKS: [Duration; 2] = [Duration::from_secs(1), Duration::from_millis(400)];

/// Serves one device on the calling thread, and returns only if the port stops working. Any other
/// problem is logged to standard error, and reaches the front as [`Health::FAILED`].
///
/// The device's backend is killed when the calling thread ends.
pub fn serve(device: &ServedDevice, port: impl Port, settings: &Settings) -> Result<Infallible> {
    let mut front = Peer::new(&device.label, &port)?;
    let began = Instant::now();
    while device.awaited.as_ref().is_some_and(|it| !it.exists()) && began.elapsed() < AWAIT_LIMIT {
        thread::sleep(Duration::from_millis(20));
    }
    let error = match prepare(device, &port, settings) {
        Ok((memory, sandbox, queues, control)) => {
            let site = Site { device, settings, memory: &memory, sandbox: &sandbox, port: &port };
            return Bridge::new(site, &queues, front, control).run();
        }
        Err(error) => error,
    };
    front.log(&error);
    loop {
        front.read();
        front.answer(Health::FAILED)?;
        front.wait(&[], None)?;
    }
}

fn prepare(
    device: &ServedDevice,
    port: &impl Port,
    settings: &Settings,
) -> Result<(Memory, Sandbox, Vec<Signal>, Control)> {
    ensure!(device.queues.len() <= MAX_QUEUES, "a link has at most {MAX_QUEUES} queues");
    let queues = (0..).zip(&device.queues).map(|(queue, _)| Signal::bind(port, queue));
    let window = Window { base: device.window_base, size: device.window_size };
    let (sandbox, queues) = (Sandbox::new(device, settings)?, queues.collect::<Result<_>>()?);
    let control = Control::listen(&DeviceRequest::socket(&settings.run_directory, &device.label))?;
    let relayed_queues = if device.is_relayed() { device.queues.len() } else { 0 };
    Ok((Memory::map(port.window(), window, relayed_queues)?, sandbox, queues, control))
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
    accounts: [Account; MAX_QUEUES],
    front: Peer<'a>,
    control: Control,
    protocol: Box<dyn Protocol + 'a>,
    /// What the offer was made for.
    geometry: Option<Geometry>,
    attached: Option<Attached>,
    completed: u64,
    /// The count of resets that everything below belongs to.
    resets: Option<u32>,
    config_serial: u32,
    retry: Retry,
    failed: bool,
    /// An earlier backend may have completed requests without a call.
    owes_call: bool,
}

impl<'a> Bridge<'a> {
    fn new(site: Site<'a>, queues: &'a [Signal], front: Peer<'a>, control: Control) -> Self {
        Self {
            site,
            queues,
            accounts: Default::default(),
            front,
            control,
            protocol: protocol::of(site.device),
            geometry: None,
            attached: None,
            completed: 0,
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
                        self.retry.started();
                        self.front.forget_log();
                    }
                    Err(Trouble::Session(error)) => self.give_up(error),
                    Err(Trouble::Backend(error)) => {
                        self.recover(&error, began.elapsed());
                        if !self.failed {
                            continue;
                        }
                    }
                }
            }
            self.front.answer(if self.failed { Health::FAILED } else { Health::SERVING })?;
            if let Some(hang) = self.watch()? {
                self.recover(&hang, Duration::ZERO);
            }
            if let Some((request, caller)) = self.control.next() {
                caller.reply(self.obey(request));
            }
        }
    }

    /// Sleeps until there is something to reconcile. Returns why, if the backend hangs.
    fn watch(&mut self) -> Result<Option<anyhow::Error>> {
        let mut others = self
            .attached
            .as_ref()
            .map_or(Vec::new(), |it| [it.backend.watched(), self.protocol.watched()].concat());
        others.push(self.control.as_raw_fd());
        let is_started = self.attached.as_ref().is_some_and(|it| it.features.is_some());
        // They end with this wait, so none is left by the time that a reset is answered.
        let _refusals = self.refuse_requests().map_err(|error| self.front.log(&error));
        let mut is_busy = false;
        loop {
            let tick = is_started.then_some(TICKS[usize::from(is_busy)]);
            if self.front.wait(&others, tick)?.contains(&true) {
                return Ok(None);
            }
            is_busy = self.note_progress();
            if let Err(hang) = self.expect_life(tick.unwrap_or_default(), is_busy) {
                return Ok(Some(hang));
            }
        }
    }

    /// Applies the hang policy after a tick. It counts ticks and not the clock, which also runs
    /// while the whole service VM is kept waiting.
    fn expect_life(&mut self, tick: Duration, is_busy: bool) -> Result<()> {
        let (Some(attached), hang) = (&mut self.attached, self.site.device.hang) else {
            return Ok(());
        };
        let patience = self.retry.patience(hang.request_seconds);
        let owes_answers = attached.expect_progress(tick, patience, self.site)?;
        if let Some(seconds) = hang.ping_seconds.filter(|_| !is_busy) {
            attached.backend.ping(self.retry.patience(seconds))?;
        }
        if !owes_answers {
            self.retry.found_idle();
        }
        Ok(())
    }

    /// Fails the requests of a disk that is out of service, for as long as the result is kept.
    fn refuse_requests(&self) -> Result<Vec<Relay>> {
        let is_dead = |session: &Session| {
            session.status & status::DRIVER_OK != 0 && (self.failed || !session.is_running())
        };
        let Some(session) = self.front.session.filter(is_dead) else { return Ok(Vec::new()) };
        let (window, described) = (self.site.memory.window, &self.site.device.queues);
        let queues = self.queues.iter().zip(session.rings).enumerate();
        queues
            .map(|(index, (signal, ring))| GuestQueue {
                index,
                ring,
                features: session.features,
                signal,
            })
            .filter(|queue| described[queue.index].carries.can_be_refused())
            .filter(|queue| {
                queue.ring.is_live()
                    && queue.ring.check(described[queue.index].entries, window).is_ok()
            })
            .map(|queue| Relay::refuse(queue, self.site))
            .collect()
    }

    /// True if anything has completed.
    fn note_progress(&mut self) -> bool {
        let Some(attached) = &mut self.attached else { return false };
        let completions = attached.count_completions(self.site);
        self.completed += completions.count;
        if completions.has_answer {
            self.retry.answered();
        }
        completions.count != 0
    }

    /// Returns once the backend has left the guest's memory alone. True if it had been started.
    fn detach(&mut self) -> bool {
        self.note_progress();
        let Some(attached) = self.attached.take() else { return false };
        let was_started = attached.features.is_some();
        drop(attached);
        storage::wait_until_idle(self.site);
        was_started
    }

    fn obey(&mut self, request: DeviceRequest) -> Result<DeviceStatus> {
        self.note_progress();
        if let DeviceRequest::Change(change) = request {
            let is_in_use = self.front.session.is_some_and(|it| it.status & status::DRIVER_OK != 0);
            ensure!(
                !is_in_use || matches!(change, DiskChange::Grow(_)),
                "its guest is using it, and would mix the two images; stop the guest first"
            );
            storage::change(&change, self.site)?;
            if self.detach() {
                self.inherit();
            }
        }
        let image = storage::current_image(self.site);
        Ok(DeviceStatus { requests: self.completed, is_failed: self.failed, image })
    }

    /// Ends whatever belongs to an earlier session than this one.
    fn retire(&mut self, session: &Session) -> Result<()> {
        let before = self.resets.replace(session.resets);
        if before.is_none() && session.is_running() {
            // Only an earlier bridge can have let the driver get this far.
            storage::wait_until_idle(self.site);
            self.inherit();
        }
        let was_reset = before.is_some_and(|resets| resets != session.resets);
        if was_reset || !session.is_running() {
            self.front.offer.memo = Default::default();
        }
        if was_reset && self.config_serial != 0 {
            // The backend may show what the last driver wrote to its config space.
            self.detach();
        }
        if was_reset {
            self.retry = Retry::default();
            (self.failed, self.owes_call, self.config_serial) = (false, false, 0);
        }
        let features = self.attached.as_ref().and_then(|attached| attached.features);
        if features.is_some_and(|it| was_reset || !session.is_running() || it != session.features) {
            // Only a backend's exit proves that it has left the guest's memory alone.
            self.detach();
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
                let backend = launch(self.protocol.prepare()?, self.site)?;
                let shown = backend.features() & !self.site.device.hidden_features;
                self.front.offer.features = self.protocol.features(shown) & feature::CARRIED;
                empty.insert(Attached::new(backend))
            }
        };
        let mut config_is_stale = attached.backend.poll()? || is_new;
        let session = self.front.session.unwrap_or_else(Session::new_zeroed);
        let geometry = offer_queues(&session, &mut self.front.offer, self.site);
        config_is_stale |= self.geometry.replace(geometry) != Some(geometry);
        if let Some(remark) = self.protocol.attend(&mut self.front.offer.memo)? {
            self.front.log(&anyhow!(remark));
        }

        let write = session.config_write;
        // Noted first, so that a write which kills one backend is not sent to the next.
        if std::mem::replace(&mut self.config_serial, write.serial) != write.serial
            && self.protocol.has_writable_config()
            && let Some(bytes) = write.bytes.get(..write.len as usize)
        {
            attached.backend.write_config(write.offset, bytes)?;
            config_is_stale = true;
        }
        if config_is_stale {
            let mut config = attached.backend.read_config()?;
            self.protocol.patch_config(&mut config, geometry);
            self.front.offer.config = config;
        }
        if !session.is_running() {
            return Ok(());
        }

        let sizes = check(&session, &self.front.offer, self.site).map_err(Trouble::Session)?;
        let started = attached.follow(
            (&session, sizes),
            (self.queues, &self.accounts),
            &*self.protocol,
            self.site,
        )?;
        attached.backend.attend(&mut self.front.offer.memo)?;
        if std::mem::take(&mut self.owes_call) {
            for signal in started {
                signal.call.write(1).context("cannot call the driver")?;
            }
        }
        Ok(())
    }

    /// Ends a backend that has failed, then either pauses before the next or gives up.
    fn recover(&mut self, error: &anyhow::Error, took: Duration) {
        self.front.log(error);
        if self.detach() {
            self.inherit();
        }
        match self.retry.failed(took, self.site.settings.reply_deadline) {
            _ if self.failed => {}
            Some(pause) => thread::sleep(pause),
            None => self.give_up(anyhow!("its backend keeps failing")),
        }
    }

    /// Takes over a running device from a backend that has gone.
    fn inherit(&mut self) {
        self.owes_call = true;
        if self.site.device.recovery == Recovery::None {
            self.give_up(anyhow!("its state was lost with its backend"));
        }
    }

    fn give_up(&mut self, reason: anyhow::Error) {
        self.front.log(&reason.context("out of service until the guest resets it"));
        self.detach();
        self.failed = true;
    }
}

/// Sizes the queues for the guest's pages.
fn offer_queues(session: &Session, offer: &mut Offer, site: Site) -> Geometry {
    let large_page = LARGE_PAGES.into_iter().find(|&size| u64::from(size) == session.page_bytes);
    for (offered, queue) in offer.queue_max.iter_mut().zip(&site.device.queues) {
        *offered = large_page.map_or(queue.entries, |_| queue.entries_with_large_pages);
    }
    Geometry { page_bytes: large_page.unwrap_or(SMALL_PAGE), queue_entries: offer.queue_max[0] }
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
