//! Each harness has a `run` that turns any bytes into hostile input, and panics if the code under
//! test breaks a promise. The fuzz targets and the seeded tests both call it.

pub mod block;
pub mod folder;
mod input;
pub mod net;
pub mod relay;
mod ring;
pub mod scsi;
pub mod system_file;
pub mod transport;
pub mod vm;
pub mod vsock;
