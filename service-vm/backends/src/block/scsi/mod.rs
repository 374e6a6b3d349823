//! The disk as the only target and logical unit of a virtio-scsi host (virtio 1.2, 5.6).

mod command;
mod control;
mod inquiry;
mod mode;
mod request;
mod sense;

use std::io;
use std::os::fd::RawFd;

use anyhow::{Context, ensure};

use self::control::ControlQueue;
use self::request::{CDB_LEN, SENSE_LEN, ScsiRequest};
use super::engine::Engine;
use super::queue::WriteCache;
use super::{CONFINEMENT, Counters, Image};
use crate::{Confinement, DeviceModel, Progress, Ring};

const CONTROL_QUEUE: usize = 0;
const EVENT_QUEUE: usize = 1;
const FIRST_REQUEST_QUEUE: usize = 2;
const REQUEST_QUEUES: u16 = 1;

/// With the header and the response, a request fits a queue of 128 without an indirect table.
const SEG_MAX: u32 = 126;
/// 256 KiB. With [`COMMANDS_PER_LUN`], it bounds how much of the window a driver uses.
const MAX_SECTORS: u32 = 512;
const COMMANDS_PER_LUN: u32 = 32;
const EVENT_LEN: u32 = 16;

pub struct Scsi {
    engine: Engine<ScsiRequest>,
    control: Option<ControlQueue>,
    /// Only held, as the disk never changes.
    events: Option<Ring>,
}

impl Scsi {
    pub fn new(image: Image) -> anyhow::Result<Self> {
        // READ CAPACITY gives the number of the last sector.
        ensure!(image.sector_count() > 0, "a SCSI disk needs an image of at least one sector");
        let engine = Engine::new(image, REQUEST_QUEUES).context("cannot set up io_uring")?;
        Ok(Self { engine, control: None, events: None })
    }

    pub fn counters(&self) -> Counters {
        self.engine.counters()
    }
}

impl DeviceModel for Scsi {
    fn queue_count(&self) -> usize {
        FIRST_REQUEST_QUEUE + usize::from(REQUEST_QUEUES)
    }

    fn features(&self) -> u64 {
        0
    }

    fn config(&self) -> Vec<u8> {
        let (max_channel_and_target, max_lun) = (0, 0);
        let fields = [
            REQUEST_QUEUES.into(),
            SEG_MAX,
            MAX_SECTORS,
            COMMANDS_PER_LUN,
            EVENT_LEN,
            SENSE_LEN.into(),
            CDB_LEN.into(),
            max_channel_and_target,
            max_lun,
        ];
        fields.map(u32::to_le_bytes).concat()
    }

    fn confinement(&self) -> Confinement {
        CONFINEMENT
    }

    fn event_source(&self) -> RawFd {
        self.engine.event_source()
    }

    fn start(&mut self, queue: usize, ring: Ring, _features: u64) -> io::Result<()> {
        match queue {
            CONTROL_QUEUE => self.control = Some(ControlQueue::new(ring)),
            EVENT_QUEUE => self.events = Some(ring),
            _ => self.engine.start(queue - FIRST_REQUEST_QUEUE, ring, WriteCache::WriteBack)?,
        }
        Ok(())
    }

    fn stop(&mut self, queue: usize) -> io::Result<Option<Ring>> {
        match queue {
            CONTROL_QUEUE => Ok(self.control.take().map(|control| control.ring)),
            EVENT_QUEUE => Ok(self.events.take()),
            _ => self.engine.stop(queue - FIRST_REQUEST_QUEUE),
        }
    }

    fn work(&mut self) -> io::Result<Progress> {
        let Some(control) = &mut self.control else { return self.engine.work() };
        // First, so that the engine then sees every command that was sent before this request.
        control.accept(&self.engine);
        let progress = self.engine.work()?;
        Ok(if control.answer(&self.engine) { Progress::More } else { progress })
    }
}

/// Whether a request's `lun` field names the disk, by peripheral or by flat addressing.
fn addresses_the_disk(lun: [u8; 8]) -> bool {
    matches!(lun, [1, 0, 0 | 0x40, 0, 0, 0, 0, 0])
}
