use std::collections::BTreeSet;

use fake_guest::{Guest, gicd, passthrough};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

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

    /// Checks that all that is newly listed was due, and that nothing due waits by a free list register.
    fn follow(&mut self, guest: &mut Guest) {
        for vcpu in 0..VCPUS {
            let ids: Vec<_> =
                guest.cpu(vcpu).list_registers.iter().flatten().map(|it| it.interrupt.id).collect();
            for &id in &ids {
                if !self.listed[vcpu].contains(&id) {
                    assert!(self.is_due((id - passthrough(0)).into(), vcpu), "{id} was not due");
                    self.latched.remove(&id);
                    self.listed[vcpu].insert(id);
                }
            }
            assert_eq!(ids.len(), self.listed[vcpu].len(), "one was overwritten or duplicated");
        }
        for vcpu in (0..VCPUS).filter(|&vcpu| self.listed[vcpu].len() < vmm::gic::LIST_REGISTERS) {
            assert_eq!((0..LINES).find(|&line| self.is_due(line, vcpu)), None);
        }
    }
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
}
