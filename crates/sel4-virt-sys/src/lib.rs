//! The ABI that a guest's VMM, the `sel4-virt` module and the bridge share.
//!
//! Neither end of a link trusts the other: whatever is read from the peer's half is a private
//! copy that may hold any bits.
#![no_std]

mod events;
mod link;
pub mod module;
mod state;

pub use events::EventPage;
pub use link::{BridgeEnd, CONTROL, End, FrontEnd, Link, Unreadable};
pub use state::{
    CONFIG_BYTES, ConfigWrite, Health, MAX_QUEUES, Memo, Offer, Ring, RingError, Session, Window,
    feature, status,
};
