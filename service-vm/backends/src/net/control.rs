//! A NIC's control queue, on which a driver says how many pairs of queues it uses (virtio 1.2, 5.1.6.5.6).

use virtio_bindings::virtio_net::{
    VIRTIO_NET_CTRL_MQ, VIRTIO_NET_CTRL_MQ_VQ_PAIRS_SET, VIRTIO_NET_ERR, VIRTIO_NET_OK,
};

use crate::{Progress, Ring};

/// A class, a command and the count.
const COMMAND_BYTES: usize = 4;

/// Answers a ringful of commands at most. `use_pairs` says whether it has taken the count.
pub fn answer_net_commands(ring: &mut Ring, mut use_pairs: impl FnMut(u16) -> bool) -> Progress {
    let mut buffers = ring.new_buffers();
    for _ in 0..ring.size() {
        buffers.clear();
        let Some(chain) = ring.pop_or_ask_for_kick(&mut buffers) else { return Progress::Idle };
        let lengths = chain.salvage(&mut buffers);
        if lengths.writable == 0 {
            ring.abandon_unanswerable();
            return Progress::Idle;
        }
        let is_done = lengths.readable == COMMAND_BYTES && {
            let [class, command, count @ ..] = buffers.read::<COMMAND_BYTES>(0);
            u32::from(class) == VIRTIO_NET_CTRL_MQ
                && u32::from(command) == VIRTIO_NET_CTRL_MQ_VQ_PAIRS_SET
                && use_pairs(u16::from_le_bytes(count))
        };
        let status = if is_done { VIRTIO_NET_OK } else { VIRTIO_NET_ERR };
        buffers.write(lengths.readable, &status.to_le_bytes()[..1]);
        ring.complete(chain.head, 1);
        ring.publish();
    }
    Progress::More
}
