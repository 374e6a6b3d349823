//! Running a system on QEMU, and talking to its VMs.

pub mod card_board;
mod console_shell;
pub mod control;
mod disk_watch;
pub mod forward;
pub mod gdb;
mod interactive;
mod launch;
mod line;
mod machine;
pub mod nbd;
pub mod qemu;
pub mod qmp;
mod screen;
pub mod state;
mod system_slots;

pub use disk_watch::{DiskFault, DiskWatch};
pub use interactive::attach_terminal;
pub use launch::{BareLinux, Launch, Platform, members};
pub use line::Wiring;
pub use machine::{Capture, Machine, Member, Stopped};
pub use screen::Screen;
