mod devices;
pub mod driver;
pub mod fake;
mod rig;

pub use devices::*;
pub use rig::*;
