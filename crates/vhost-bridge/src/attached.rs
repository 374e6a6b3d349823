//! A connected backend, and how much of a session it has been given.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use sel4_virt_sys::{MAX_QUEUES, Ring, Session, feature};

use crate::backend::{Backend, Queue, Site};
use crate::kind::{Kind, is_relayed};
use crate::relay::{Account, GuestQueue, Relay};
use crate::signals::Signal;

struct Started {
    ring: Ring,
    relay: Option<Relay>,
    /// The same, unless it is relayed.
    backends_ring: Ring,
    /// The used index when it was last looked at.
    used: u16,
    stalled_since: Option<Instant>,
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
        kind: &dyn Kind,
        site: Site,
    ) -> Result<Vec<&'a Signal>> {
        let (memory, is_relayed) = (site.memory, is_relayed(site.device));
        if self.features.is_none() {
            kind.accept(session.features)?;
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
                let traffic = kind.traffic(index, session.features);
                let (started, ring, signal) =
                    Relay::forward(guest, traffic, &accounts[index], site)?;
                (relay, private_signal) = (Some(started), signal);
                queue = Queue { ring, base: 0, signal: &private_signal, ..queue };
            }
            let backends_ring = queue.ring;
            *given = Some(Started { ring, relay, backends_ring, used, stalled_since: None });
            self.backend.start_ring(&queue, memory)?;
            // The driver's own kick may have gone to an earlier backend.
            queue.signal.kick.write(1).context("cannot kick the backend")?;
            started.push(signal);
        }
        Ok(started)
    }

    /// How many requests have completed since the last call.
    pub fn count_completions(&mut self, site: Site) -> u64 {
        let advance = |queue: &mut Started| {
            let used = site.memory.used_index(&queue.ring).unwrap_or(queue.used);
            if used != queue.used {
                queue.stalled_since = None;
            }
            u64::from(used.wrapping_sub(std::mem::replace(&mut queue.used, used)))
        };
        self.queues.iter_mut().flatten().map(advance).sum()
    }

    /// Fails if a queue has had requests, and completed none, for longer than `patience`.
    pub fn expect_progress(
        &mut self,
        kind: &dyn Kind,
        site: Site,
        patience: Duration,
    ) -> Result<()> {
        for (index, queue) in self.queues.iter_mut().enumerate() {
            let Some(queue) = queue else { continue };
            queue.relay.iter().try_for_each(Relay::expect_alive)?;
            // What a relay holds back is not the backend's doing.
            let is_owed = kind.owes_answers(index) && !site.memory.is_idle(&queue.backends_ring);
            queue.stalled_since = is_owed.then(|| queue.stalled_since.unwrap_or_else(Instant::now));
            let is_hung = queue.stalled_since.is_some_and(|since| since.elapsed() > patience);
            ensure!(!is_hung, "its backend has completed nothing for {patience:?}");
        }
        Ok(())
    }
}
