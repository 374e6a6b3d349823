//! A CAN frame, in virtio's form and in SocketCAN's.

use libc::{CAN_EFF_FLAG, CAN_EFF_MASK, CAN_MTU, CAN_RTR_FLAG, CAN_SFF_MASK, CANFD_MTU};
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const FEATURE_CLASSIC: u64 = 1 << 0;
pub const FEATURE_FD: u64 = 1 << 1;
pub const FEATURE_REMOTE: u64 = 1 << 2;

const TRANSMIT: u16 = 0x0001;
const RECEIVE: u16 = 0x0101;
const FLAG_EXTENDED: u32 = 0x8000;
const FLAG_FD: u32 = 0x4000;
const FLAG_REMOTE: u32 = 0x2000;

pub const MAX_VIRTIO_LEN: usize = size_of::<VirtioHeader>() + libc::CANFD_MAX_DLEN;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct VirtioHeader {
    kind: U16,
    len: U16,
    reserved: [u8; 4],
    flags: U32,
    id: U32,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct SocketHeader {
    id_and_flags: u32,
    len: u8,
    reserved: [u8; 3],
}

pub struct Frame {
    id: u32,
    flags: u32,
    len: u8,
    data: [u8; libc::CANFD_MAX_DLEN],
}

impl Frame {
    /// A remote frame has a length, but no data.
    fn new(id: u32, flags: u32, len: u8, payload: &[u8]) -> Option<Self> {
        let max_len = match flags & !FLAG_EXTENDED {
            0 | FLAG_REMOTE => libc::CAN_MAX_DLEN,
            FLAG_FD => libc::CANFD_MAX_DLEN,
            _ => return None,
        };
        let max_id = if flags & FLAG_EXTENDED == 0 { CAN_SFF_MASK } else { CAN_EFF_MASK };
        if id > max_id || usize::from(len) > max_len {
            return None;
        }
        let mut data = [0; _];
        if flags & FLAG_REMOTE == 0 {
            data[..len.into()].copy_from_slice(payload.get(..len.into())?);
        }
        Some(Self { id, flags, len, data })
    }

    pub fn from_virtio(bytes: &[u8]) -> Option<Self> {
        let (header, payload) = VirtioHeader::read_from_prefix(bytes).ok()?;
        let len = header.len.get().try_into().ok()?;
        Self::new(header.id.get(), header.flags.get(), len, payload)
            .filter(|_| header.kind == TRANSMIT)
    }

    pub fn from_socket(bytes: &[u8]) -> Option<Self> {
        let (header, payload) = SocketHeader::read_from_prefix(bytes).ok()?;
        let flags = bit_if(header.id_and_flags & CAN_EFF_FLAG != 0, FLAG_EXTENDED)
            | bit_if(header.id_and_flags & CAN_RTR_FLAG != 0, FLAG_REMOTE)
            | bit_if(bytes.len() == CANFD_MTU, FLAG_FD);
        Self::new(header.id_and_flags & CAN_EFF_MASK, flags, header.len, payload)
    }

    /// Linux wants as many bytes as the length says, even in a remote frame.
    pub fn to_virtio(&self) -> Vec<u8> {
        let header = VirtioHeader {
            kind: RECEIVE.into(),
            len: u16::from(self.len).into(),
            reserved: [0; _],
            flags: self.flags.into(),
            id: self.id.into(),
        };
        [header.as_bytes(), &self.data[..self.len.into()]].concat()
    }

    pub fn to_socket(&self) -> Vec<u8> {
        let id_and_flags = self.id
            | bit_if(self.has(FLAG_EXTENDED), CAN_EFF_FLAG)
            | bit_if(self.has(FLAG_REMOTE), CAN_RTR_FLAG);
        let header = SocketHeader { id_and_flags, len: self.len, reserved: [0; _] };
        let mut bytes = [header.as_bytes(), &self.data].concat();
        bytes.truncate(if self.has(FLAG_FD) { CANFD_MTU } else { CAN_MTU });
        bytes
    }

    pub fn is_allowed_by(&self, features: u64) -> bool {
        let format = if self.has(FLAG_FD) { FEATURE_FD } else { FEATURE_CLASSIC };
        features & format != 0 && (!self.has(FLAG_REMOTE) || features & FEATURE_REMOTE != 0)
    }

    fn has(&self, flag: u32) -> bool {
        self.flags & flag != 0
    }
}

fn bit_if(condition: bool, bit: u32) -> u32 {
    if condition { bit } else { 0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn request(id: u32, flags: u32, len: u16, payload: &[u8]) -> Vec<u8> {
        let (kind, len, flags, id) = (TRANSMIT.into(), len.into(), flags.into(), id.into());
        [VirtioHeader { kind, len, reserved: [0; _], flags, id }.as_bytes(), payload].concat()
    }

    #[test]
    fn an_extended_remote_frame_keeps_its_length() {
        let sent = request(0x1abc_def0, FLAG_EXTENDED | FLAG_REMOTE, 3, &[]);
        let on_bus = Frame::from_virtio(&sent).unwrap().to_socket();
        assert_eq!(on_bus, [0xf0, 0xde, 0xbc, 0xda, 3, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]);
        let received = Frame::from_socket(&on_bus).unwrap().to_virtio();
        assert_eq!(received[2..], [&sent[2..], &[0; 3]].concat());
    }

    #[test]
    fn frames_that_no_bus_carries_are_refused() {
        for bad in [
            request(0x800, 0, 0, &[]),
            request(1, 0, 9, &[0; 9]),
            request(1, 0, 8, &[0; 7]),
            request(1, FLAG_FD, 65, &[0; 65]),
            request(1, FLAG_FD | FLAG_REMOTE, 0, &[]),
            request(1, 1, 0, &[]),
        ] {
            assert!(Frame::from_virtio(&bad).is_none(), "{bad:?}");
        }
    }
}
