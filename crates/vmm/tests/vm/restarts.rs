use console_wire::Event;
use fake_guest::{Guest, POWER_BUTTON, TICKS_PER_SECOND as SECOND, config, gicd, psci};
use sel4_virt_sys::Health;
use vm_config::{Restart, VmConfig};

fn with_policy(restart: Restart) -> Guest<'static> {
    let mut guest = Guest::with(VmConfig { restart, ..config(1) });
    guest.write_gic(0, gicd::CONTROL, 1);
    guest.enable(0, POWER_BUTTON);
    guest.log();
    guest
}

fn with_lost_device(restart: Restart) -> Guest<'static> {
    let mut guest = with_policy(restart);
    guest.start_virtio();
    guest.wait(100 * SECOND);
    guest.bridge_reports(Health::FAILED);
    guest
}

/// Crashes the guest, and returns how many milliseconds it takes to come back.
fn crash(guest: &mut Guest) -> u64 {
    let crashed_at = guest.vm.kernel.now;
    guest.call(0, [psci::SYSTEM_RESET2]);
    while guest.running().is_empty() {
        guest.advance_to(guest.vm.kernel.alarm.unwrap());
    }
    (guest.vm.kernel.now - crashed_at) * 1000 / SECOND
}

#[test]
fn the_policy_decides_what_follows_a_crash_or_a_poweroff_but_not_a_reboot() {
    for (restart, expected) in [
        (Restart::Never, [false, false, true]),
        (Restart::OnFailure, [true, false, true]),
        (Restart::Always, [true, true, true]),
    ] {
        let comes_back = [psci::SYSTEM_RESET2, psci::SYSTEM_OFF, psci::SYSTEM_RESET].map(|call| {
            let mut guest = with_policy(restart);
            guest.call(0, [call]);
            guest.wait(SECOND);
            guest.running() == [0]
        });
        assert_eq!(comes_back, expected, "{restart:?}");
    }
}

#[test]
fn each_quick_crash_doubles_the_pause_up_to_a_limit() {
    let mut guest = with_policy(Restart::OnFailure);
    let pauses = [(); 9].map(|()| crash(&mut guest));
    assert_eq!(pauses, [250, 500, 1000, 2000, 4000, 8000, 16_000, 32_000, 32_000]);
}

#[test]
fn a_boot_that_lasts_ends_the_back_off() {
    let mut guest = with_policy(Restart::OnFailure);
    (0..4).for_each(|_| _ = crash(&mut guest));
    guest.wait(3 * SECOND);
    assert_eq!([(); 2].map(|()| crash(&mut guest)), [0, 250]);
}

#[test]
fn a_guest_that_only_reboots_is_being_loaded_for_a_quarter_of_the_time() {
    let mut guest = with_policy(Restart::Never);
    guest.vm.kernel.loads.clear();
    guest.vm.kernel.ticks_per_load = SECOND / 100;
    while guest.vm.kernel.now < 100 * SECOND {
        guest.call(0, [psci::SYSTEM_RESET]);
        while guest.running().is_empty() {
            guest.advance_to(guest.vm.kernel.alarm.unwrap());
        }
    }
    let percent = guest.vm.kernel.loads.len() as u64 * SECOND / guest.vm.kernel.now;
    assert!((24..=25).contains(&percent), "{percent}");
}

#[test]
fn dma_is_stopped_before_anything_is_reloaded() {
    for call in [psci::SYSTEM_RESET, psci::SYSTEM_RESET2] {
        let mut service = Guest::service();
        service.vm.kernel.loads.clear();
        service.call(0, [call]);
        service.wait(SECOND);
        assert_eq!((service.running(), service.vm.kernel.dma_stops), (vec![0], vec![0]));
    }
}

#[test]
fn a_guest_that_loses_a_device_is_asked_to_shut_down_and_then_restarted() {
    let mut guest = with_lost_device(Restart::OnFailure);
    assert_eq!(guest.cpu(0).acknowledge(), Some(POWER_BUTTON));
    guest.call(0, [psci::SYSTEM_OFF]);
    guest.bridge_answers();
    guest.wait(0);
    assert_eq!(guest.log()[1..], [Event::LostDevice, Event::Rebooting, Event::Booting]);
}

#[test]
fn a_guest_that_ignores_a_lost_device_is_restarted_by_force_after_ten_seconds() {
    let mut guest = with_lost_device(Restart::OnFailure);
    guest.wait(10 * SECOND - 1);
    assert_eq!(guest.running(), [0]);
    guest.wait(1);
    assert_eq!(guest.running(), []);
    guest.bridge_answers();
    guest.wait(0);
    assert_eq!(
        guest.log()[1..],
        [Event::LostDevice, Event::Forced, Event::Rebooting, Event::Booting]
    );
}

#[test]
fn a_guest_that_is_never_restarted_runs_on_without_its_device() {
    let mut guest = with_lost_device(Restart::Never);
    guest.wait(1000 * SECOND);
    assert_eq!((guest.running(), guest.cpu(0).list_register_of(POWER_BUTTON)), (vec![0], None));
}

#[test]
fn after_the_hosts_shutdown_a_vm_stays_off_however_it_ends() {
    for call in [psci::SYSTEM_OFF, psci::SYSTEM_RESET, psci::SYSTEM_RESET2] {
        let mut guest = with_policy(Restart::Always);
        guest.request_shutdown();
        assert_eq!(guest.drain(0), [POWER_BUTTON]);
        guest.call(0, [call]);
        guest.wait(1000 * SECOND);
        assert_eq!((guest.running(), guest.log().pop()), (vec![], Some(Event::PoweredOff)));
    }
}

#[test]
fn the_hosts_shutdown_cancels_a_restart_that_is_due() {
    let mut guest = with_policy(Restart::OnFailure);
    guest.call(0, [psci::SYSTEM_RESET2]);
    guest.request_shutdown();
    guest.wait(1000 * SECOND);
    assert_eq!(guest.log(), [Event::Crashed, Event::PoweredOff]);
}

#[test]
fn a_vm_that_does_not_obey_the_host_runs_on() {
    let mut guest = Guest::with(VmConfig { obeys_host: false, ..config(1) });
    guest.request_shutdown();
    guest.wait(1000 * SECOND);
    assert_eq!(guest.log(), [Event::Booting]);
}
