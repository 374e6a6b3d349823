//! A VM's side of the board: the keeper's registers, and the caretaker's time and identity.

pub mod clock;
pub mod identity;
mod sys;

pub use sys::{Access, Post, map};
pub use vm_control::Notice;
pub use vm_control::post::{flag, status};
