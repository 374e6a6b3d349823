//! One FUSE request and its reply. Everything that is read here comes from the guest.

use std::ffi::{CStr, CString};
use std::os::fd::AsFd;

use fuse_abi::linux::{fuse_in_header, fuse_opcode, fuse_out_header};
use rustix::io::{Errno, Result};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::nodes::Node;
use crate::buffers::Position;
use crate::message::Message;

const MAX_NAME_LEN: usize = 255;
const REPLY_HEADER_LEN: usize = size_of::<fuse_out_header>();

/// What follows the header of a successful reply.
pub enum Reply {
    Bytes(Vec<u8>),
    /// This many bytes, which are in the guest's buffers already.
    InPlace(usize),
}

impl Reply {
    pub const EMPTY: Self = Self::InPlace(0);

    pub fn of(value: &(impl IntoBytes + Immutable)) -> Self {
        Self::Bytes(value.as_bytes().into())
    }
}

/// Its arguments are taken in order, and each is copied out of the window once.
pub struct Request<'a> {
    pub header: fuse_in_header,
    message: &'a Message,
    taken: usize,
}

impl<'a> Request<'a> {
    /// None if it has no header, or no room for a reply, as a `FORGET` has not.
    pub fn new(message: &'a Message) -> Option<Self> {
        let header = message.header().filter(|_| message.reply_room >= REPLY_HEADER_LEN)?;
        Some(Self { header, message, taken: size_of::<fuse_in_header>() })
    }

    pub fn opcode(&self) -> Option<fuse_opcode> {
        self.header.opcode.try_into().ok()
    }

    pub fn node(&self) -> Node {
        Node(self.header.nodeid)
    }

    pub fn is_from_root(&self) -> bool {
        self.header.uid == 0
    }

    fn advance(&mut self, len: usize) -> Result<std::ops::Range<usize>> {
        if len > self.message.request_len - self.taken {
            return Err(Errno::INVAL);
        }
        self.taken += len;
        Ok(self.taken - len..self.taken)
    }

    pub fn take_bytes(&mut self, len: usize) -> Result<Vec<u8>> {
        Ok(self.message.request(self.advance(len)?))
    }

    pub fn take<T: FromBytes>(&mut self) -> Result<T> {
        T::read_from_bytes(&self.take_bytes(size_of::<T>())?).map_err(|_| Errno::INVAL)
    }

    pub fn take_text(&mut self, max_len: usize) -> Result<CString> {
        let bytes = self.message.request(self.taken..self.taken + max_len + 1);
        let unended = if bytes.len() > max_len { Errno::NAMETOOLONG } else { Errno::INVAL };
        let text = CStr::from_bytes_until_nul(&bytes).map_err(|_| unended)?;
        self.taken += text.count_bytes() + 1;
        Ok(text.into())
    }

    /// One step of a path, which may be `.` or `..`.
    pub fn take_step(&mut self) -> Result<CString> {
        let step = self.take_text(MAX_NAME_LEN)?;
        if step.is_empty() || step.as_bytes().contains(&b'/') {
            return Err(Errno::INVAL);
        }
        Ok(step)
    }

    /// The name of something in a directory.
    pub fn take_name(&mut self) -> Result<CString> {
        Some(self.take_step()?).filter(|name| !is_dots(name)).ok_or(Errno::INVAL)
    }

    /// Writes the request's next `len` bytes to a file, without a copy.
    pub fn take_into(&mut self, file: impl AsFd, len: usize, position: Position) -> Result<usize> {
        self.message.store_request(file, self.advance(len)?, position).map_err(errno)
    }

    /// How much may follow the reply's header.
    pub fn reply_room(&self) -> usize {
        self.message.reply_room - REPLY_HEADER_LEN
    }

    /// Reads the reply from a file, without a copy.
    pub fn reply_from(&self, file: impl AsFd, len: usize, offset: u64) -> Result<Reply> {
        if len > self.reply_room() {
            return Err(Errno::INVAL);
        }
        let range = REPLY_HEADER_LEN..REPLY_HEADER_LEN + len;
        self.message.load_reply(file, range, offset).map(Reply::InPlace).map_err(errno)
    }

    /// Returns the length of the whole reply.
    pub fn answer(self, outcome: Result<Reply>) -> usize {
        let body_len = outcome.and_then(|reply| match reply {
            Reply::InPlace(len) => Ok(len),
            Reply::Bytes(bytes) if bytes.len() > self.reply_room() => Err(Errno::INVAL),
            Reply::Bytes(bytes) => Ok(self.message.reply_at(REPLY_HEADER_LEN, &bytes)),
        });
        let len = REPLY_HEADER_LEN + body_len.unwrap_or(0);
        let header = fuse_out_header {
            len: narrow(len),
            error: body_len.err().map_or(0, |error| -error.raw_os_error()),
            unique: self.header.unique,
        };
        self.message.reply_at(0, header.as_bytes());
        len
    }
}

pub fn is_dots(name: &CStr) -> bool {
    name == c"." || name == c".."
}

/// For a field of a reply, from a value that is known to fit.
pub fn narrow(value: impl TryInto<u32>) -> u32 {
    value.try_into().unwrap_or(u32::MAX)
}

pub fn errno(error: std::io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::INVAL)
}
