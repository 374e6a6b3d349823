use fake_guest::{Guest, TICKS_PER_SECOND, TIMER, WFE, gicd, passthrough};
use vmm::{Exit, Notifications, SystemRegister};

const ENABLED: u64 = 1;
const MASKED: u64 = 2;

fn sleep_until(guest: &mut Guest, vcpu: usize, control: u64, deadline: u64) {
    guest.cpu(vcpu).system.insert(SystemRegister::TimerControl, control);
    guest.cpu(vcpu).system.insert(SystemRegister::TimerDeadline, deadline);
    guest.wait_for_interrupt(vcpu);
}

#[test]
fn with_its_timer_off_an_idle_vcpu_wakes_once_and_then_costs_nothing() {
    for control in [0, ENABLED | MASKED] {
        let mut guest = Guest::new(1);
        sleep_until(&mut guest, 0, control, 5);
        guest.advance_to(5);
        guest.wait_for_interrupt(0);
        assert_eq!((guest.running(), guest.vm.kernel.alarm), (vec![], None));
    }
}

#[test]
fn each_idle_vcpu_wakes_at_its_own_deadline() {
    let mut guest = Guest::new(2);
    sleep_until(&mut guest, 0, ENABLED, TICKS_PER_SECOND);
    sleep_until(&mut guest, 1, ENABLED, 500);
    for (time, running) in
        [(499, &[][..]), (500, &[1]), (TICKS_PER_SECOND - 1, &[1]), (TICKS_PER_SECOND, &[0, 1])]
    {
        guest.advance_to(time);
        assert_eq!(guest.running(), running, "at {time}");
    }
}

#[test]
fn a_deadline_that_has_passed_does_not_park() {
    let mut guest = Guest::new(1);
    guest.advance_to(100);
    sleep_until(&mut guest, 0, ENABLED, 99);
    assert_eq!(guest.running(), [0]);
}

#[test]
fn an_alarm_left_from_an_earlier_sleep_does_not_cut_short_or_lose_the_next() {
    let mut guest = Guest::new(1);
    guest.enable(0, passthrough(0));
    sleep_until(&mut guest, 0, ENABLED, 100);
    guest.raise(1);
    guest.drain(0);
    sleep_until(&mut guest, 0, ENABLED, 200);
    guest.advance_to(199);
    assert_eq!(guest.running(), []);
    guest.advance_to(200);
    assert_eq!(guest.running(), [0]);
}

#[test]
fn only_an_enabled_interrupt_wakes_an_idle_vcpu() {
    let mut guest = Guest::new(1);
    guest.enable(0, passthrough(1));
    guest.wait_for_interrupt(0);
    guest.raise(0b01);
    assert_eq!(guest.running(), []);
    guest.raise(0b10);
    assert_eq!(guest.drain(0), [passthrough(1)]);
}

#[test]
fn an_sgi_wakes_an_idle_vcpu() {
    let mut guest = Guest::new(2);
    guest.enable(1, 0);
    guest.wait_for_interrupt(1);
    guest.write_gic(0, gicd::SEND_SGI, 0b10 << 16);
    assert_eq!(guest.running(), [0, 1]);
}

#[test]
fn a_vcpu_with_an_interrupt_pending_steps_over_the_wait() {
    let mut guest = Guest::new(1);
    guest.enable(0, TIMER);
    guest.fire_timer(0);
    let pc = guest.cpu(0).pc();
    guest.wait_for_interrupt(0);
    assert_eq!((guest.running(), guest.cpu(0).pc()), (vec![0], pc + 4));
}

#[test]
fn a_vcpu_that_spins_on_a_lock_leaves_the_holder_its_whole_pause_though_alarms_are_late() {
    let mut guest = Guest::new(2);
    for _ in 0..50 {
        let deadline = guest.vm.kernel.now + 1000;
        sleep_until(&mut guest, 0, ENABLED, deadline);
        guest.vm.kernel.now = guest.vm.kernel.alarm.take().unwrap() + 150;
        guest.vm.handle_notifications(Notifications { alarm: true, ..Default::default() });
        guest.advance_to(deadline);
    }
    let began = guest.vm.kernel.now;
    guest.exit(0, Exit::Trap { syndrome: WFE });
    assert_eq!((guest.running(), guest.vm.kernel.now), (vec![1], began));
    guest.advance_to(began + 49);
    assert_eq!(guest.running(), [1]);
    guest.advance_to(began + 50);
    assert_eq!(guest.running(), [0, 1]);
}
