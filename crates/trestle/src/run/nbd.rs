//! Serving one disk to QEMU, a request at a time, over the Network Block Device protocol.

use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;

use nix::fcntl::{FallocateFlags, fallocate};

/// Its two magic words, and the flag for the "fixed newstyle" handshake.
const GREETING: &[u8] = b"NBDMAGICIHAVEOPT\0\x01";
const OPTION_GO: u32 = 7;
const OPTION_REPLY_MAGIC: u64 = 0x0003_e889_0455_65a9;
const REPLY_DONE: u32 = 1;
const REPLY_INFO: u32 = 3;
const REPLY_UNSUPPORTED: u32 = 1 << 31 | 1;
const INFO_EXPORT: u16 = 0;

const HAS_FLAGS: u16 = 1 << 0;
const TAKES_FLUSH: u16 = 1 << 2;
const TAKES_FUA: u16 = 1 << 3;
const TAKES_TRIM: u16 = 1 << 5;
const TAKES_WRITE_ZEROES: u16 = 1 << 6;

const REQUEST_MAGIC: u32 = 0x2560_9513;
const REPLY_MAGIC: u32 = 0x6744_6698;
const FLAG_FUA: u16 = 1;
const READ: u16 = 0;
const WRITE: u16 = 1;
const FLUSH: u16 = 3;
const TRIM: u16 = 4;
const WRITE_ZEROES: u16 = 6;

pub enum Request {
    Read {
        offset: u64,
        len: usize,
    },
    /// A durable change has to be on the media when it is answered.
    Change {
        change: Change,
        is_durable: bool,
    },
    Flush,
}

pub enum Change {
    Write { offset: u64, data: Vec<u8> },
    Zero(Range<u64>),
}

impl Change {
    /// Zeroes become a hole.
    pub fn apply(&self, file: &File) -> io::Result<()> {
        match self {
            Self::Write { offset, data } => file.write_all_at(data, *offset),
            Self::Zero(Range { start, end }) => {
                let flags =
                    FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
                Ok(fallocate(file, flags, start.cast_signed(), (end - start).cast_signed())?)
            }
        }
    }
}

pub struct Connection {
    socket: BufReader<UnixStream>,
    /// Names the request that is to be answered.
    cookie: [u8; 8],
}

impl Connection {
    /// Offers a disk of `len` bytes.
    pub fn open(socket: UnixStream, len: u64) -> io::Result<Self> {
        let mut connection = Self { socket: BufReader::new(socket), cookie: [0; 8] };
        connection.send(&[GREETING])?;
        let _client_flags: [u8; 4] = connection.field()?;
        loop {
            let _magic: [u8; 8] = connection.field()?;
            let option = u32::from_be_bytes(connection.field()?);
            let arguments_len = u32::from_be_bytes(connection.field()?);
            connection.payload(arguments_len)?;
            if option == OPTION_GO {
                return connection.describe_disk(len).map(|()| connection);
            }
            connection.answer_option(option, REPLY_UNSUPPORTED, &[])?;
        }
    }

    fn describe_disk(&mut self, len: u64) -> io::Result<()> {
        let flags = HAS_FLAGS | TAKES_FLUSH | TAKES_FUA | TAKES_TRIM | TAKES_WRITE_ZEROES;
        let info = [&INFO_EXPORT.to_be_bytes()[..], &len.to_be_bytes(), &flags.to_be_bytes()];
        self.answer_option(OPTION_GO, REPLY_INFO, &info.concat())?;
        self.answer_option(OPTION_GO, REPLY_DONE, &[])
    }

    fn answer_option(&mut self, option: u32, kind: u32, data: &[u8]) -> io::Result<()> {
        let len = u32::try_from(data.len()).map_err(io::Error::other)?;
        let [option, kind, len] = [option, kind, len].map(u32::to_be_bytes);
        self.send(&[&OPTION_REPLY_MAGIC.to_be_bytes(), &option, &kind, &len, data])
    }

    /// Fails once QEMU has left.
    pub fn request(&mut self) -> io::Result<Request> {
        if u32::from_be_bytes(self.field()?) != REQUEST_MAGIC {
            return Err(ErrorKind::InvalidData.into());
        }
        let is_durable = u16::from_be_bytes(self.field()?) & FLAG_FUA != 0;
        let command = u16::from_be_bytes(self.field()?);
        self.cookie = self.field()?;
        let offset = u64::from_be_bytes(self.field()?);
        let len = u32::from_be_bytes(self.field()?);
        let change = match command {
            READ => return Ok(Request::Read { offset, len: len as usize }),
            FLUSH => return Ok(Request::Flush),
            WRITE => Change::Write { offset, data: self.payload(len)? },
            TRIM | WRITE_ZEROES => Change::Zero(offset..offset + u64::from(len)),
            // The only other command that the flags allow is to disconnect.
            _ => return Err(ErrorKind::ConnectionAborted.into()),
        };
        Ok(Request::Change { change, is_durable })
    }

    /// Says that the latest request has succeeded. Only a read has `data`.
    pub fn answer(&mut self, data: &[u8]) -> io::Result<()> {
        let (cookie, no_error) = (self.cookie, [0; 4]);
        self.send(&[&REPLY_MAGIC.to_be_bytes(), &no_error, &cookie, data])
    }

    /// Leaves QEMU waiting for its answer, and returns when QEMU has ended.
    pub fn fall_silent(mut self) {
        _ = io::copy(&mut self.socket, &mut io::sink());
    }

    fn field<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.socket.read_exact(&mut bytes).map(|()| bytes)
    }

    fn payload(&mut self, len: u32) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; len as usize];
        self.socket.read_exact(&mut bytes).map(|()| bytes)
    }

    fn send(&mut self, parts: &[&[u8]]) -> io::Result<()> {
        self.socket.get_mut().write_all(&parts.concat())
    }
}
