use fake_guest::manager::{managed, order};
use fake_guest::{Guest, RAM, VIRTIO, config, psci};
use fake_guest::{TICKS_PER_SECOND as SECOND, gicd};
use vm_config::{Restart, VmConfig};
use vm_control::{Order, State, Verb};

fn succeed(mut guest: Guest<'static>) -> Guest<'static> {
    guest.vm.kernel.loads.clear();
    guest.replace_vmm(&mut [])
}

fn with_virtio() -> Guest<'static> {
    let mut guest = Guest::new(2);
    guest.start_virtio();
    guest
}

#[track_caller]
fn assert_waits_for_the_bridge(mut guest: Guest) {
    guest.wait(100 * SECOND);
    assert_eq!((guest.running(), guest.vm.kernel.loads.len()), (vec![], 0));
    guest.bridge_answers();
    assert_eq!(guest.running(), [0]);
}

#[test]
fn a_successor_loads_nothing_until_the_bridge_has_let_go() {
    assert_waits_for_the_bridge(succeed(with_virtio()));
}

#[test]
fn a_successor_waits_for_a_reset_that_the_last_vmm_was_waiting_for() {
    let mut guest = with_virtio();
    guest.call(0, [psci::SYSTEM_RESET]);
    assert_waits_for_the_bridge(succeed(guest));
}

#[test]
fn a_successor_with_no_device_in_use_stops_dma_and_boots_at_once() {
    let guest = succeed(Guest::new(2));
    assert_eq!((guest.running(), guest.vm.kernel.dma_stops), (vec![0], vec![0]));
}

#[test]
fn a_successor_leaves_off_a_vm_that_is_never_restarted() {
    let mut guest = succeed(Guest::with(VmConfig { restart: Restart::Never, ..config(1) }));
    guest.wait(1000 * SECOND);
    assert_eq!(guest.running(), []);
}

#[test]
fn a_successor_clears_the_interrupts_and_the_demotion_that_it_finds() {
    let mut guest = Guest::new(1);
    guest.enable(0, VIRTIO);
    guest.set_bit(0, gicd::SET_PENDING, VIRTIO);
    guest.cpu(0).is_demoted = true;
    let mut guest = succeed(guest);
    assert_eq!((guest.cpu(0).acknowledge(), guest.cpu(0).is_demoted), (None, false));
}

#[test]
fn a_successor_wipes_a_slot_and_does_not_repeat_the_last_order() {
    let mut guest = Guest::with(managed(0, None));
    let start = Order { serial: 77, ..order(Verb::Start) };
    guest.send(&start);
    let mut guest = succeed(guest);
    guest.wait(SECOND);
    guest.send(&start);
    assert_eq!((guest.state(), guest.vm.kernel.clean_bytes), (State::Off, RAM.size));
}
