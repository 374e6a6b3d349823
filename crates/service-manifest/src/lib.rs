//! What the plan tells the programs inside a built-in VM. Each manifest is a JSON file.
#![forbid(unsafe_code)]

mod bridge;
mod control;
mod daemon;
mod init;
mod kvm;
mod size;

pub use bridge::*;
pub use control::*;
pub use daemon::*;
pub use init::*;
pub use kvm::*;
pub use size::Size;

/// A program and its arguments. No shell sees them.
pub type Argv = Vec<String>;
