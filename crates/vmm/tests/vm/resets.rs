//! A reset is over only when the backend has stopped, however long that takes.

use console_wire::Event;
use fake_guest::manager::managed;
use fake_guest::{Guest, RAM, TICKS_PER_SECOND as SECOND, config, driver_writes, psci};
use sel4_virt_sys::{CONTROL, Health, Session, feature, status};
use virtio_mmio_front::register::{QUEUE_READY, STATUS};
use vm_config::VmConfig;
use vm_control::{State, Verb};
use vmm::Notifications;
use zerocopy::FromZeros;

const AGES: u64 = 10_000 * SECOND;

fn with_window(mut config: VmConfig) -> VmConfig {
    config.virtio[0].own_window = Some(RAM);
    config
}

/// Returns whether the device has come up.
fn drive_through_window(guest: &mut Guest) -> bool {
    for (offset, value) in driver_writes(feature::VERSION_1 | feature::ACCESS_PLATFORM) {
        guest.write_virtio(offset, value);
    }
    guest.machine.registers.get(STATUS) & status::DRIVER_OK != 0
}

fn start_with_window(guest: &mut Guest) {
    guest.write_virtio(STATUS, 0u32);
    guest.bridge_answers();
    assert!(drive_through_window(guest));
    guest.bridge_answers();
}

#[test]
fn nothing_runs_in_ram_that_a_mute_backend_may_still_write() {
    let ways: [fn(&mut Guest); 3] = [
        |guest| _ = guest.call(0, [psci::SYSTEM_RESET]),
        |guest| guest.write_virtio(STATUS, 0u32),
        |guest| guest.write_virtio(QUEUE_READY, 0u32),
    ];
    for stop_device in ways {
        let mut guest = Guest::new(1);
        guest.start_virtio();
        guest.vm.kernel.loads.clear();
        stop_device(&mut guest);
        guest.wait(AGES);
        assert_eq!((guest.running(), guest.vm.kernel.loads.len()), (vec![], 0));
        assert!(guest.log().iter().any(|it| it.to_string().contains("did not answer in time")));
        guest.bridge_answers();
        guest.wait(SECOND);
        assert_eq!(guest.running(), [0]);
    }
}

#[test]
fn a_guest_with_a_window_reboots_without_its_mute_device_and_cannot_start_that() {
    let mut guest = Guest::with(with_window(config(1)));
    start_with_window(&mut guest);
    guest.call(0, [psci::SYSTEM_RESET]);
    guest.wait(AGES);
    guest.write_virtio(STATUS, 0u32);
    guest.wait(AGES);
    assert!(!drive_through_window(&mut guest));
    start_with_window(&mut guest);
}

#[test]
fn a_guest_that_booted_without_a_slow_device_is_restarted_when_that_is_ready() {
    let mut guest = Guest::with(with_window(config(1)));
    guest.write_virtio(STATUS, 0u32);
    guest.wait(AGES);
    assert!(guest.running() == [0] && !guest.log().contains(&Event::LostDevice));
    guest.bridge_answers();
    assert_eq!(guest.log(), [Event::LostDevice]);
}

#[test]
fn a_slot_is_not_wiped_or_given_away_under_a_mute_backend() {
    let mut guest = Guest::with(with_window(managed(0, None)));
    guest.tell(Verb::Start).unwrap();
    start_with_window(&mut guest);
    guest.call(0, [psci::SYSTEM_OFF]);
    guest.wait(AGES);
    assert_eq!((guest.state(), guest.vm.kernel.clean_bytes), (State::Stopping, 0));
    guest.bridge_answers();
    guest.wait(SECOND);
    assert_eq!(guest.state(), State::Off);
}

#[test]
fn a_device_that_was_left_half_set_up_shows_the_next_boot_nothing() {
    let mut guest = Guest::new(1);
    guest.write_virtio(STATUS, 0u32);
    guest.bridge_answers();
    let writes = driver_writes(feature::VERSION_1);
    writes[..writes.len() - 1]
        .iter()
        .for_each(|&(offset, value)| guest.write_virtio(offset, value));
    let shown =
        |guest: &Guest| [STATUS, QUEUE_READY].map(|offset| guest.machine.registers.get(offset));
    assert_eq!(shown(&guest), [11, 1]);
    guest.call(0, [psci::SYSTEM_RESET]);
    assert_eq!((shown(&guest), guest.running()), ([0, 0], vec![0]));
}

#[test]
fn a_service_vm_that_is_off_confirms_resets_and_nothing_else() {
    let mut service = Guest::service();
    let front = service.machine.served.front_end();
    let answer = |service: &mut Guest, generation, status| {
        front.publish(&Session { generation, status, ..Session::new_zeroed() });
        front.raise(1 << CONTROL);
        service.vm.handle_notifications(Notifications { peers: 2, ..Default::default() });
        front.read().ok().map(|offer| (offer.applied, offer.health))
    };
    assert_eq!(answer(&mut service, 1, 0), None);
    service.call(0, [psci::SYSTEM_OFF]);
    assert_eq!(service.log().pop(), Some(Event::PoweredOff));
    assert_eq!(answer(&mut service, 2, status::DRIVER_OK), Some((1, Health::FAILED)));
    assert_eq!(answer(&mut service, 3, 0), Some((3, Health::FAILED)));
}
