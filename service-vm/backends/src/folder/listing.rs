//! Reading directories. The guest holds the position, which is ext4's own.

use fuse_abi::linux::{fuse_dirent, fuse_entry_out, fuse_open_out, fuse_read_in};
use rustix::fs::{Dir, DirEntry, FileType, fsync};
use rustix::io::Result;
use zerocopy::IntoBytes;

use super::attributes::entry;
use super::nodes::{Access, Found, Node, Nodes};
use super::request::{Reply, Request, is_dots, narrow};
use super::session::Session;

const MAX_CURSORS: usize = 16;
const MAX_REPLY_LEN: usize = 128 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Detail {
    Names,
    Attributes,
}

struct Cursor {
    node: Node,
    directory: Dir,
    /// The position after the last entry that the guest was given.
    offset: u64,
    /// The entry that did not fit the last reply.
    left_over: Option<DirEntry>,
}

/// Where the latest listings stopped, oldest first. After a seek, ext4 hashes a whole block again.
#[derive(Default)]
pub struct Listings(Vec<Cursor>);

impl Listings {
    fn remove(&mut self, node: Node) -> Option<Cursor> {
        Some(self.0.remove(self.0.iter().position(|cursor| cursor.node == node)?))
    }

    fn take(&mut self, nodes: &Nodes, node: Node, offset: u64) -> Result<Cursor> {
        if let Some(cursor) = self.remove(node).filter(|it| offset != 0 && it.offset == offset) {
            return Ok(cursor);
        }
        let mut directory = Dir::new(nodes.directory(node)?)?;
        if offset != 0 {
            directory.seek(offset.cast_signed())?;
        }
        Ok(Cursor { node, directory, offset, left_over: None })
    }

    fn keep(&mut self, cursor: Cursor) {
        if self.0.len() == MAX_CURSORS {
            self.0.remove(0);
        }
        self.0.push(cursor);
    }
}

impl Cursor {
    fn read(&mut self, room: usize, detail: Detail) -> Result<Vec<u8>> {
        let prefix_len = if detail == Detail::Attributes { size_of::<fuse_entry_out>() } else { 0 };
        let mut reply = Vec::with_capacity(room);
        while let Some(next) = self.left_over.take().map(Ok).or_else(|| self.directory.read()) {
            let next = next?;
            let name = next.file_name();
            let len = prefix_len + size_of::<fuse_dirent>() + name.count_bytes();
            let end = reply.len() + len.next_multiple_of(8);
            if end > room {
                self.left_over = Some(next);
                break;
            }
            if detail == Detail::Attributes {
                // Without a node, the guest looks the name up if it needs to.
                let directory = self.directory.fd().ok().filter(|_| !is_dots(name));
                let found = directory.and_then(|directory| Found::within(directory, name).ok());
                reply.extend(found.as_ref().map(entry).unwrap_or_default().as_bytes());
            }
            self.offset = next.offset().cast_unsigned();
            let header = fuse_dirent {
                ino: next.ino(),
                off: self.offset,
                namelen: narrow(name.count_bytes()),
                type_: match next.file_type() {
                    FileType::Unknown => libc::DT_UNKNOWN.into(),
                    known => known.as_raw_mode() >> libc::S_IFMT.trailing_zeros(),
                },
                ..Default::default()
            };
            reply.extend(header.as_bytes());
            reply.extend(name.to_bytes());
            reply.resize(end, 0);
        }
        Ok(reply)
    }
}

impl Session {
    pub fn open_directory(&mut self, request: &Request) -> Result<Reply> {
        let node = request.node();
        self.nodes.check_room(Some(node))?;
        self.nodes.hold(node, self.nodes.inode(node)?, Access::None);
        Ok(Reply::of(&fuse_open_out::default()))
    }

    pub fn list(&mut self, request: &mut Request, detail: Detail) -> Result<Reply> {
        let fuse_read_in { offset, size, .. } = request.take()?;
        let room = request.reply_room().min(size as usize).min(MAX_REPLY_LEN);
        let mut cursor = self.listings.take(&self.nodes, request.node(), offset)?;
        let reply = cursor.read(room, detail)?;
        self.listings.keep(cursor);
        Ok(Reply::Bytes(reply))
    }

    pub fn sync_directory(&self, request: &Request) -> Result<Reply> {
        fsync(self.nodes.directory(request.node())?).map(|()| Reply::EMPTY)
    }

    pub fn release_directory(&mut self, request: &Request) -> Result<Reply> {
        self.listings.remove(request.node());
        self.nodes.release(request.node()).map(|()| Reply::EMPTY)
    }
}
