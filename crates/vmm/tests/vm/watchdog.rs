use console_wire::Event;
use fake_guest::manager::managed;
use fake_guest::{Guest, LOAD, STORE, TICKS_PER_SECOND as SECOND, config, psci};
use virtio_mmio_front::register::STATUS;
use vm_config::VmConfig;
use vm_control::Verb;

const CONTROL: u64 = 0;
const PERIOD: u64 = 8;
const REFRESH: u64 = 0x1000;
const ENABLED: u64 = 1;
const HAS_RUN_OUT: u64 = 2;

fn write(guest: &mut Guest, register: u64, value: u64) {
    guest.access(0, STORE, guest.machine.config.map.watchdog().0 + register, value);
}

fn enable(guest: &mut Guest, period: u64) {
    write(guest, PERIOD, period);
    write(guest, CONTROL, ENABLED);
}

fn watched(period: u64) -> Guest<'static> {
    let mut guest = Guest::with(VmConfig { start: vm_config::Start::ByItsVmm, ..managed(0, None) });
    enable(&mut guest, period);
    guest
}

fn crashes_within(guest: &mut Guest, ticks: u64) -> bool {
    guest.wait(ticks);
    guest.log().contains(&Event::Crashed)
}

#[track_caller]
fn assert_crashes_after(guest: &mut Guest, ticks: u64) {
    assert_eq!([ticks - 1, 1].map(|ticks| crashes_within(guest, ticks)), [false, true]);
}

#[test]
fn a_guest_that_feeds_its_watchdog_runs_on() {
    let mut guest = watched(SECOND);
    for _ in 0..100 {
        assert!(!crashes_within(&mut guest, 2 * SECOND - 1));
        write(&mut guest, REFRESH, 0);
    }
}

#[test]
fn an_unfed_watchdog_ends_the_guest_after_two_periods() {
    assert_crashes_after(&mut watched(SECOND), 2 * SECOND);
}

#[test]
fn the_guest_can_see_that_the_first_period_has_run_out() {
    let mut guest = watched(SECOND);
    let control = guest.machine.config.map.watchdog() + CONTROL;
    assert_eq!(guest.access(0, LOAD, control.0, 0), ENABLED);
    guest.wait(SECOND);
    assert_eq!(guest.access(0, LOAD, control.0, 0), ENABLED | HAS_RUN_OUT);
}

#[test]
fn a_disabled_watchdog_ends_nothing() {
    let mut guest = watched(SECOND);
    write(&mut guest, CONTROL, 0);
    assert!(!crashes_within(&mut guest, 1000 * SECOND));
}

#[test]
fn a_reboot_disables_the_watchdog() {
    let mut guest = watched(SECOND);
    guest.call(0, [psci::SYSTEM_RESET]);
    assert!(!crashes_within(&mut guest, 1000 * SECOND));
}

#[test]
fn the_watchdog_waits_while_a_vcpu_is_held() {
    let mut guest = watched(SECOND);
    guest.write_virtio(STATUS, 0u32);
    assert!(!crashes_within(&mut guest, 100 * SECOND));
    guest.bridge_answers();
    assert!(!crashes_within(&mut guest, SECOND));
    assert!(crashes_within(&mut guest, 3 * SECOND));
}

#[test]
fn the_watchdog_waits_while_the_guest_is_paused() {
    let mut guest = watched(SECOND);
    guest.tell(Verb::Pause).unwrap();
    assert!(!crashes_within(&mut guest, 1000 * SECOND));
    guest.tell(Verb::Resume).unwrap();
    assert!(!crashes_within(&mut guest, SECOND));
    assert!(crashes_within(&mut guest, 3 * SECOND));
}

#[test]
fn a_held_guest_cannot_keep_its_vmm_awake_with_a_short_period() {
    let mut guest = watched(0);
    guest.write_virtio(STATUS, 0u32);
    guest.wait(0);
    assert!(guest.vm.kernel.alarm.unwrap() >= SECOND);
}

#[test]
fn a_watchdog_that_was_kept_waiting_gives_the_guest_its_second_period() {
    let mut guest = watched(SECOND);
    guest.vm.kernel.now += 100 * SECOND;
    assert_crashes_after(&mut guest, SECOND);
}

#[test]
fn a_built_in_guest_that_hangs_while_it_boots_is_noticed() {
    let mut guest = Guest::with(VmConfig { watches_boot: true, ..config(1) });
    assert_crashes_after(&mut guest, 300 * SECOND);
}

#[test]
fn a_period_that_is_set_during_the_boot_counts_only_once_enabled() {
    let mut guest = Guest::with(VmConfig { watches_boot: true, ..config(1) });
    write(&mut guest, PERIOD, SECOND);
    assert!(!crashes_within(&mut guest, 100 * SECOND));
    write(&mut guest, CONTROL, ENABLED);
    assert_crashes_after(&mut guest, 2 * SECOND);
}

#[test]
fn a_loaded_image_need_not_know_the_watchdog() {
    let mut guest = Guest::with(VmConfig { watches_boot: true, ..managed(64, None) });
    guest.load(0, &fake_guest::KERNEL).unwrap();
    guest.tell(Verb::StartLoaded).unwrap();
    assert!(!crashes_within(&mut guest, 1000 * SECOND));
}
