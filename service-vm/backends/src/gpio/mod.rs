//! A GPIO controller (virtio 1.2, 5.18) with the lines of one of the service VM's chips.

mod line;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, ErrorKind::InvalidInput};
use std::os::fd::{AsRawFd, RawFd};
use std::path::Path;
use std::sync::Arc;

use zerocopy::FromBytes;
use zerocopy::little_endian::{U16, U32};

use self::line::{Line, Trigger};
use crate::events::Events;
use crate::message::{Message, MessageDevice, MessageQueue, publish};
use crate::{Confinement, Progress};

const REQUESTS: usize = 0;
const INTERRUPTS: usize = 1;
const QUEUE_COUNT: usize = 2;
const FEATURE_INTERRUPTS: u64 = 1 << 0;

const GET_NAMES: u16 = 1;
const GET_DIRECTION: u16 = 2;
const SET_DIRECTION: u16 = 3;
const GET_VALUE: u16 = 4;
const SET_VALUE: u16 = 5;
const SET_TRIGGER: u16 = 6;

const DIRECTION_NONE: u8 = 0;
const DIRECTION_OUT: u8 = 1;
const DIRECTION_IN: u8 = 2;
const TRIGGERS: [(u8, Option<Trigger>); 6] = [
    (0, None),
    (1, Some(Trigger::Rising)),
    (2, Some(Trigger::Falling)),
    (3, Some(Trigger::BothEdges)),
    (4, Some(Trigger::High)),
    (8, Some(Trigger::Low)),
];

const OK: u8 = 0;
const ERROR: u8 = 1;
const NO_INTERRUPT: u8 = 0;
const INTERRUPT: u8 = 1;

#[derive(FromBytes)]
#[repr(C)]
struct Request {
    kind: U16,
    line: U16,
    value: U32,
}

pub struct Gpio {
    queues: [MessageQueue; QUEUE_COUNT],
    events: Events,
    lines: Vec<Line>,
    names: Vec<u8>,
    config: Vec<u8>,
    /// For each line whose interrupt is unmasked, the message that will report it.
    unmasked: BTreeMap<usize, Message>,
}

impl Gpio {
    pub fn new(chip: &Path) -> io::Result<Self> {
        let chip = Arc::new(File::open(chip)?);
        let count = gpiocdev_uapi::v2::get_chip_info(&chip).map_err(io::Error::other)?.num_lines;
        let lines: Vec<_> = (0..count).map(|offset| Line::new(chip.clone(), offset)).collect();
        let names = pack_names(&lines.iter().map(Line::name).collect::<io::Result<Vec<_>>>()?);
        let count = u16::try_from(count).map_err(io::Error::other)?;
        let names_len = u32::try_from(names.len()).map_err(io::Error::other)?;
        Ok(Self {
            queues: Default::default(),
            events: Events::new()?,
            lines,
            names,
            config: [count.into(), names_len].map(u32::to_le_bytes).concat(),
            unmasked: BTreeMap::new(),
        })
    }

    fn reply_to(&mut self, message: &Message) -> Vec<u8> {
        match message.header::<Request>() {
            Some(request) if request.kind == GET_NAMES => [&[OK], &self.names[..]].concat(),
            Some(request) => self.perform(&request).map_or(vec![ERROR, 0], |value| vec![OK, value]),
            None => vec![ERROR, 0],
        }
    }

    fn perform(&mut self, request: &Request) -> io::Result<u8> {
        let index = usize::from(request.line.get());
        let line = self.lines.get_mut(index).ok_or(InvalidInput)?;
        match (request.kind.get(), u8::try_from(request.value.get()).or(Err(InvalidInput))?) {
            (GET_DIRECTION, _) => {
                return Ok(if line.is_output()? { DIRECTION_OUT } else { DIRECTION_IN });
            }
            (GET_VALUE, _) => return line.level().map(u8::from),
            (SET_DIRECTION, DIRECTION_NONE) => line.release(),
            (SET_DIRECTION, DIRECTION_OUT) => line.make_output()?,
            (SET_DIRECTION, DIRECTION_IN) => line.make_input()?,
            (SET_VALUE, level @ (0 | 1)) => line.set_level(level == 1)?,
            (SET_TRIGGER, code) => {
                let &(_, trigger) = TRIGGERS.iter().find(|it| it.0 == code).ok_or(InvalidInput)?;
                line.set_trigger(trigger, &self.events)?;
                if trigger.is_some() {
                    self.report_interrupt(index);
                } else if let Some(message) = self.unmasked.remove(&index) {
                    self.queues[INTERRUPTS].answer(message, &[NO_INTERRUPT]);
                }
            }
            _ => return Err(InvalidInput.into()),
        }
        Ok(0)
    }

    fn unmask(&mut self, message: Message) {
        match message.header::<U16>().map(|line| usize::from(line.get())) {
            Some(index) if index < self.lines.len() && !self.unmasked.contains_key(&index) => {
                self.unmasked.insert(index, message);
                self.report_interrupt(index);
            }
            _ => self.queues[INTERRUPTS].answer(message, &[NO_INTERRUPT]),
        }
    }

    fn report_interrupt(&mut self, index: usize) {
        if self.unmasked.contains_key(&index)
            && self.lines[index].take_interrupt()
            && let Some(message) = self.unmasked.remove(&index)
        {
            self.queues[INTERRUPTS].answer(message, &[INTERRUPT]);
        }
    }
}

/// Ends each name with a zero. Virtio wants them unique and in ASCII, so others are left blank.
fn pack_names(names: &[String]) -> Vec<u8> {
    let mut packed = Vec::new();
    for (index, name) in names.iter().enumerate() {
        if name.is_ascii() && !names[..index].contains(name) {
            packed.extend(name.bytes());
        }
        packed.push(0);
    }
    if packed.len() == names.len() { Vec::new() } else { packed }
}

impl MessageDevice for Gpio {
    const QUEUE_COUNT: usize = QUEUE_COUNT;

    fn queue(&mut self, index: usize) -> &mut MessageQueue {
        &mut self.queues[index]
    }

    fn features(&self) -> u64 {
        FEATURE_INTERRUPTS
    }

    fn config(&self) -> Vec<u8> {
        self.config.clone()
    }

    fn confinement(&self) -> Confinement {
        Confinement::CommonCallsAnd(&[libc::SYS_ioctl])
    }

    fn event_source(&self) -> RawFd {
        self.events.as_raw_fd()
    }

    fn before_stop(&mut self, queue: usize) -> io::Result<()> {
        if queue == INTERRUPTS {
            // They finish out of order, so the ring cannot keep them. The driver sends them again.
            for message in std::mem::take(&mut self.unmasked).into_values() {
                self.queues[INTERRUPTS].answer(message, &[NO_INTERRUPT]);
            }
        }
        Ok(())
    }

    fn work(&mut self) -> io::Result<Progress> {
        for event in self.events.take()? {
            if let Ok(index) = usize::try_from(event.data())
                && let Some(line) = self.lines.get_mut(index)
            {
                line.read_edges();
                self.report_interrupt(index);
            }
        }
        // These come first, so that a request that disables an interrupt finds its message.
        while let Some(message) = self.queues[INTERRUPTS].pop() {
            self.unmask(message);
        }
        while let Some(message) = self.queues[REQUESTS].pop() {
            let reply = self.reply_to(&message);
            self.queues[REQUESTS].answer(message, &reply);
        }
        Ok(publish(self.queues.iter_mut().rev()))
    }
}

#[cfg(test)]
mod tests {
    use super::pack_names;

    #[test]
    fn names_that_virtio_forbids_are_blank() {
        assert_eq!(pack_names(&["a", "", "a", "é", "b"].map(String::from)), b"a\0\0\0\0b\0");
        assert_eq!(pack_names(&["", ""].map(String::from)), b"");
    }
}
