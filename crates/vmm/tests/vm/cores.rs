//! A VM whose vCPUs are on several cores.

use fake_guest::manager::managed;
use fake_guest::{Guest, LOAD, RAM, TICKS_PER_SECOND, TIMER, WFE, config, gicd, psci};
use vm_config::{VmConfig, spare};
use vm_control::Verb;
use vmm::{Exit, SystemRegister};

const VECTORS: u64 = RAM.base.0 + 0x8000;
const NOWHERE: u64 = 0x1000;
const SGI: u16 = 3;
const MILLISECOND: u64 = TICKS_PER_SECOND / 1000;

fn started(config: VmConfig) -> Guest<'static> {
    let mut guest = Guest::with(VmConfig { cores: [0, 1, 0, 0], is_smp: true, ..config });
    if guest.machine.desk.is_some() {
        guest.tell(Verb::Start).unwrap();
    }
    assert_eq!(guest.call(0, [psci::CPU_ON, 1, RAM.base.0]), 0);
    guest.write_gic(0, gicd::CONTROL, 1);
    guest.cpu(1).system.insert(SystemRegister::Vbar, VECTORS);
    guest
}

fn has_taken_an_exception(guest: &mut Guest, pc: u64) -> bool {
    let cpu = guest.cpu(1);
    cpu.is_running
        && cpu.pc() == VECTORS + 0x200
        && cpu.system.get(&SystemRegister::Elr) == Some(&pc)
}

/// Until the VM is demoted, if it ever is.
fn keep_vmm_busy(guest: &mut Guest) {
    guest.vm.kernel.ticks_per_write = MILLISECOND;
    (0..50).for_each(|_| _ = guest.read_gic(0, gicd::CONTROL));
}

#[test]
fn an_exception_on_another_core_waits_for_its_spare_and_holds_up_no_other_vcpu() {
    let mut guest = started(config(2));
    let pc = guest.cpu(1).pc();
    guest.access(1, LOAD, NOWHERE, 0);
    assert_eq!((guest.read_gic(0, gicd::CONTROL), guest.running()), (1, vec![0]));
    assert!(guest.run_spare(1) && has_taken_an_exception(&mut guest, pc));
}

#[test]
fn the_usual_exits_need_no_spare() {
    let mut guest = started(config(2));
    guest.enable(1, TIMER);
    guest.fire_timer(1);
    assert_eq!(guest.drain(1), [TIMER]);
    guest.wait_for_interrupt(1);
    assert_eq!((guest.running(), guest.run_spare(1)), (vec![0], false));
}

#[test]
fn a_vcpu_that_was_paused_while_its_spare_ran_stays_paused() {
    let mut guest = started(managed(0, None));
    let pc = guest.cpu(1).pc();
    guest.access(1, LOAD, NOWHERE, 0);
    guest.tell(Verb::Pause).unwrap();
    assert!(guest.run_spare(1) && guest.running().is_empty());
    guest.tell(Verb::Resume).unwrap();
    assert!(has_taken_an_exception(&mut guest, pc));
}

#[test]
fn a_reboot_forgets_what_a_spare_was_run_for() {
    let mut guest = started(config(2));
    guest.access(1, LOAD, NOWHERE, 0);
    guest.call(0, [psci::SYSTEM_RESET]);
    guest.wait(TICKS_PER_SECOND);
    assert_eq!((guest.run_spare(1), guest.running()), (false, vec![0]));
}

#[test]
fn a_pause_that_drops_a_timers_exit_does_not_stop_the_timer() {
    for vcpu in [0, 1] {
        let mut guest = started(managed(0, None));
        guest.cpu(vcpu).timer_is_masked = true;
        guest.tell(Verb::Pause).and(guest.tell(Verb::Resume)).unwrap();
        assert!(!guest.cpu(vcpu).timer_is_masked);
    }
}

#[test]
fn a_pause_that_drops_the_end_of_an_interrupt_does_not_block_its_line() {
    let mut guest = started(managed(0, None));
    guest.enable(1, TIMER);
    guest.fire_timer(1);
    guest.cpu(1).list_registers = [None; _];
    guest.tell(Verb::Pause).and(guest.tell(Verb::Resume)).unwrap();
    assert_eq!((guest.drain(1), guest.cpu(1).timer_is_masked), (vec![TIMER], false));
}

#[test]
fn a_pause_loses_no_interrupt_that_the_vcpu_has_yet_to_take() {
    let mut guest = started(managed(0, None));
    guest.enable(1, SGI);
    guest.write_gic(0, gicd::SEND_SGI, 2 << 16 | u64::from(SGI));
    guest.tell(Verb::Pause).and(guest.tell(Verb::Resume)).unwrap();
    assert_eq!(guest.drain(1), [SGI]);
}

#[test]
fn a_vcpu_that_spins_on_a_lock_steps_aside_only_for_one_on_its_own_core() {
    for (cores, running) in [([0, 1, 2], vec![0, 1, 2]), ([0, 1, 1], vec![0, 2])] {
        let mut guest = Guest::running_on(&cores);
        guest.exit(1, Exit::Trap { syndrome: WFE });
        assert_eq!(guest.running(), running);
    }
}

#[test]
fn a_greedy_vms_exits_on_other_cores_wait_for_a_turn_on_its_vmms_core() {
    let mut guest = started(config(2));
    keep_vmm_busy(&mut guest);
    assert_eq!([0, spare(0), 1].map(|vcpu| guest.cpu(vcpu).is_demoted), [true, true, false]);
    assert_eq!((guest.read_gic(1, gicd::CONTROL), guest.running()), (0, vec![0]));
    assert!(guest.run_spare(0));
    assert_eq!((guest.cpu(1).x(1), guest.running()), (1, vec![0, 1]));
}

#[test]
fn a_vm_with_no_neighbour_on_its_vmms_core_is_never_held_back() {
    let mut guest = started(VmConfig { shares_vmm_core: false, ..config(2) });
    keep_vmm_busy(&mut guest);
    assert_eq!((guest.read_gic(1, gicd::CONTROL), guest.cpu(0).is_demoted), (1, false));
}
