//! Answers a disk's requests with errors once it has no backend. Linux ignores NEEDS_RESET, and
//! would wait for them for ever.

use anyhow::Result;
use sel4_virt_sys::Ring;
use virtio_bindings::virtio_blk::VIRTIO_BLK_S_IOERR;
use virtio_queue::{QueueOwnedT, QueueT};
use vm_memory::{Bytes, GuestAddress};

use crate::memory::Memory;
use crate::signals::{self, Signal};

/// Fails all that is outstanding, and asks for a kick with the next request.
pub fn fail_requests(memory: &Memory, ring: &Ring, features: u64, signal: &Signal) -> Result<()> {
    signals::take(&signal.kick);
    let (mut queue, guest) = (memory.queue(ring, features)?, &*memory.guest);
    for _ in 0..queue.size() {
        let Some(chain) = queue.iter(guest)?.next() else { break };
        let head = chain.head_index();
        let status =
            chain.writable().last().map(|buffer| buffer.addr().0.wrapping_add(buffer.len().into()));
        if let Some(end) = status {
            _ = guest
                .write_obj(u8::try_from(VIRTIO_BLK_S_IOERR)?, GuestAddress(end.wrapping_sub(1)));
        }
        queue.add_used(guest, head, 1)?;
    }
    signal.call.write(1)?;
    if queue.enable_notification(guest)? {
        signal.kick.write(1)?;
    }
    Ok(())
}
