//! Makes a backend match the session that a guest's VMM publishes on a link.
//!
//! The bridge only sets things up: kicks and calls go straight between a [`Port`] and the
//! backend. The front is untrusted, and a backend may die or hang at any moment.

mod attached;
mod backend;
mod control;
mod guard;
mod launch;
mod memory;
mod memory_quota;
mod peer;
mod port;
mod process;
mod protocol;
mod reconcile;
mod relay;
mod retry;
mod sandbox;
mod settings;
mod signals;
mod storage;
mod sys;

pub use port::{LocalFront, LocalPort, ModulePort, Port, Watch};
pub use reconcile::serve;
pub use settings::Settings;
pub use signals::Signal;
pub use sys::wait_readable;
