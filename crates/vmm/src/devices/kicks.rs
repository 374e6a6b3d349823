//! When a guest's VMM wakes a service VM that has left the core to that guest.
//!
//! After a call, a polled backend tells the driver not to kick. The VMM owes it that kick once the
//! guest is idle, or has been busy for a whole batch.

use super::transports::Transport;
use crate::{Clock, Signals};

#[derive(Default)]
pub struct OwedKicks {
    pub due: Option<u64>,
}

impl OwedKicks {
    pub fn note(&mut self, transport: &Transport, clock: &impl Clock) {
        if transport.front.owes_kick() {
            self.due.get_or_insert_with(|| crate::end_of_batch(clock));
        }
    }

    /// Pays what is owed, and wakes the service VMs that doze.
    pub fn hand_over(&mut self, transports: &mut [Transport], host: &mut impl Signals) {
        if self.due.take().is_some() {
            for transport in &mut *transports {
                if transport.front.pay_kick().wake_bridge {
                    host.wake_peer(transport.peer);
                }
            }
        }
        let dozing = transports.iter().filter(|it| it.front.is_bridge_dozing());
        dozing.for_each(|it| host.wake_peer_last(it.peer));
    }
}
