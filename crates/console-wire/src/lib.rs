//! How the VMs' consoles, their agents and their VMMs' logs share one serial line.
//!
//! Bytes travel from a UART in a VM through a [`Port`] to the console PD, whose [`Mux`] puts them
//! on the board's UART.
#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

pub mod agent;
mod backlog;
pub mod event;
mod framed;
mod journal;
mod mux;
pub mod packet;
mod plain;
mod port;
mod text;

pub use event::Event;
pub use journal::{Journal, Record, Records};
pub use mux::{Mux, Serial};
pub use plain::SWITCH_KEY;
pub use port::{Duplex, Port, Ring, Stream, StreamId};
pub use text::Text;
