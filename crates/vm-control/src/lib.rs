//! How a service VM manages a guest. A link of its own carries an [`Order`] to the guest's VMM and
//! a [`Report`] back, and that link's window is a [`Desk`]. The VMM trusts nothing in either.
#![no_std]
#![forbid(unsafe_code)]

mod desk;
pub mod keeper;
mod notice;
mod order;
pub mod post;
pub mod signature;

pub use console_wire::event::COUNTERS;
pub use desk::Desk;
pub use notice::Notice;
pub use order::{Order, Refusal, Report, State, Verb};
