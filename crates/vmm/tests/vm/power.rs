use console_wire::Event;
use fake_guest::{Guest, RAM, TICKS_PER_SECOND, VIRTIO, gicd, psci};
use vmm::SystemRegister;

const ON: i64 = 0;
const OFF: i64 = 1;
const INVALID_PARAMETERS: i64 = -2;
const ALREADY_ON: i64 = -4;
const INVALID_ADDRESS: i64 = -9;

#[test]
fn only_the_first_vcpu_starts_and_it_gets_the_device_tree() {
    let mut guest = Guest::booting(4);
    assert_eq!((guest.running(), guest.cpu(0).x(0)), (vec![0], RAM.base.0));
}

#[test]
fn secondary_cpus_go_offline_and_online_twenty_times() {
    let mut guest = Guest::new(4);
    for round in 0..20 {
        for vcpu in 1..4 {
            let (target, entry) = (vcpu as u64, RAM.base.0 + 0x1000);
            guest.call(vcpu, [psci::CPU_OFF]);
            assert_eq!(guest.call(0, [psci::AFFINITY_INFO, target]), OFF);
            assert!(!guest.cpu(vcpu).is_running);
            assert_eq!(guest.call(0, [psci::CPU_ON, target, entry, round]), 0);
            assert_eq!(guest.call(0, [psci::AFFINITY_INFO, target]), ON);
            let cpu = guest.cpu(vcpu);
            assert_eq!((cpu.is_running, cpu.pc(), cpu.x(0)), (true, entry, round));
            assert_eq!(cpu.system[&SystemRegister::Mpidr] & 0xff, target);
        }
    }
}

#[test]
fn a_wrong_cpu_on_says_what_is_wrong() {
    let mut guest = Guest::booting(2);
    assert_eq!(guest.call(0, [psci::CPU_ON, 2, RAM.base.0]), INVALID_PARAMETERS);
    assert_eq!(guest.call(0, [psci::CPU_ON, 0, RAM.base.0]), ALREADY_ON);
    assert_eq!(guest.call(0, [psci::CPU_ON, 1, RAM.end().0]), INVALID_ADDRESS);
    assert_eq!(guest.running(), [0]);
}

#[test]
fn poweroff_stops_every_vcpu_for_good() {
    let mut guest = Guest::new(4);
    guest.start_virtio();
    guest.wait_for_interrupt(1);
    guest.call(2, [psci::SYSTEM_OFF]);
    guest.bridge_answers();
    guest.raise(!0);
    guest.advance_to(1000 * TICKS_PER_SECOND);
    assert_eq!(guest.running(), []);
    assert_eq!(guest.log(), [Event::Booting, Event::PoweredOff]);
}

#[test]
fn the_last_cpu_to_go_offline_powers_the_vm_off() {
    let mut guest = Guest::new(1);
    guest.call(0, [psci::CPU_OFF]);
    assert_eq!(guest.log(), [Event::Booting, Event::PoweredOff]);
}

#[test]
fn a_reboot_loads_nothing_until_the_bridge_has_answered_the_reset() {
    let mut guest = Guest::new(2);
    guest.start_virtio();
    let first_boot = std::mem::take(&mut guest.vm.kernel.loads);
    guest.call(1, [psci::SYSTEM_RESET]);
    guest.bridge_signals(!0);
    guest.advance_to(TICKS_PER_SECOND);
    assert_eq!((guest.running(), guest.vm.kernel.loads.len()), (vec![], 0));
    guest.bridge_answers();
    assert_eq!((guest.running(), guest.vm.kernel.loads), (vec![0], first_boot));
}

#[test]
fn all_of_ram_is_cleaned_from_the_caches_in_turns_before_a_reboot() {
    let mut guest = Guest::new(1);
    guest.vm.kernel.ticks_per_clean = TICKS_PER_SECOND / 1000;
    guest.call(0, [psci::SYSTEM_RESET]);
    assert!(guest.running().is_empty() && guest.vm.kernel.now <= TICKS_PER_SECOND / 200);
    // The fake kernel refuses a load while any line is left.
    guest.wait(TICKS_PER_SECOND);
    assert_eq!(guest.running(), [0]);
}

#[test]
fn each_vcpu_of_each_boot_starts_in_the_stub() {
    let mut guest = Guest::new(2);
    guest.call(0, [psci::SYSTEM_RESET]);
    guest.call(0, [psci::CPU_ON, 1, RAM.base.0]);
    let stub = guest.machine.config.map.stub().0;
    assert_eq!([guest.cpu(1).pc(), guest.cpu(1).x(2)], [stub, RAM.base.0]);
}

#[test]
fn a_device_works_after_each_of_twenty_reboots_and_leaves_no_interrupt_behind() {
    let mut guest = Guest::booting(1);
    for _ in 0..20 {
        guest.write_gic(0, gicd::CONTROL, 1);
        guest.enable(0, VIRTIO);
        assert_eq!(guest.drain(0), []);
        guest.start_virtio();
        guest.bridge_signals(1);
        assert!(guest.cpu(0).list_register_of(VIRTIO).is_some());
        guest.call(0, [psci::SYSTEM_RESET]);
        guest.bridge_answers();
    }
}

#[test]
fn ending_an_interrupt_of_the_last_boot_does_not_disturb_this_one() {
    let mut guest = Guest::new(2);
    guest.enable(1, VIRTIO);
    guest.set_bit(1, gicd::SET_PENDING, VIRTIO);
    guest.cpu(1).acknowledge();
    guest.call(0, [psci::SYSTEM_RESET]);
    guest.write_gic(0, gicd::CONTROL, 1);
    guest.start_virtio();
    guest.bridge_signals(1);
    guest.call(0, [psci::CPU_ON, 1, RAM.base.0]);
    // The stub does this.
    guest.end(1, VIRTIO);
    assert_eq!([(); 2].map(|()| guest.cpu(0).acknowledge()), [Some(VIRTIO), None]);
}
