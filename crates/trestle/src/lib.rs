//! The host tool: it sets a machine up, and checks, builds and runs systems.

pub mod application;
pub mod build;
pub mod cli;
pub mod debian_guest;
pub mod host;
pub mod run;
pub mod status;
pub mod storage;
