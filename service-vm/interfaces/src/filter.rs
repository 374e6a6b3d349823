//! Filtering what an interface receives, with classic BPF in Linux's traffic control.

use anyhow::{Context, Result};
use netlink_packet_core::{DefaultNla, NLM_F_CREATE, NLM_F_REPLACE};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::tc::{TcAttribute, TcHandle, TcMessage, TcOption};
use zerocopy::{Immutable, IntoBytes};

use crate::{ask, index};

const INGRESS_QUEUE: TcHandle = TcHandle { major: 0xffff, minor: 0 };
const ALL_PROTOCOLS: u16 = 3;
const PROGRAM_LENGTH: u16 = 4;
const PROGRAM: u16 = 5;
const FLAGS: u16 = 8;
const RESULT_IS_VERDICT: u32 = 1;
const DROP: u32 = 2;

/// Linux's `sock_filter`.
#[derive(Clone, Copy, Debug, IntoBytes, Immutable)]
#[repr(C)]
pub struct Instruction {
    pub code: u16,
    /// How many instructions a comparison skips.
    pub if_true: u8,
    pub if_false: u8,
    pub operand: u32,
}

impl Instruction {
    pub const fn returning(value: u32) -> Self {
        Self { code: 0x06, if_true: 0, if_false: 0, operand: value }
    }
}

/// The interface drops all that it receives, but for what [`admit_only`] lets in.
pub fn close(name: &str) -> Result<()> {
    let mut queue = TcMessage::with_index(index(name)?.cast_signed());
    (queue.header.handle, queue.header.parent) = (INGRESS_QUEUE, TcHandle::INGRESS);
    queue.attributes.push(TcAttribute::Kind("ingress".into()));
    ask(Message::NewQueueDiscipline(queue), NLM_F_CREATE)
        .with_context(|| format!("interface {name}"))?;
    set_classifier(name, 2, &[Instruction::returning(DROP)], RESULT_IS_VERDICT)
}

/// Lets in the frames for which `program` does not return zero, in place of any earlier program's.
/// It is not the verdict itself, as zero would then pass a frame that is too short to be read.
pub fn admit_only(name: &str, program: &[Instruction]) -> Result<()> {
    set_classifier(name, 1, program, 0)
}

fn set_classifier(name: &str, rank: u16, program: &[Instruction], flags: u32) -> Result<()> {
    let mut classifier = TcMessage::with_index(index(name)?.cast_signed());
    (classifier.header.handle, classifier.header.parent) = (1.into(), INGRESS_QUEUE);
    classifier.header.info = u32::from(rank) << 16 | u32::from(ALL_PROTOCOLS.to_be());
    let option = |kind, bytes: &[u8]| TcOption::Other(DefaultNla::new(kind, bytes.into()));
    let options = vec![
        option(PROGRAM_LENGTH, u16::try_from(program.len())?.as_bytes()),
        option(PROGRAM, program.as_bytes()),
        option(FLAGS, flags.as_bytes()),
    ];
    classifier.attributes.extend([TcAttribute::Kind("bpf".into()), TcAttribute::Options(options)]);
    ask(Message::NewTrafficFilter(classifier), NLM_F_CREATE | NLM_F_REPLACE)
        .with_context(|| format!("the filter of {name}"))
}
