use console_wire::event::COUNTERS;
use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes};

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
#[repr(u32)]
pub enum Verb {
    Report,
    /// Forgets what has been loaded.
    Unload,
    /// Appends `len` bytes from the desk to `part`: the kernel, then the initrd, then the command line.
    Load,
    /// Starts the image in the system file.
    Start,
    StartLoaded,
    /// These two press the power button, and use force after `grace_seconds`.
    Stop,
    Reboot,
    Pause,
    Resume,
}

/// Written by the manager. The VMM acts on each `serial` once.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Order {
    pub serial: u32,
    /// A [`Verb`].
    pub verb: u32,
    pub part: u32,
    pub len: u32,
    pub grace_seconds: u32,
    /// Zero for all that the slot has.
    pub vcpus: u32,
    pub memory_mebibytes: u32,
    /// One bit for each of the slot's devices that the guest does not get.
    pub absent_devices: u32,
    pub signature: [u8; 64],
    /// The manager's own note of what it starts, which each [`Report`] repeats.
    pub label: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
#[repr(u32)]
pub enum State {
    Off,
    Running,
    Paused,
    Stopping,
    Restarting,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, thiserror::Error)]
#[repr(u32)]
pub enum Refusal {
    #[error("the order is malformed")]
    Malformed = 1,
    #[error("it has to be stopped first")]
    NotOff,
    #[error("it is not running")]
    NotRunning,
    #[error("the system file does not let it load images")]
    LoadingForbidden,
    #[error("the image is larger than `image_room` in the system file")]
    NoRoom,
    #[error("the signature does not match the image and the key in the system file")]
    BadSignature,
    #[error("the kernel is not an arm64 Image, or the image does not fit the memory")]
    Unbootable,
    #[error("the command line is too long, or is not text")]
    BadCommandLine,
    #[error("that is more memory, or more vCPUs, than the system file gives it")]
    BeyondSlot,
}

/// Written by the VMM.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Report {
    /// Of the order that this answers.
    pub serial: u32,
    /// A [`Refusal`], or zero.
    pub refusal: u32,
    /// A [`State`].
    pub state: u32,
    pub vcpus: u32,
    pub memory_mebibytes: u32,
    pub absent_devices: u32,
    /// Whether the occupant is one that the manager has loaded.
    pub is_loaded: u32,
    /// Whether it has told the keeper that its services are ready.
    pub is_ready: u32,
    pub label: u64,
    pub ticks_per_second: u64,
    pub counters: [u64; COUNTERS.len()],
}
