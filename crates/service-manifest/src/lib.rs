//! What the planner tells the programs inside a built-in VM. Each manifest is a JSON file.
#![forbid(unsafe_code)]

mod application;
mod backend;
mod bridge;
mod caretaker;
mod control;
mod init;
mod kvm;
mod listing;
mod placeholder;
mod size;

pub use application::*;
pub use backend::*;
pub use bridge::*;
pub use caretaker::*;
pub use control::*;
pub use init::*;
pub use kvm::*;
pub use listing::{Listed, Listing};
pub use placeholder::{Values, expand};
pub use size::Size;

/// A program and its arguments. No shell sees them.
pub type Argv = Vec<String>;
