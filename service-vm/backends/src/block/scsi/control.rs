//! Answers the guest's task management requests, by letting earlier commands finish.

use virtio_bindings::virtio_scsi::{
    VIRTIO_SCSI_S_BAD_TARGET, VIRTIO_SCSI_S_FAILURE, VIRTIO_SCSI_S_FUNCTION_REJECTED,
    VIRTIO_SCSI_S_OK, VIRTIO_SCSI_T_AN_QUERY, VIRTIO_SCSI_T_AN_SUBSCRIBE, VIRTIO_SCSI_T_TMF,
    VIRTIO_SCSI_T_TMF_QUERY_TASK_SET,
};

use super::addresses_the_disk;
use super::request::ScsiRequest;
use crate::block::engine::Engine;
use crate::buffers::Buffers;
use crate::ring::{Chain, Lengths};
use crate::{MAX_QUEUE_SIZE, Ring};

const TASK_LEN: usize = 24;
const TASK_FUNCTION_OFFSET: usize = 4;
const TASK_LUN_OFFSET: usize = 8;
const NOTIFICATION_LEN: usize = 16;
const NOTIFICATION_LUN_OFFSET: usize = 4;
/// A task's response code is the first byte and a notification's the fifth, so this fails either.
const FAILURE: [u8; 5] = [VIRTIO_SCSI_S_FAILURE.to_le_bytes()[0]; 5];

struct Waiting {
    chain: Chain,
    /// Commands complete in order, so by this count all earlier ones have, even if the driver
    /// keeps sending more.
    due_at_completion: u64,
}

pub struct ControlQueue {
    pub ring: Ring,
    buffers: Buffers,
    waiting: Option<Waiting>,
}

impl ControlQueue {
    pub fn new(ring: Ring) -> Self {
        Self { buffers: ring.new_buffers(), ring, waiting: None }
    }

    pub fn accept(&mut self, engine: &Engine<ScsiRequest>) {
        if self.waiting.is_none() {
            self.buffers.clear();
            let due_at_completion =
                engine.counters().completed_requests + u64::from(MAX_QUEUE_SIZE);
            let chain = self.ring.pop_or_ask_for_kick(&mut self.buffers);
            self.waiting = chain.map(|chain| Waiting { chain, due_at_completion });
        }
    }

    /// True if it answered a request. The driver then reuses the buffers of what it aborted.
    pub fn answer(&mut self, engine: &Engine<ScsiRequest>) -> bool {
        let is_due = |waiting: &mut Waiting| {
            engine.is_drained() || engine.counters().completed_requests >= waiting.due_at_completion
        };
        let Some(Waiting { chain, .. }) = self.waiting.take_if(is_due) else { return false };
        let lengths = chain.salvage(&mut self.buffers);
        if lengths.writable == 0 {
            self.ring.abandon_unanswerable();
            return false;
        }
        let written = respond(&self.buffers, lengths).unwrap_or_else(|| {
            self.buffers.write(lengths.readable, &FAILURE);
            FAILURE.len().min(lengths.writable)
        });
        self.ring.complete(chain.head, written);
        self.ring.publish();
        true
    }
}

/// Returns the length of the response, unless the request is malformed.
fn respond(buffers: &Buffers, lengths: Lengths) -> Option<usize> {
    let for_lun_at = |offset, response: u32| {
        let is_ours = addresses_the_disk(buffers.read(offset));
        (if is_ours { response } else { VIRTIO_SCSI_S_BAD_TARGET }).to_le_bytes()[0]
    };
    let response: &[u8] = match u32::from_le_bytes(buffers.read(0)) {
        VIRTIO_SCSI_T_TMF if lengths.readable >= TASK_LEN => {
            // No earlier command is left, so there is nothing to abort, reset or find.
            let response = match u32::from_le_bytes(buffers.read(TASK_FUNCTION_OFFSET)) {
                ..=VIRTIO_SCSI_T_TMF_QUERY_TASK_SET => VIRTIO_SCSI_S_OK,
                _ => VIRTIO_SCSI_S_FUNCTION_REJECTED,
            };
            &[for_lun_at(TASK_LUN_OFFSET, response)]
        }
        VIRTIO_SCSI_T_AN_QUERY | VIRTIO_SCSI_T_AN_SUBSCRIBE
            if lengths.readable >= NOTIFICATION_LEN =>
        {
            // The mask of supported events is empty.
            &[0, 0, 0, 0, for_lun_at(NOTIFICATION_LUN_OFFSET, VIRTIO_SCSI_S_OK)]
        }
        _ => return None,
    };
    (response.len() <= lengths.writable).then(|| {
        buffers.write(lengths.readable, response);
        response.len()
    })
}
