//! The link's memory ordering, under loom.
//!
//! `link.rs` is compiled here as it is. This crate takes the name `core`, so the atomics that it
//! gets are those of [`sync::atomic`].

extern crate self as core;

#[path = "../../src/link.rs"]
#[expect(dead_code, unused_imports, reason = "only the ordering is modelled")]
mod link;
mod sync;

use std::sync::atomic::Ordering::Relaxed;
pub use std::{convert, fmt, marker, write};

use libtest_mimic::{Arguments, Trial};
use link::{End, Link};
use loom::sync::Arc;
use loom::sync::atomic::AtomicU32;
use loom::thread;
use sel4_virt_sys::{Offer, Session};
use zerocopy::FromZeros;

type State = [u32; 2];

fn ends(link: &Link) -> [End<'_, State, State>; 2] {
    [link.vmm_end(), link.service_end()]
}

/// A signal that merges with an earlier one wakes nobody, so its work must be seen without.
fn no_signal_is_lost([sender, receiver]: [End<'static, State, State>; 2]) {
    let work = Arc::new(AtomicU32::new(0));
    let posted = work.clone();
    sender.raise(1);
    let sending = thread::spawn(move || {
        posted.store(1, Relaxed);
        sender.raise(1)
    });
    assert_eq!(receiver.take(), 1);
    let is_seen = work.load(Relaxed) == 1;
    sending.join().unwrap();
    assert!(is_seen || receiver.take() == 1, "the work is neither seen nor signalled");
}

fn no_signal_slips_past_a_watcher([sender, receiver]: [End<'static, State, State>; 2]) {
    receiver.set_watching(true);
    let sending = thread::spawn(move || sender.raise(1) && !sender.is_peer_watching());
    receiver.set_watching(false);
    let is_seen = receiver.take() == 1;
    let is_woken = sending.join().unwrap();
    assert!(is_seen || is_woken, "the receiver sleeps on a signal");
}

fn no_torn_state_is_read([writer, reader]: [End<'static, State, State>; 2]) {
    writer.publish(&[1, 1]);
    let reading = thread::spawn(move || reader.read());
    writer.publish(&[2, 2]);
    if let Ok([first, second]) = reading.join().unwrap() {
        assert_eq!(first, second, "the state is torn");
    }
}

fn main() {
    let models = [
        ("no_signal_is_lost", no_signal_is_lost as fn(_)),
        ("no_signal_slips_past_a_watcher", no_signal_slips_past_a_watcher),
        ("no_torn_state_is_read", no_torn_state_is_read),
    ];
    let trials = models.map(|(name, model)| {
        Trial::test(name, move || {
            let link = &*Box::leak(Box::new(Link::new_zeroed()));
            loom::model(move || {
                sync::atomic::clear_page();
                model(ends(link));
            });
            Ok(())
        })
    });
    libtest_mimic::run(&Arguments::from_args(), trials.into()).exit();
}
