//! A vhost-user session as state: what the front wants, and what the bridge offers.

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const MAX_QUEUES: usize = 16;
pub const CONFIG_BYTES: usize = 256;

/// Device status bits (virtio 1.2, 2.1).
pub mod status {
    pub const ACKNOWLEDGE: u32 = 1;
    pub const DRIVER: u32 = 2;
    pub const DRIVER_OK: u32 = 4;
    pub const FEATURES_OK: u32 = 8;
    pub const NEEDS_RESET: u32 = 64;
    pub const FAILED: u32 = 128;
}

/// Feature bits that do not depend on the device type (virtio 1.2, 6).
pub mod feature {
    pub const INDIRECT_DESC: u64 = 1 << 28;
    pub const EVENT_IDX: u64 = 1 << 29;
    pub const VERSION_1: u64 = 1 << 32;
    pub const ACCESS_PLATFORM: u64 = 1 << 33;
    const DEVICE_SPECIFIC: u64 = ((1 << 24) - 1) | (!0 << 50);

    /// All that may cross a link. Any other bit would need work from the transport.
    pub const CARRIED: u64 = DEVICE_SPECIFIC | INDIRECT_DESC | EVENT_IDX | VERSION_1;
}

/// Written by the guest's VMM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Session {
    /// Goes up with every change.
    pub generation: u32,
    /// Goes up with every reset, so that one is not missed when changes coalesce.
    pub resets: u32,
    pub features: u64,
    pub status: u32,
    pub config_write: ConfigWrite,
    /// The size of the guest kernel's pages, or zero if its image does not say.
    pub page_bytes: u64,
    pub rings: [Ring; MAX_QUEUES],
}

impl Session {
    pub fn is_running(&self) -> bool {
        self.status & (status::DRIVER_OK | status::NEEDS_RESET) == status::DRIVER_OK
    }
}

/// The driver's latest write to the config space.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ConfigWrite {
    /// Goes up with every write.
    pub serial: u32,
    pub offset: u32,
    pub len: u32,
    pub bytes: [u8; 8],
}

/// A split virtqueue, at guest-physical addresses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Ring {
    pub size: u32,
    pub ready: u32,
    pub descriptors: u64,
    pub available: u64,
    pub used: u64,
}

/// The guest-physical range that a device's backend can reach.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    pub base: u64,
    pub size: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RingError {
    #[error("its size, {size}, is not a power of two up to {max}")]
    Size { size: u32, max: u16 },
    #[error("its part at {0:#x} is misaligned")]
    Misaligned(u64),
    #[error("its part at {0:#x} lies outside the memory shared with the backend")]
    Outside(u64),
}

impl Ring {
    /// Some drivers mark queues that they do not use as ready, with no entries.
    pub fn is_live(&self) -> bool {
        self.ready != 0 && self.size != 0
    }

    /// The address of the count of requests that the driver has made.
    pub fn available_index(&self) -> u64 {
        self.available.saturating_add(2)
    }

    /// The address of the count of requests that are complete.
    pub fn used_index(&self) -> u64 {
        self.used.saturating_add(2)
    }

    /// The address of the count at which the driver is to kick, with `EVENT_IDX`.
    pub fn available_event(&self) -> u64 {
        self.used + 4 + 8 * u64::from(self.size)
    }

    /// Returns the size if the ring is well formed (virtio 1.2, 2.7) and inside `window`.
    pub fn check(&self, max: u16, window: Window) -> Result<u16, RingError> {
        let size = u16::try_from(self.size)
            .ok()
            .filter(|size| size.is_power_of_two() && *size <= max)
            .ok_or(RingError::Size { size: self.size, max })?;
        let entries = u64::from(size);
        let parts = [
            (self.descriptors, 16, 16 * entries),
            (self.available, 2, 6 + 2 * entries),
            (self.used, 4, 6 + 8 * entries),
        ];
        for (address, alignment, len) in parts {
            if address % alignment != 0 {
                return Err(RingError::Misaligned(address));
            }
            let end = address.checked_sub(window.base).and_then(|start| start.checked_add(len));
            if end.is_none_or(|end| end > window.size) {
                return Err(RingError::Outside(address));
            }
        }
        Ok(size)
    }
}

/// Written by the bridge.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Offer {
    /// The [`Session::generation`] that the backend now matches.
    pub applied: u32,
    pub health: Health,
    pub features: u64,
    pub queue_max: [u16; MAX_QUEUES],
    pub config: [u8; CONFIG_BYTES],
    pub memo: Memo,
}

/// What a bridge has learnt about a running device, for its successor. The front ignores it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Memo {
    /// A NIC's address from DHCP, and for how many seconds.
    pub lease: [u32; 2],
    /// How many pairs of queues a NIC's driver has asked for, if it has.
    pub queue_pairs: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct Health(pub u32);

impl Health {
    pub const SERVING: Self = Self(1);
    /// The backend cannot serve the applied session. A reset makes the bridge try again.
    pub const FAILED: Self = Self(2);
}
