use fake_guest::{Guest, TICKS_PER_SECOND, gicd};

const MILLISECOND: u64 = TICKS_PER_SECOND / 1000;

/// For a tenth of a second, the guest's exits take this much of the time.
fn keep_vmm_busy(guest: &mut Guest, percent: u64) {
    guest.vm.kernel.ticks_per_write = MILLISECOND * percent / 100;
    for _ in 0..100 {
        let next = guest.vm.kernel.now + MILLISECOND;
        guest.read_gic(0, gicd::CONTROL);
        guest.advance_to(next);
    }
}

fn demoted(guest: &mut Guest) -> [bool; 2] {
    [0, 1].map(|vcpu| guest.cpu(vcpu).is_demoted)
}

#[test]
fn every_vcpu_is_demoted_once_the_vmm_takes_over_a_third_of_the_time() {
    for (percent, is_demoted) in [(30, false), (36, true)] {
        let mut guest = Guest::new(2);
        keep_vmm_busy(&mut guest, percent);
        assert_eq!(demoted(&mut guest), [is_demoted; 2]);
    }
}

#[test]
fn a_vm_that_calms_down_is_promoted() {
    let mut guest = Guest::new(2);
    keep_vmm_busy(&mut guest, 90);
    keep_vmm_busy(&mut guest, 10);
    assert_eq!(demoted(&mut guest), [false; 2]);
}

#[test]
fn a_demoted_vm_that_never_gets_to_run_is_promoted() {
    let mut guest = Guest::new(2);
    keep_vmm_busy(&mut guest, 90);
    guest.wait(40 * MILLISECOND);
    assert_eq!(demoted(&mut guest), [false; 2]);
}
