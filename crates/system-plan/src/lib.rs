//! From a system file to a checked [`Plan`], and from that to everything a build needs: Microkit's
//! XML, each protection domain's setup, and the manifests inside the built-in VMs.
#![forbid(unsafe_code)]

mod backends;
pub mod board;
mod boot_files;
mod error;
mod hardware;
pub mod kvm;
mod management;
pub mod microkit;
mod networks;
mod placement;
mod plan;
mod report;
mod software;
pub mod system;

pub use board::Board;
pub use error::Error;
pub use plan::{Plan, PlannedVm};
pub use service_manifest::Size;
pub use software::{Access, BUILT_IN_CMDLINE, Crate, Hypervisor, Program, Software};
pub use system::System;

/// The system that runs when none is named, and that `init` writes.
pub const DEFAULT_SYSTEM: &str = include_str!("../../../images/systems/default.toml");
