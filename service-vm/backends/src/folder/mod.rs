//! A virtio-fs device that serves one whole ext4 file system.
//!
//! A node's ID is its inode's number and generation, so nothing is kept for the files that a guest
//! has only looked at. The guest's kernel checks permissions and keeps locks.

mod attributes;
mod contents;
mod creator;
mod jail;
mod listing;
mod names;
mod nodes;
mod request;
mod session;
mod sys;
mod xattrs;

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::path::Path;

use anyhow::ensure;
use fuse_abi::linux::fuse_opcode;
pub use nodes::MAX_OPEN_FILES;
use nodes::Nodes;
use request::Request;
use session::Session;
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EventFd};

use crate::message::{MessageDevice, MessageQueue, publish};
use crate::{Confinement, Progress};

const TAG_LEN: usize = 36;
const REQUEST_QUEUES: u32 = 1;

pub struct Folder {
    /// The high-priority queue, and the request queue. Both are served alike.
    queues: [MessageQueue; 2],
    session: Session,
    tag: [u8; TAG_LEN],
    /// Never signalled, as only kicks bring work.
    no_events: EventFd,
}

impl Folder {
    /// Needs root. The thread that serves it must be this one, or one that this one starts later.
    pub fn open(root: &Path, tag: &str, read_only: bool) -> anyhow::Result<Self> {
        ensure!((1..=TAG_LEN).contains(&tag.len()), "a tag has 1 to {TAG_LEN} bytes");
        let mut padded = [0; TAG_LEN];
        padded[..tag.len()].copy_from_slice(tag.as_bytes());
        Ok(Self {
            queues: Default::default(),
            session: Session::new(Nodes::mount(root, read_only)?)?,
            tag: padded,
            no_events: EventFd::new(EFD_CLOEXEC)?,
        })
    }

    /// Shuts the process into the folder, as `user`. Call it before starting any thread.
    pub fn enter(&mut self, user: u32) -> anyhow::Result<()> {
        jail::enter(&mut self.session.nodes, user)
    }
}

impl MessageDevice for Folder {
    const QUEUE_COUNT: usize = 2;
    const WAITS_FOR_IO: bool = true;

    fn queue(&mut self, index: usize) -> &mut MessageQueue {
        &mut self.queues[index]
    }

    fn config(&self) -> Vec<u8> {
        [&self.tag[..], &REQUEST_QUEUES.to_le_bytes()].concat()
    }

    fn confinement(&self) -> Confinement {
        let root = self.session.nodes.root().as_raw_fd();
        Confinement::OneFileSystem { calls: jail::SYSTEM_CALLS, root }
    }

    fn event_source(&self) -> RawFd {
        self.no_events.as_raw_fd()
    }

    fn work(&mut self) -> io::Result<Progress> {
        let mut progress = Progress::Idle;
        for queue in &mut self.queues {
            while let Some(message) = queue.pop() {
                let Some(mut request) = Request::new(&message) else {
                    queue.finish(message, 0);
                    continue;
                };
                let is_last_of_batch = request.opcode().is_some_and(can_take_long);
                let outcome = self.session.serve(&mut request);
                let len = request.answer(outcome);
                queue.finish(message, len);
                if is_last_of_batch {
                    progress = Progress::More;
                    break;
                }
            }
        }
        Ok(progress.or(publish(&mut self.queues)))
    }
}

/// A whole batch of these could look like a hang.
fn can_take_long(opcode: fuse_opcode) -> bool {
    use fuse_opcode::*;
    matches!(
        opcode,
        FUSE_FSYNC | FUSE_FSYNCDIR | FUSE_SYNCFS | FUSE_FALLOCATE | FUSE_COPY_FILE_RANGE
    )
}
