use fake_guest::{Guest, LEVEL, TIMER, gicd, passthrough};

#[test]
fn a_tick_is_held_while_its_line_is_disabled() {
    let mut guest = Guest::new(1);
    guest.fire_timer(0);
    assert_eq!(guest.drain(0), []);
    guest.enable(0, TIMER);
    assert_eq!(guest.drain(0), [TIMER]);
}

#[test]
fn the_timer_stays_masked_until_the_guest_ends_the_tick() {
    let mut guest = Guest::new(2);
    guest.enable(1, TIMER);
    guest.fire_timer(1);
    assert_eq!((guest.cpu(0).acknowledge(), guest.cpu(1).acknowledge()), (None, Some(TIMER)));
    assert!(guest.cpu(1).timer_is_masked);
    guest.end(1, TIMER);
    assert!(!guest.cpu(1).timer_is_masked);
}

#[test]
fn a_tick_is_held_while_the_list_registers_are_full() {
    let mut guest = Guest::new(1);
    (0..4).map(passthrough).chain([TIMER]).for_each(|id| guest.enable(0, id));
    guest.raise(0b1111);
    guest.fire_timer(0);
    assert!(guest.drain(0).contains(&TIMER));
}

#[test]
fn edges_raised_while_disabled_arrive_once_after_enabling() {
    let mut guest = Guest::new(1);
    (0..3).for_each(|_| guest.raise(1));
    assert_eq!(guest.drain(0), []);
    guest.enable(0, passthrough(0));
    assert_eq!(guest.drain(0), [passthrough(0)]);
}

#[test]
fn nothing_arrives_while_the_distributor_is_off() {
    let mut guest = Guest::booting(1);
    guest.enable(0, passthrough(0));
    guest.raise(1);
    assert_eq!(guest.drain(0), []);
    guest.write_gic(0, gicd::CONTROL, 1);
    assert_eq!(guest.drain(0), [passthrough(0)]);
}

#[test]
fn edges_raised_while_active_arrive_once_more() {
    let mut guest = Guest::new(1);
    guest.enable(0, passthrough(0));
    guest.raise(1);
    assert_eq!(guest.cpu(0).acknowledge(), Some(passthrough(0)));
    (0..3).for_each(|_| guest.raise(1));
    assert_eq!(guest.cpu(0).acknowledge(), None);
    guest.end(0, passthrough(0));
    assert_eq!(guest.drain(0), [passthrough(0)]);
}

#[test]
fn thirty_two_lines_raised_at_once_all_arrive() {
    let mut guest = Guest::new(1);
    let ids: Vec<_> = (0..32).map(passthrough).collect();
    ids.iter().for_each(|&id| guest.enable(0, id));
    guest.raise(!0);
    let mut taken = guest.drain(0);
    taken.sort_unstable();
    assert_eq!(taken, ids);
}

#[test]
fn ten_thousand_raises_of_one_line_take_one_list_register() {
    let mut guest = Guest::new(1);
    guest.enable(0, passthrough(0));
    (0..10_000).for_each(|_| guest.raise(1));
    assert_eq!(guest.cpu(0).list_registers.iter().flatten().count(), 1);
}

#[test]
fn urgent_lines_arrive_first() {
    let mut guest = Guest::new(1);
    for (index, priority) in [0xa0, 0x80, 0xc0, 0x60, 0x40, 0x20].into_iter().enumerate() {
        guest.set_byte(0, gicd::PRIORITY, passthrough(index), priority);
        guest.enable(0, passthrough(index));
    }
    guest.raise(0b11_1111);
    assert_eq!(guest.drain(0), [5, 4, 3, 1, 0, 2].map(passthrough));
}

#[test]
fn a_passed_through_level_stays_masked_until_the_guest_ends_it() {
    let mut guest = Guest::new(1);
    guest.enable(0, passthrough(LEVEL));
    guest.vm.kernel.unmasked_passthrough.clear();
    guest.raise(1 << LEVEL);
    assert!(guest.vm.kernel.unmasked_passthrough.is_empty());
    assert_eq!(guest.drain(0), [passthrough(LEVEL)]);
    assert_eq!(guest.vm.kernel.unmasked_passthrough, [LEVEL]);
}

#[test]
fn a_shared_line_reaches_exactly_one_of_its_targets() {
    let mut guest = Guest::new(4);
    guest.enable(0, passthrough(0));
    guest.set_byte(0, gicd::TARGETS, passthrough(0), 0b1100);
    guest.raise(1);
    let counts = [0, 1, 2, 3].map(|vcpu| guest.drain(vcpu).len());
    assert!(matches!(counts, [0, 0, 1, 0] | [0, 0, 0, 1]), "{counts:?}");
}

#[test]
fn an_sgi_reaches_the_cpus_that_its_filter_names() {
    let mut guest = Guest::new(4);
    (0..4).for_each(|vcpu| guest.enable(vcpu, 5));
    for (filter, expected) in [(0, [1, 0, 0, 1]), (1, [1, 0, 1, 1]), (2, [0, 1, 0, 0]), (3, [0; 4])]
    {
        guest.write_gic(1, gicd::SEND_SGI, filter << 24 | 0b1111_1001 << 16 | 5);
        assert_eq!(
            [0, 1, 2, 3].map(|vcpu| guest.drain(vcpu)),
            expected.map(|count| vec![5; count])
        );
    }
}

#[test]
fn the_configuration_registers_agree_with_the_device_tree_whatever_is_written() {
    const EDGE_RISING: u32 = 1;
    let mut guest = Guest::new(1);
    for line in guest.machine.config.lines() {
        let offset = gicd::CONFIGURATION + u64::from(line.number() / 16 * 4);
        for written in [0, 0xffff_ffff] {
            guest.write_gic(0, offset, written);
            let is_edge = guest.read_gic(0, offset) >> (line.number() % 16 * 2) & 2 != 0;
            assert_eq!(is_edge, line.cells()[2] & EDGE_RISING != 0, "{line:?}");
        }
    }
}

#[test]
fn a_kernel_that_never_refuses_a_list_register_loses_and_repeats_no_interrupt() {
    let mut guest = Guest::new(1);
    guest.vm.kernel.refuses_active_registers = false;
    guest.start_virtio();
    for _ in 0..10 {
        guest.bridge_signals(1);
        assert_eq!(guest.cpu(0).acknowledge(), Some(fake_guest::VIRTIO));
        // The line falls while its interrupt is active, and so that is overwritten.
        guest.write_virtio(virtio_mmio_front::register::INTERRUPT_ACK, 1u32);
        assert_eq!(
            (guest.cpu(0).list_register_of(fake_guest::VIRTIO), guest.cpu(0).acknowledge()),
            (None, None)
        );
    }
}
