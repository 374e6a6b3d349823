//! A connected backend, and how much of a session it has been given.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use sel4_virt_sys::{MAX_QUEUES, Ring, Session, feature};

use crate::backend::{Backend, Queue, Site};
use crate::port::Watch;
use crate::protocol::Protocol;
use crate::relay::{Account, GuestQueue, Relay};
use crate::signals::Signal;

struct Started {
    ring: Ring,
    relay: Option<Relay>,
    _watch: Option<Watch>,
    /// The same, unless it is relayed.
    backends_ring: Ring,
    /// The used index when it was last looked at.
    used: u16,
    /// How long it has had requests and completed none, if it has any.
    stalled_for: Option<Duration>,
}

pub struct Attached {
    /// Dropped first, so that the relays pass on all that it finished.
    pub backend: Box<dyn Backend>,
    /// The driver's, once the backend has been started.
    pub features: Option<u64>,
    queues: [Option<Started>; MAX_QUEUES],
}

impl Attached {
    pub fn new(backend: Box<dyn Backend>) -> Self {
        Self { backend, features: None, queues: Default::default() }
    }

    /// Starts and stops queues to match a session that has been checked. Returns those it started.
    pub fn follow<'a>(
        &mut self,
        (session, sizes): (&Session, [Option<u16>; MAX_QUEUES]),
        (signals, accounts): (&'a [Signal], &[Account]),
        protocol: &dyn Protocol,
        site: Site,
    ) -> Result<Vec<&'a Signal>> {
        let (memory, is_relayed) = (site.memory, site.device.is_relayed());
        if self.features.is_none() {
            protocol.accept(session.features, &mut *self.backend)?;
            let relays_own = if is_relayed { feature::EVENT_IDX } else { 0 };
            self.backend.start(
                session.features & self.backend.features() & feature::CARRIED & !relays_own,
                memory,
            )?;
            self.features = Some(session.features);
        }
        let mut started = Vec::new();
        for (index, signal) in signals.iter().enumerate() {
            let (ring, given) = (session.rings[index], &mut self.queues[index]);
            if given.as_ref().is_some_and(|given| given.ring != ring) {
                self.backend.stop_ring(index)?;
                *given = None;
            }
            let (None, Some(size)) = (&given, sizes[index]) else { continue };
            // A driver zeroes a new ring, so this is right for a first start too.
            let used = memory.used_index(&ring)?;
            let (mut queue, mut relay) = (Queue { index, ring, size, base: used, signal }, None);
            let private_signal;
            if is_relayed {
                let guest = GuestQueue { index, ring, features: session.features, signal };
                let (started, ring, signal) = Relay::forward(guest, &accounts[index], site)?;
                (relay, private_signal) = (Some(started), signal);
                queue = Queue { ring, base: 0, signal: &private_signal, ..queue };
            }
            let backends_ring = queue.ring;
            let _watch = watch(index, session, site)?;
            *given = Some(Started { ring, relay, _watch, backends_ring, used, stalled_for: None });
            self.backend.start_ring(&queue, memory)?;
            // The driver's own kick may have gone to an earlier backend.
            queue.signal.kick.write(1).context("cannot kick the backend")?;
            started.push(signal);
        }
        Ok(started)
    }

    /// What has completed since the last call.
    pub fn count_completions(&mut self, site: Site) -> Completions {
        let mut completions = Completions::default();
        for (queue, described) in self.queues.iter_mut().zip(&site.device.queues) {
            let Some(queue) = queue else { continue };
            let used = site.memory.used_index(&queue.ring).unwrap_or(queue.used);
            let count = used.wrapping_sub(std::mem::replace(&mut queue.used, used));
            if count != 0 {
                queue.stalled_for = None;
                completions.count += u64::from(count);
                completions.has_answer |= described.carries.owes_answers();
            }
        }
        completions
    }

    /// Charges `waited` to each queue that had requests all through it, and fails if one has
    /// completed none for `patience`. True if the backend owes any answer.
    pub fn expect_progress(
        &mut self,
        waited: Duration,
        patience: Duration,
        site: Site,
    ) -> Result<bool> {
        let mut owes_any = false;
        for (queue, described) in self.queues.iter_mut().zip(&site.device.queues) {
            let Some(queue) = queue else { continue };
            queue.relay.iter().try_for_each(Relay::expect_alive)?;
            // What a relay holds back is not the backend's doing.
            let is_owed =
                described.carries.owes_answers() && !site.memory.is_idle(&queue.backends_ring);
            let so_far = queue.stalled_for.map_or(Duration::ZERO, |before| before + waited);
            queue.stalled_for = is_owed.then_some(so_far);
            let is_hung = is_owed && !so_far.is_zero() && so_far >= patience;
            ensure!(!is_hung, "its backend has completed nothing for {patience:?}");
            owes_any |= is_owed;
        }
        Ok(owes_any)
    }
}

/// Only for requests: buffers that wait for input are seldom in a hurry.
fn watch(index: usize, session: &Session, site: Site) -> Result<Option<Watch>> {
    let has_requests = site.device.queues[index].carries.owes_answers();
    if !has_requests || session.features & feature::EVENT_IDX == 0 {
        return Ok(None);
    }
    let (signal, ring) = (index.try_into()?, &session.rings[index]);
    site.port.watch(signal, ring, site.memory.window).context("cannot watch the queue")
}

#[derive(Default)]
pub struct Completions {
    pub count: u64,
    /// One was on a queue that is owed answers.
    pub has_answer: bool,
}
