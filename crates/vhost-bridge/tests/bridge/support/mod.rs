pub mod driver;
pub mod fake;
mod rig;

pub use rig::*;
