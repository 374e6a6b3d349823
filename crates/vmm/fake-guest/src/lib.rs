//! The VMM on a fake kernel, with the caller as its guest, its bridge and its manager.

mod guest;
mod kernel;
mod machine;
pub mod manager;
pub mod paging;

pub use guest::*;
pub use kernel::{FakeKernel, TICKS_PER_SECOND};
pub use machine::*;
