use console_wire::Event;
use fake_guest::manager::{managed, order};
use fake_guest::{
    Guest, INITRD, KERNEL, LOAD, POWER_BUTTON, RAM, STORE, TICKS_PER_SECOND as SECOND, gicd, psci,
};
use virtio_mmio_front::register::STATUS;
use vm_config::MAX_CMDLINE_BYTES;
use vm_control::{COUNTERS, Desk, Order, Refusal, State, Verb};

const STORE_BYTES: usize = 4096;

fn off() -> Guest<'static> {
    let guest = Guest::with(managed(STORE_BYTES as u64, None));
    guest.log();
    guest
}

fn running() -> Guest<'static> {
    let mut guest = off();
    guest.tell(Verb::Start).unwrap();
    guest.write_gic(0, gicd::CONTROL, 1);
    guest.enable(0, POWER_BUTTON);
    guest.log();
    guest
}

fn with_grace(verb: Verb) -> Order {
    Order { grace_seconds: 5, ..order(verb) }
}

/// The device tree, the kernel and the initrd of the last boot.
fn booted<'a>(guest: &'a Guest) -> [&'a [u8]; 3] {
    let [tree, kernel, initrd] = guest.vm.kernel.loads.last_chunk().unwrap();
    [&tree.1, &kernel.1, &initrd.1]
}

#[test]
fn a_slot_stays_off_until_it_is_started_and_then_runs_the_systems_image() {
    let mut guest = off();
    assert_eq!((guest.state(), guest.running()), (State::Off, vec![]));
    assert_eq!((guest.tell(Verb::Start), guest.running()), (Ok(State::Running), vec![0]));
    assert_eq!(booted(&guest)[1..], [&KERNEL, INITRD]);
}

#[test]
fn what_runs_is_what_was_loaded_piece_by_piece_and_not_what_is_on_the_desk() {
    let mut guest = off();
    for (part, piece) in [(0, &KERNEL[..13]), (0, &KERNEL[13..]), (1, b"other"), (2, b"a=1 b=2")] {
        guest.load(part, piece).unwrap();
    }
    guest.stage(&[0xff; 64]);
    guest.tell(Verb::StartLoaded).unwrap();
    let [tree, kernel, initrd] = booted(&guest);
    assert_eq!((kernel, initrd), (&KERNEL[..], &b"other"[..]));
    assert!(tree.windows(8).any(|bytes| bytes == b"a=1 b=2\0"));
}

#[test]
fn a_reboot_runs_the_loaded_image_again() {
    let mut guest = off();
    guest.load(0, &KERNEL).and(guest.load(1, b"other")).and(guest.tell(Verb::StartLoaded)).unwrap();
    guest.vm.kernel.loads.clear();
    guest.call(0, [psci::SYSTEM_RESET]);
    assert_eq!(booted(&guest)[2], b"other");
}

#[test]
fn unloading_forgets_the_image() {
    let mut guest = off();
    guest.load(0, &KERNEL).and(guest.tell(Verb::Unload)).unwrap();
    assert_eq!(guest.tell(Verb::StartLoaded), Err(Refusal::Unbootable));
}

#[test]
fn an_occupant_gets_only_the_vcpus_that_it_was_given() {
    let mut guest = off();
    let report = guest.ask(Order { vcpus: 1, ..order(Verb::Start) }).unwrap();
    assert_eq!(report.vcpus, 1);
    guest.call(0, [psci::CPU_ON, 1, RAM.base.0]);
    assert_eq!(guest.running(), [0]);
}

#[test]
fn an_occupant_is_told_only_of_the_memory_that_it_was_given() {
    let mut guest = off();
    let report = guest.ask(Order { memory_mebibytes: 32, ..order(Verb::Start) }).unwrap();
    let range = [RAM.base.0, 32 << 20].map(u64::to_be_bytes).concat();
    assert_eq!(report.memory_mebibytes, 32);
    assert!(booted(&guest)[0].windows(16).any(|bytes| bytes == range));
}

#[test]
fn an_occupant_cannot_drive_a_device_that_was_left_out() {
    let mut guest = off();
    let report = guest.ask(Order { absent_devices: 1, ..order(Verb::Start) }).unwrap();
    guest.write_virtio(STATUS, 0u32);
    assert_eq!((report.absent_devices, guest.machine.link.bridge_end().take()), (1, 0));
}

#[test]
fn a_report_has_the_counters() {
    let mut guest = running();
    guest.call(0, [psci::SYSTEM_RESET]);
    let report = guest.ask(order(Verb::Report)).unwrap();
    let boots = COUNTERS.iter().position(|&name| name == "boots").unwrap();
    assert_eq!((report.counters[boots], report.ticks_per_second), (2, SECOND));
}

#[test]
fn a_stop_keeps_pressing_the_power_button_and_uses_force_after_its_grace() {
    let mut guest = running();
    assert_eq!(guest.obey(with_grace(Verb::Stop)), Ok(State::Stopping));
    guest.wait(5 * SECOND - 1);
    assert_eq!(guest.drain(0), [POWER_BUTTON; 2]);
    guest.wait(SECOND);
    assert_eq!(guest.log(), [Event::Forced, Event::PoweredOff]);
}

#[test]
fn a_stop_cancels_a_restart_that_is_due() {
    let mut guest = running();
    guest.call(0, [psci::SYSTEM_RESET2]);
    assert_eq!(guest.state(), State::Restarting);
    guest.tell(Verb::Stop).unwrap();
    guest.wait(100 * SECOND);
    assert_eq!(guest.state(), State::Off);
}

#[test]
fn a_reboot_brings_back_a_guest_that_powers_itself_off() {
    let mut guest = running();
    guest.obey(with_grace(Verb::Reboot)).unwrap();
    assert_eq!(guest.drain(0), [POWER_BUTTON]);
    guest.call(0, [psci::SYSTEM_OFF]);
    guest.wait(100 * SECOND);
    assert_eq!(guest.log(), [Event::Rebooting, Event::Booting]);
}

#[test]
fn a_paused_guest_runs_for_nothing_until_it_is_resumed() {
    let mut guest = running();
    guest.call(0, [psci::CPU_ON, 1, RAM.base.0]);
    guest.start_virtio();
    guest.wait_for_interrupt(0);
    assert_eq!(guest.tell(Verb::Pause), Ok(State::Paused));
    guest.bridge_signals(1);
    guest.wait(100 * SECOND);
    assert_eq!(guest.running(), []);
    assert_eq!((guest.tell(Verb::Resume), guest.running()), (Ok(State::Running), vec![0, 1]));
}

#[test]
fn a_paused_guest_is_let_run_in_order_to_shut_down() {
    let mut guest = running();
    guest.tell(Verb::Pause).and(guest.obey(with_grace(Verb::Stop))).unwrap();
    assert_eq!(guest.drain(0), [POWER_BUTTON]);
}

#[test]
fn an_order_is_obeyed_once() {
    let mut guest = off();
    guest.stage(&KERNEL);
    (0..2).for_each(|_| guest.send(&Order { serial: 77, len: 64, ..order(Verb::Load) }));
    guest.tell(Verb::StartLoaded).unwrap();
    assert_eq!(booted(&guest)[1], KERNEL);
}

#[test]
fn the_next_occupant_has_to_wait_until_memory_is_wiped() {
    let mut guest = running();
    guest.call(0, [psci::SYSTEM_OFF]);
    while guest.vm.kernel.clean_bytes < RAM.size {
        assert_eq!(guest.tell(Verb::Start), Err(Refusal::NotOff));
        guest.advance_to(guest.vm.kernel.alarm.unwrap());
    }
    assert!(guest.vm.kernel.now > 0, "the wipe left no time for others");
    guest.wait(SECOND);
    assert_eq!(guest.tell(Verb::Start), Ok(State::Running));
}

#[test]
fn a_slow_wipe_takes_short_turns_and_leaves_half_the_time_to_others() {
    let (mut guest, piece) = (running(), SECOND / 100);
    guest.vm.kernel.ticks_per_wipe = piece;
    guest.call(0, [psci::SYSTEM_OFF]);
    assert_eq!(guest.log().pop(), Some(Event::PoweredOff));
    let (began, mut wiping) = (guest.vm.kernel.now, 0);
    while guest.vm.kernel.clean_bytes < RAM.size {
        let alarm = guest.vm.kernel.alarm.unwrap().max(guest.vm.kernel.now);
        guest.advance_to(alarm);
        assert!(guest.vm.kernel.now - alarm <= piece);
        wiping += guest.vm.kernel.now - alarm;
    }
    assert_eq!(100 * wiping / (guest.vm.kernel.now - began), 50);
}

#[test]
fn the_wipe_starts_only_when_the_backends_have_let_go() {
    let mut guest = running();
    guest.start_virtio();
    guest.call(0, [psci::SYSTEM_OFF]);
    guest.wait(100 * SECOND);
    assert_eq!(guest.vm.kernel.clean_bytes, 0);
    guest.bridge_answers();
    guest.wait(SECOND);
    assert_eq!(guest.vm.kernel.clean_bytes, RAM.size);
}

#[test]
fn the_next_occupant_does_not_get_the_last_ones_clock() {
    let mut guest = running();
    let rtc = guest.machine.config.map.rtc();
    let [time, alarm, load] = [rtc, rtc + 4, rtc + 8];
    [alarm, load].iter().for_each(|&register| _ = guest.access(0, STORE, register.0, 1234));
    guest.call(0, [psci::SYSTEM_OFF]);
    guest.wait(SECOND);
    guest.tell(Verb::Start).unwrap();
    assert_eq!([time, alarm].map(|register| guest.access(0, LOAD, register.0, 0)), [0, 0]);
}

#[test]
fn a_running_guests_image_cannot_be_changed_or_started() {
    for verb in [Verb::Unload, Verb::Load, Verb::Start, Verb::StartLoaded] {
        assert_eq!(running().tell(verb), Err(Refusal::NotOff), "{verb:?}");
    }
}

#[test]
fn a_guest_that_is_off_cannot_be_rebooted_paused_or_resumed() {
    for verb in [Verb::Reboot, Verb::Pause, Verb::Resume] {
        assert_eq!(off().tell(verb), Err(Refusal::NotRunning), "{verb:?}");
    }
}

#[test]
fn an_unknown_verb_or_part_or_a_piece_beyond_the_desk_is_malformed() {
    let (load, too_long) = (order(Verb::Load), u32::try_from(Desk::STAGING_BYTES + 1).unwrap());
    for order in
        [Order { verb: 9, ..load }, Order { part: 3, ..load }, Order { len: too_long, ..load }]
    {
        assert_eq!(off().obey(order), Err(Refusal::Malformed));
    }
}

#[test]
fn a_part_cannot_grow_once_a_later_one_has_begun() {
    let mut guest = off();
    guest.load(2, b"quiet").unwrap();
    assert_eq!([0, 1].map(|part| guest.load(part, b"x")), [Err(Refusal::Malformed); 2]);
}

#[test]
fn a_slot_with_no_store_takes_no_image() {
    for verb in [Verb::Load, Verb::StartLoaded] {
        assert_eq!(Guest::with(managed(0, None)).tell(verb), Err(Refusal::LoadingForbidden));
    }
}

#[test]
fn an_image_can_fill_the_store_but_no_more() {
    let mut guest = off();
    guest.load(0, &[1; STORE_BYTES - 1]).unwrap();
    assert_eq!(
        [b"ab", &b"a"[..]].map(|piece| guest.load(1, piece)),
        [Err(Refusal::NoRoom), Ok(State::Off)]
    );
}

#[test]
fn what_is_no_kernel_or_does_not_fit_is_unbootable() {
    let mut guest = off();
    guest.load(0, &[0; 64]).unwrap();
    for order in [order(Verb::StartLoaded), Order { memory_mebibytes: 2, ..order(Verb::Start) }] {
        assert_eq!(guest.obey(order), Err(Refusal::Unbootable));
    }
}

#[test]
fn a_command_line_that_is_too_long_or_not_text_is_refused() {
    for cmdline in [&[b'a'; MAX_CMDLINE_BYTES + 1][..], b"a\0b", b"\xff"] {
        let mut guest = off();
        guest.load(0, &KERNEL).and(guest.load(2, cmdline)).unwrap();
        assert_eq!(guest.tell(Verb::StartLoaded), Err(Refusal::BadCommandLine));
    }
}

#[test]
fn an_occupant_cannot_have_more_than_the_slot() {
    let start = order(Verb::Start);
    for order in [Order { vcpus: 3, ..start }, Order { memory_mebibytes: 65, ..start }] {
        assert_eq!(off().obey(order), Err(Refusal::BeyondSlot));
    }
}
