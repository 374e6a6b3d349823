use console_wire::Event;
use fake_guest::paging::*;
use fake_guest::{Guest, register_write};
use vmm::SystemRegister::{Elr, Esr, Spsr};
use vmm::{Exit, Frame};

const STEP_IS_DUE: u64 = 1 << 21;
const STEP_EXCEPTION: u64 = 0xca00_0022;
const UNDEFINED: u64 = 0x0200_0000;
const START: u64 = PROGRAM + 0x100;
const ZERO_FLAG: u64 = 1 << 30;

/// What the guest reads after it has written ones, or none if that is an undefined instruction.
fn read_back(register: [u32; 5], pstate: u64) -> Option<u64> {
    let mut guest = Guest::new(1);
    for is_read in [0, 1] {
        let frame = &mut guest.cpu(0).frame.0;
        (frame[Frame::PC], frame[Frame::PSTATE], frame[Frame::x(1)]) = (0x1000, pstate, !0);
        guest.exit(0, Exit::Trap { syndrome: register_write(register) | is_read });
    }
    let cpu = guest.cpu(0);
    assert!(cpu.is_running && (cpu.pc() == 0x1004) != (cpu.system.get(&Esr) == Some(&UNDEFINED)));
    (cpu.pc() == 0x1004).then(|| cpu.x(1))
}

#[test]
fn what_either_sel4_traps_reads_as_zero_for_a_kernel_and_is_undefined_for_a_program() {
    // OSLAR, DBGBVR0, MDCCSR, ACTLR, CPUECTLR, ERRIDR, LORC, GMID and ICC_AP0R0
    let registers = [
        [2, 0, 1, 0, 4],
        [2, 0, 0, 0, 4],
        [2, 3, 0, 1, 0],
        [3, 0, 1, 0, 1],
        [3, 1, 15, 2, 1],
        [3, 0, 5, 3, 0],
        [3, 0, 10, 4, 3],
        [3, 1, 0, 0, 4],
        [3, 0, 12, 8, 4],
    ];
    for register in registers {
        assert_eq!(
            [EL1H, 0].map(|mode| read_back(register, mode)),
            [Some(0), None],
            "{register:?}"
        );
    }
    let (user_enable, physical_timer) = ([3, 3, 9, 14, 0], [3, 3, 14, 2, 1]);
    assert_eq!([EL1H, 0].map(|mode| read_back(user_enable, mode)), [Some(0); 2]);
    assert_eq!(read_back(physical_timer, EL1H), None);
    assert_eq!([EL1H, 0].map(|mode| read_back(MDSCR, mode)), [Some(0xffff_ffff), None]);
}

/// The kernel has switched stepping on, and has returned to `instruction`.
fn stepping(
    vcpus: usize,
    instruction: u32,
    saved: u64,
    prepare: impl FnOnce(&mut Guest),
) -> Guest<'static> {
    let mut guest = Guest::new(vcpus);
    guest.switch_mmu_on(0);
    // `b .+8` jumps over an undefined instruction.
    guest.put_code(KERNEL_PAGE + 4, &[NOP, NOP, 0x1400_0002, 0, NOP, ERET]);
    guest.put_code(PROGRAM_PAGE + START, &[instruction, NOP]);
    guest.cpu(0).system.extend([(Elr, START), (Spsr, saved)]);
    prepare(&mut guest);
    guest.write_debug_control(0, 1);
    assert!(guest.run_to_tripwire(0) && guest.run_to_tripwire(0));
    guest
}

/// Where the step exception says that the program is.
fn stopped_at(guest: &mut Guest) -> u64 {
    let cpu = guest.cpu(0);
    assert_eq!(
        (cpu.is_running, cpu.pc(), cpu.system[&Esr]),
        (true, VECTORS + 0x400, STEP_EXCEPTION)
    );
    assert_eq!(cpu.system[&Spsr] & STEP_IS_DUE, 0);
    cpu.system[&Elr]
}

#[test]
fn a_step_runs_one_instruction_alone_and_leaves_the_code_as_it_was() {
    let mut before = Default::default();
    let mut guest = stepping(2, NOP, STEP_IS_DUE, |guest| before = guest.vm.kernel.memory.clone());
    assert_eq!((guest.cpu(0).pc(), guest.running()), (START, vec![0]));
    guest.run_to_tripwire(0);
    assert_eq!((stopped_at(&mut guest), guest.running()), (START + 4, vec![0, 1]));
    assert_eq!(guest.vm.kernel.memory, before);
}

#[test]
fn each_kind_of_branch_goes_where_the_processor_would() {
    // With x3 = 1 << 32, x30 = 0x40 and the zero flag set.
    let branches = [
        ("b .-8", 0x17ff_fffe, START - 8),
        ("b.eq .+16", 0x5400_0080, START + 16),
        ("b.ne .+16", 0x5400_0081, START + 4),
        ("b.le .-4", 0x54ff_ffed, START - 4),
        ("b.hi .+16", 0x5400_0088, START + 4),
        ("b.nv .+16", 0x5400_008f, START + 16),
        ("cbz w3, .+16", 0x3400_0083, START + 16),
        ("cbz x3, .+16", 0xb400_0083, START + 4),
        ("cbnz xzr, .+16", 0xb500_009f, START + 4),
        ("tbnz x3, #32, .-4", 0xb707_ffe3, START - 4),
        ("tbnz w3, #0, .-4", 0x3707_ffe3, START + 4),
        ("br x3", 0xd61f_0060, 1 << 32),
        ("ret", 0xd65f_03c0, 0x40),
        ("bl .+16", 0x9400_0004, START + 16),
        ("blr x30", 0xd63f_03c0, 0x40),
    ];
    for (name, instruction, target) in branches {
        let mut guest = stepping(1, instruction, STEP_IS_DUE | ZERO_FLAG, |guest| {
            let frame = &mut guest.cpu(0).frame.0;
            (frame[Frame::x(3)], frame[Frame::x(30)]) = (1 << 32, 0x40);
        });
        let link = if name.starts_with("bl") { START + 4 } else { 0x40 };
        assert_eq!((stopped_at(&mut guest), guest.cpu(0).x(30)), (target, link), "{name}");
    }
}

#[test]
fn a_step_that_has_been_taken_is_reported_without_running_anything() {
    assert_eq!(stopped_at(&mut stepping(1, NOP, 0, |_| {})), START);
}

#[test]
fn a_step_is_still_due_after_an_interrupt_that_came_before_its_instruction() {
    for (interrupted_at, saved) in [(START, STEP_IS_DUE), (START + 4, 0)] {
        let mut guest = stepping(2, NOP, STEP_IS_DUE, |_| {});
        guest.cpu(0).system.extend([(Elr, interrupted_at), (Spsr, 0)]);
        guest.write_debug_control(0, 0);
        assert_eq!((guest.cpu(0).system[&Spsr], guest.running()), (saved, vec![0, 1]));
        assert_eq!(guest.instruction_at(PROGRAM_PAGE + START + 4), NOP);
    }
}

#[test]
fn stepping_touches_nothing_that_the_program_may_not_execute() {
    let (outside_ram, not_accessed) = (0x1403, PROGRAM_PAGE | 3);
    for entry in [PROGRAM_PAGE | 0x403 | 1 << 54, outside_ram, not_accessed, 0] {
        let mut guest = stepping(1, 0x1400_0004, STEP_IS_DUE, |guest| {
            guest.vm.kernel.memory.insert(PROGRAM_ENTRY, entry);
        });
        assert_eq!((guest.cpu(0).pc(), guest.run_to_tripwire(0)), (START, false));
    }
}

#[test]
fn the_log_says_once_that_watchpoints_do_nothing() {
    let mut guest = Guest::new(1);
    guest.log();
    [0x1000, 0x8000, 0, 0x8000].into_iter().for_each(|value| guest.write_debug_control(0, value));
    assert_eq!(guest.log(), [Event::remark("its hardware breakpoints and watchpoints never fire")]);
}
