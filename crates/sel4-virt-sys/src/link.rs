//! The link page: one half for each writer.

use core::marker::PhantomData;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicU32, fence};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{Offer, Session};

/// The signal that says "my state changed". Signals from 0 up are the queues' kicks and calls.
pub const CONTROL: u32 = 31;

const VERSION: u32 = 1;
const STATE_WORDS: usize = 505;

#[derive(FromBytes)]
#[repr(C)]
pub(crate) struct Half {
    version: AtomicU32,
    /// A signal is pending while its bit differs from the peer's `taken`. Toggling needs no
    /// read-modify-write, which a hostile peer could make fail for ever.
    pub(crate) raised: AtomicU32,
    pub(crate) taken: AtomicU32,
    /// The writer will look for signals soon, and wants waking only when its peer goes idle.
    dozing: AtomicU32,
    /// The writer is spinning on its own core, and finds signals without being woken.
    pub(crate) watching: AtomicU32,
    /// None of the writer's vCPUs is idle. It is only a hint.
    pub(crate) busy: AtomicU32,
    /// Odd while `state` is being written.
    sequence: AtomicU32,
    state: [AtomicU32; STATE_WORDS],
}

/// The page that one device's front and bridge share. All zeroes is a link that nobody has used.
#[derive(FromBytes)]
#[repr(C, align(4096))]
pub struct Link {
    pub(crate) front: Half,
    pub(crate) bridge: Half,
}

const _: () = assert!(size_of::<Link>() == 4096);

pub type FrontEnd<'a> = End<'a, Session, Offer>;
pub type BridgeEnd<'a> = End<'a, Offer, Session>;

impl Link {
    pub fn front_end(&self) -> FrontEnd<'_> {
        self.vmm_end()
    }

    pub fn bridge_end(&self) -> BridgeEnd<'_> {
        self.service_end()
    }

    pub fn vmm_end<Own, Peer>(&self) -> End<'_, Own, Peer> {
        End { own: &self.front, peer: &self.bridge, states: PhantomData }
    }

    pub fn service_end<Own, Peer>(&self) -> End<'_, Own, Peer> {
        End { own: &self.bridge, peer: &self.front, states: PhantomData }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unreadable {
    /// The peer raises [`CONTROL`] when it has finished writing, so there is no need to spin.
    #[error("the peer has not finished writing its state")]
    NotYet,
    #[error("the peer speaks link version {0}, not {VERSION}")]
    Version(u32),
}

/// One side's view of a link: it publishes an `Own` and reads a `Peer`.
#[derive(Clone, Copy)]
pub struct End<'a, Own, Peer> {
    own: &'a Half,
    peer: &'a Half,
    states: PhantomData<(Own, Peer)>,
}

impl<Own: IntoBytes + Immutable, Peer: FromBytes + IntoBytes> End<'_, Own, Peer> {
    /// Makes `signals` pending. True if any was not, and so the peer has to be woken.
    pub fn raise(&self, signals: u32) -> bool {
        // Pairs with the fence in `take`: either the peer sees what we signal about, or we see
        // that it has taken the earlier signal and raise a new one.
        fence(SeqCst);
        let raised = self.own.raised.load(Relaxed);
        let fresh = signals & !(raised ^ self.peer.taken.load(Relaxed));
        if fresh != 0 {
            self.own.raised.store(raised ^ fresh, Release);
        }
        fresh != 0
    }

    /// Returns the signals that the peer has raised, and clears them.
    pub fn take(&self) -> u32 {
        let raised = self.peer.raised.load(Acquire);
        let pending = raised ^ self.own.taken.load(Relaxed);
        if pending != 0 {
            self.own.taken.store(raised, Relaxed);
            fence(SeqCst);
        }
        pending
    }

    /// True while the peer has yet to take a signal of ours.
    pub fn has_untaken(&self) -> bool {
        self.own.raised.load(Relaxed) != self.peer.taken.load(Relaxed)
    }

    pub fn set_dozing(&self, is_dozing: bool) {
        self.own.dozing.store(is_dozing.into(), Relaxed);
    }

    /// Only a peer on the same core dozes, so this needs no fence.
    pub fn is_peer_dozing(&self) -> bool {
        self.peer.dozing.load(Acquire) != 0
    }

    /// After `false`, the caller has to look for signals once more.
    pub fn set_watching(&self, is_watching: bool) {
        self.own.watching.store(is_watching.into(), Relaxed);
        fence(SeqCst);
    }

    pub fn is_peer_watching(&self) -> bool {
        // Either the peer's last look finds what we have raised, or we see that it has stopped.
        fence(SeqCst);
        self.peer.watching.load(Relaxed) != 0
    }

    pub fn set_busy(&self, is_busy: bool) {
        self.own.busy.store(is_busy.into(), Relaxed);
    }

    pub fn is_peer_busy(&self) -> bool {
        self.peer.busy.load(Relaxed) != 0
    }

    /// Replaces this side's state. The caller then raises [`CONTROL`].
    pub fn publish(&self, state: &Own) {
        const { assert!(size_of::<Own>() <= STATE_WORDS * 4 && size_of::<Own>().is_multiple_of(4)) };
        let writing = self.own.sequence.load(Relaxed) | 1;
        self.own.sequence.store(writing, Relaxed);
        // A reader that sees any new word also sees the odd sequence.
        fence(Release);
        self.own.version.store(VERSION, Relaxed);
        for (word, bytes) in self.own.state.iter().zip(state.as_bytes().as_chunks().0) {
            word.store(u32::from_ne_bytes(*bytes), Relaxed);
        }
        self.own.sequence.store(writing.wrapping_add(1), Release);
    }

    /// Copies the peer's state.
    pub fn read(&self) -> Result<Peer, Unreadable> {
        let sequence = self.peer.sequence.load(Acquire);
        let version = self.peer.version.load(Relaxed);
        let mut state = Peer::new_zeroed();
        for (word, bytes) in self.peer.state.iter().zip(state.as_mut_bytes().as_chunks_mut().0) {
            *bytes = word.load(Relaxed).to_ne_bytes();
        }
        // The words are read before the sequence is read again.
        fence(Acquire);
        let torn = sequence & 1 == 1 || self.peer.sequence.load(Relaxed) != sequence;
        match version {
            _ if torn => Err(Unreadable::NotYet),
            0 => Err(Unreadable::NotYet),
            VERSION => Ok(state),
            other => Err(Unreadable::Version(other)),
        }
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::FromZeros;

    use super::*;

    #[test]
    fn signals_coalesce_until_taken() {
        let link = Link::new_zeroed();
        let (front, bridge) = (link.front_end(), link.bridge_end());
        assert!(front.raise(0b01));
        assert!(!front.raise(0b01));
        assert!(front.raise(0b11));
        assert_eq!((front.take(), bridge.take(), bridge.take()), (0, 0b11, 0));
        assert!(!front.has_untaken());
        assert!(front.raise(0b01));
        assert!(front.has_untaken());
    }

    #[test]
    fn unwritten_half_written_and_foreign_states_are_refused() {
        let link = Link::new_zeroed();
        assert_eq!(link.front_end().read(), Err(Unreadable::NotYet));
        let offer = Offer { features: 7, ..Offer::new_zeroed() };
        link.bridge_end().publish(&offer);
        assert_eq!(link.front_end().read(), Ok(offer));
        link.bridge.version.store(9, Relaxed);
        assert_eq!(link.front_end().read(), Err(Unreadable::Version(9)));
        link.bridge.sequence.store(3, Relaxed);
        assert_eq!(link.front_end().read(), Err(Unreadable::NotYet));
    }

    #[test]
    fn a_writer_that_died_mid_write_is_recovered_by_the_next() {
        let link = Link::new_zeroed();
        link.bridge.sequence.store(5, Relaxed);
        link.bridge_end().publish(&Offer::new_zeroed());
        assert_eq!(link.front_end().read(), Ok(Offer::new_zeroed()));
    }
}
