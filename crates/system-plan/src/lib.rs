//! The planner. It flows one way: a system file is read into a [`System`], that is fitted to a
//! board as a [`Layout`], and each module of [`emit`] turns the layout into something that a build
//! needs.
#![forbid(unsafe_code)]

pub mod board;
pub mod device_type;
pub mod emit;
mod error;
mod layout;
mod spanned;
pub mod system;

pub use board::Board;
pub use device_type::Crate;
pub use emit::root::{Program, Software};
pub use emit::vmm::{Access, BUILT_IN_CMDLINE};
pub use error::Error;
pub use layout::{Hypervisor, Layout, PlacedVm};
pub use service_manifest::Size;
pub use spanned::Spanned;
pub use system::System;

/// The system that runs when none is named, and that `init` writes.
pub const DEFAULT_SYSTEM: &str = include_str!("../../../images/systems/default.toml");
