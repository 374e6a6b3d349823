use std::collections::BTreeSet;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use sel4_virt_sys::module::{HYPERCALL_DOORBELL, HYPERCALL_WAIT};
use vm_config::DeviceMap;
use vmm::{Exit, Frame, Notifications};

use crate::guest::{Guest, LOAD, RAM, SMC, STORE, WFI, gicd, passthrough};

const VCPUS: usize = 2;
const LINES: usize = 10;

#[derive(Clone, Debug)]
enum GicStep {
    Raise(usize),
    Enable(usize, bool),
    Route(usize, u8),
    Prioritise(usize, u8),
    Acknowledge(usize),
    End(usize),
}

fn gic_step() -> impl Strategy<Value = GicStep> {
    prop_oneof![
        3 => (0..LINES).prop_map(GicStep::Raise),
        2 => (0..LINES, prop::bool::weighted(0.7)).prop_map(|(line, on)| GicStep::Enable(line, on)),
        1 => (0..LINES, 0..4u8).prop_map(|(line, targets)| GicStep::Route(line, targets)),
        1 => (0..LINES, 0..0xf0u8).prop_map(|(line, level)| GicStep::Prioritise(line, level)),
        2 => (0..VCPUS).prop_map(GicStep::Acknowledge),
        2 => (0..VCPUS).prop_map(GicStep::End),
    ]
}

/// An edge-triggered distributor at its simplest: a line is latched, listed, both or neither.
#[derive(Default)]
struct Model {
    latched: BTreeSet<u16>,
    enabled: BTreeSet<u16>,
    targets: [u8; LINES],
    listed: [BTreeSet<u16>; VCPUS],
}

impl Model {
    fn is_due(&self, line: usize, vcpu: usize) -> bool {
        let id = passthrough(line);
        self.latched.contains(&id)
            && self.enabled.contains(&id)
            && self.targets[line] >> vcpu & 1 != 0
            && !self.listed.iter().any(|listed| listed.contains(&id))
    }

    /// Checks that all that is newly listed was due, and that nothing due waits by a free slot.
    fn follow(&mut self, guest: &mut Guest) {
        for vcpu in 0..VCPUS {
            let ids: Vec<_> =
                guest.cpu(vcpu).slots.iter().flatten().map(|it| it.interrupt.id).collect();
            for &id in &ids {
                if !self.listed[vcpu].contains(&id) {
                    assert!(self.is_due((id - passthrough(0)).into(), vcpu), "{id} was not due");
                    self.latched.remove(&id);
                    self.listed[vcpu].insert(id);
                }
            }
            assert_eq!(ids.len(), self.listed[vcpu].len(), "one was overwritten or duplicated");
        }
        for vcpu in (0..VCPUS).filter(|&vcpu| self.listed[vcpu].len() < vmm::gic::SLOTS) {
            assert_eq!((0..LINES).find(|&line| self.is_due(line, vcpu)), None);
        }
    }
}

#[derive(Clone, Debug)]
enum Event {
    Exit { vcpu: usize, exit: Exit, registers: [u64; 4], pstate: u64 },
    Notify(Notifications),
    BridgeAnswers,
    BridgeSignals(u32),
    Acknowledge(usize),
    Wait(u32),
}

/// Random, but mostly near something that means something.
fn value() -> impl Strategy<Value = u64> {
    prop_oneof![
        3 => 0..16u64,
        2 => any::<u64>(),
        1 => Just(u64::MAX),
        1 => Just(RAM.base),
        2 => (select(&[0x8400_0000u64, 0xc400_0000]), 0..20u64).prop_map(|(base, call)| base + call),
    ]
}

fn exit() -> impl Strategy<Value = Exit> {
    let map = DeviceMap::default();
    let pages = vec![
        map.distributor(),
        map.console(),
        map.agent(),
        map.rtc(),
        map.virtio(0),
        map.virtio(1),
    ];
    let offset =
        prop_oneof![(0..0x48u64).prop_map(|word| 4 * word), 0..0x1000u64, 0xff8..0x1000u64];
    let address = prop_oneof![9 => (select(pages), offset).prop_map(|(page, offset)| page + offset), 1 => any::<u64>()];
    // Any size, sign, register and direction.
    let access = any::<u32>().prop_map(|bits| 0x9100_0007 | bits & 0x02ff_8040);
    let abort = prop_oneof![3 => select(&[LOAD, STORE]), 3 => access, 1 => any::<u32>()];
    let trap = prop_oneof![select(&[WFI, WFI | 1, SMC]), any::<u32>()];
    prop_oneof![
        12 => (value(), address, abort).prop_map(|(pc, address, syndrome)| Exit::Abort { pc, address, syndrome }),
        4 => trap.prop_map(|syndrome| Exit::Trap { syndrome }),
        1 => (value(), prop_oneof![value(), HYPERCALL_DOORBELL..=HYPERCALL_WAIT]).prop_map(|(pc, number)| Exit::Hypercall { pc, number }),
        1 => select(&[Exit::Undefined, Exit::Timer]),
        1 => prop_oneof![0..5usize, any::<usize>()].prop_map(|slot| Exit::Completed { slot }),
    ]
}

fn event() -> impl Strategy<Value = Event> {
    let exit = (0..4usize, exit(), [value(), value(), value(), value()], value());
    let notifications = (any::<[bool; 2]>(), 0..4u32, any::<u32>());
    prop_oneof![
        12 => exit.prop_map(|(vcpu, exit, registers, pstate)| Event::Exit { vcpu, exit, registers, pstate }),
        1 => notifications.prop_map(|([alarm, console], peers, passthrough)| {
            Event::Notify(Notifications { alarm, console, peers, passthrough })
        }),
        1 => Just(Event::BridgeAnswers),
        1 => any::<u32>().prop_map(Event::BridgeSignals),
        1 => (0..4usize).prop_map(Event::Acknowledge),
        1 => any::<u32>().prop_map(Event::Wait),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn the_distributor_loses_and_duplicates_nothing(steps in vec(gic_step(), 0..300)) {
        let mut guest = Guest::new(VCPUS);
        let mut model = Model { targets: [1; LINES], ..Model::default() };
        (0..LINES).for_each(|line| guest.set_byte(0, gicd::TARGETS, passthrough(line), 1));
        let mut active = [const { Vec::new() }; VCPUS];
        for step in steps {
            match step {
                GicStep::Raise(line) => {
                    model.latched.insert(passthrough(line));
                    guest.raise(1 << line);
                }
                GicStep::Enable(line, true) => {
                    model.enabled.insert(passthrough(line));
                    guest.set_bit(0, gicd::SET_ENABLE, passthrough(line));
                }
                GicStep::Enable(line, false) => {
                    model.enabled.remove(&passthrough(line));
                    guest.set_bit(1, gicd::CLEAR_ENABLE, passthrough(line));
                }
                GicStep::Route(line, targets) => {
                    model.targets[line] = targets;
                    guest.set_byte(1, gicd::TARGETS, passthrough(line), targets);
                }
                GicStep::Prioritise(line, level) => {
                    guest.set_byte(0, gicd::PRIORITY, passthrough(line), level);
                }
                GicStep::Acknowledge(vcpu) => active[vcpu].extend(guest.cpu(vcpu).acknowledge()),
                GicStep::End(vcpu) => {
                    if let Some(id) = active[vcpu].pop() {
                        model.listed[vcpu].remove(&id);
                        guest.end(vcpu, id);
                    }
                }
            }
            model.follow(&mut guest);
        }
    }

    #[test]
    fn no_sequence_of_events_panics(vcpus in 1..=4usize, events in vec(event(), 0..300)) {
        let mut guest = Guest::new(vcpus);
        guest.start_virtio();
        for event in events {
            match event {
                Event::Exit { vcpu, exit, registers, pstate } => {
                    let running = guest.running();
                    let Some(&vcpu) = running.get(vcpu).or(running.first()) else { continue };
                    let frame = &mut guest.cpu(vcpu).frame.0;
                    (frame[Frame::PC], frame[Frame::PSTATE]) = (registers[3] ^ 4, pstate);
                    frame[Frame::x(0)..=Frame::x(3)].copy_from_slice(&registers);
                    guest.exit(vcpu, exit);
                }
                Event::Notify(notifications) => guest.vm.handle_notifications(notifications),
                Event::BridgeAnswers => guest.bridge_answers(),
                Event::BridgeSignals(signals) => guest.bridge_signals(signals),
                Event::Acknowledge(vcpu) => _ = guest.cpu(vcpu).acknowledge(),
                Event::Wait(ticks) => guest.advance_to(guest.vm.kernel.now + u64::from(ticks)),
            }
        }
    }
}
