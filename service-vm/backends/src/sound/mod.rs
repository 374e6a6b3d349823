//! A sound card (virtio 1.2, 5.14) that plays to and records from one ALSA PCM.

mod alsa;
mod format;
mod stream;

use std::io;
use std::os::fd::{AsRawFd, RawFd};

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use self::format::{Format, MAX_CHANNELS};
use self::stream::Stream;
use crate::events::Events;
use crate::message::{Message, MessageDevice, MessageQueue, publish};
use crate::{Confinement, Progress};

const CONTROL: usize = 0;
const NOTIFICATIONS: usize = 1;
const FIRST_STREAM_QUEUE: usize = 2;

const PCM_INFO: u32 = 0x100;
const SET_PARAMETERS: u32 = 0x101;
const PREPARE: u32 = 0x102;
const RELEASE: u32 = 0x103;
const START: u32 = 0x104;
const STOP: u32 = 0x105;

/// There is one stream each way, and this is its number too.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Direction {
    Playback = 0,
    Capture = 1,
}

const DIRECTIONS: [Direction; 2] = [Direction::Playback, Direction::Capture];

#[derive(Clone, Copy)]
enum Status {
    Ok = 0x8000,
    BadMessage = 0x8001,
    NotSupported = 0x8002,
    IoError = 0x8003,
}

#[derive(FromBytes)]
#[repr(C)]
struct Parameters {
    code: U32,
    stream: U32,
    buffer_len: U32,
    period_len: U32,
    features: U32,
    channels: u8,
    encoding: u8,
    rate: u8,
}

#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
struct StreamInfo {
    function_group: U32,
    features: U32,
    encodings: U64,
    rates: U64,
    direction: u8,
    min_channels: u8,
    max_channels: u8,
    padding: [u8; 5],
}

pub struct Sound {
    control: MessageQueue,
    /// Never used, as there are no jacks and no stream offers notifications.
    notifications: MessageQueue,
    streams: [Stream; 2],
    events: Events,
}

impl Sound {
    pub fn new(pcm: &str) -> io::Result<Self> {
        Ok(Self {
            control: MessageQueue::default(),
            notifications: MessageQueue::default(),
            streams: DIRECTIONS.map(|direction| Stream::new(direction, pcm)),
            events: Events::new()?,
        })
    }

    /// Returns what follows the status in the reply.
    fn perform(&mut self, request: &Message) -> Result<Vec<u8>, Status> {
        let [code, stream] = request.header::<[U32; 2]>().ok_or(Status::BadMessage)?.map(U32::get);
        let stream = self.streams.get_mut(stream as usize).ok_or(Status::BadMessage);
        match code {
            PCM_INFO => return describe_streams(request).ok_or(Status::BadMessage),
            SET_PARAMETERS => stream?.set_format(requested_format(request)?),
            PREPARE => stream?.prepare(&self.events),
            RELEASE => stream?.release(),
            START => stream?.start(&self.events),
            STOP => stream?.stop(),
            _ => Err(Status::NotSupported),
        }
        .map(|()| Vec::new())
    }
}

fn describe_streams(request: &Message) -> Option<Vec<u8>> {
    let [_, first, count, len] = request.header::<[U32; 4]>()?.map(|field| field.get() as usize);
    let describe = |&direction| StreamInfo {
        encodings: Format::encoding_mask().into(),
        rates: Format::rate_mask().into(),
        direction: direction as u8,
        min_channels: 1,
        max_channels: MAX_CHANNELS,
        ..StreamInfo::default()
    };
    let infos: Vec<_> = DIRECTIONS.get(first..first + count)?.iter().map(describe).collect();
    let fits = size_of::<U32>() + infos.as_bytes().len() <= request.reply_room;
    (len == size_of::<StreamInfo>() && fits).then(|| infos.as_bytes().into())
}

fn requested_format(request: &Message) -> Result<Format, Status> {
    let Parameters { features, channels, encoding, rate, .. } =
        request.header().ok_or(Status::BadMessage)?;
    let format = Format::from_virtio(channels, encoding, rate);
    format.filter(|_| features == 0).ok_or(Status::NotSupported)
}

impl MessageDevice for Sound {
    const QUEUE_COUNT: usize = FIRST_STREAM_QUEUE + DIRECTIONS.len();

    fn queue(&mut self, index: usize) -> &mut MessageQueue {
        match index {
            CONTROL => &mut self.control,
            NOTIFICATIONS => &mut self.notifications,
            _ => &mut self.streams[index - FIRST_STREAM_QUEUE].queue,
        }
    }

    fn config(&self) -> Vec<u8> {
        let (jacks, streams, channel_maps, controls) = (0, 2, 0, 0);
        [jacks, streams, channel_maps, controls].map(u32::to_le_bytes).concat()
    }

    fn confinement(&self) -> Confinement {
        Confinement::Unfiltered
    }

    fn event_source(&self) -> RawFd {
        self.events.as_raw_fd()
    }

    fn work(&mut self) -> io::Result<Progress> {
        self.events.take()?;
        while let Some(request) = self.control.pop() {
            let (status, payload) = match self.perform(&request) {
                Ok(payload) => (Status::Ok, payload),
                Err(status) => (status, Vec::new()),
            };
            self.control.answer(request, &[&(status as u32).to_le_bytes(), &payload[..]].concat());
        }
        self.streams.iter_mut().try_for_each(|stream| stream.work(&mut self.events))?;
        // A stream's buffers are back before its release is answered.
        let buffers = self.streams.iter_mut().map(|stream| &mut stream.queue);
        let progress = publish(buffers.chain([&mut self.control]));
        // Starting a program takes a while, which the driver need not wait for.
        self.streams.iter_mut().try_for_each(|stream| stream.tend_program(&mut self.events))?;
        Ok(progress)
    }
}
