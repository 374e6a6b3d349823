//! Trestle's own vhost-user backends. They run in a service VM and trust nothing in the window.
//!
//! A [`DeviceModel`] works on [`Ring`]s and knows nothing of sockets; [`serve`] connects one to a front
//! end. Block, network and console requests complete in ring order, so the used index is all that a
//! successor needs in order to resume after a crash. The other devices have state that it lacks.

mod block;
mod buffers;
mod can;
mod console;
mod contiguous;
mod daemon;
mod device;
mod events;
mod folder;
mod gpio;
mod input;
mod message;
mod net;
pub mod relay;
mod ring;
mod seccomp;
mod sound;
mod vsock;

pub use block::*;
pub use can::Can;
pub use console::Console;
pub use daemon::{Options, serve, serve_at};
pub use device::{DeviceModel, Progress};
pub use folder::{Folder, MAX_OPEN_FILES};
pub use gpio::Gpio;
pub use input::Input;
pub use net::{Net, answer_net_commands};
pub use ring::{MAX_QUEUE_SIZE, Ring};
pub use seccomp::{Confinement, confine};
pub use sound::Sound;
pub use vsock::Vsock;

/// Like `eprintln!`, but a closed log is no reason to stop serving.
fn log(message: std::fmt::Arguments) {
    use std::io::Write;
    let _ = std::io::stderr().write_all(format!("{message}\n").as_bytes());
}
