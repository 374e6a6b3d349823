//! A whole VMM on the fake kernel, with a hostile guest, bridge and manager.

use std::sync::atomic::Ordering::Relaxed;

use console_wire::Stream;
use fake_guest::manager::{self, managed, order};
use fake_guest::paging::{self, KERNEL_PAGE, MDSCR, PROGRAM_PAGE};
use fake_guest::{
    Guest, KERNEL, LOAD, Machine, RAM, SMC, STORE, TICKS_PER_SECOND, WFI, driver_writes, gicd,
    psci, register_write,
};
use sel4_virt_sys::feature;
use sel4_virt_sys::module::{HYPERCALL_DOORBELL, HYPERCALL_WAIT};
use virtio_mmio_front::register::STATUS;
use vm_config::{MAX_VCPUS, Restart, Start, VmConfig};
use vm_control::{Order, State, Verb};
use vmm::{Exit, Frame, Notifications, SystemRegister};

use crate::input::Input;
use crate::transport::{offer, scribble};

/// Longer than the guest's grace and the bridge's time to answer together.
const LONGEST_SHUTDOWN: u64 = 200 * TICKS_PER_SECOND;
const MOST_VMMS: usize = 4;

pub fn run(bytes: &[u8]) {
    let input = &mut Input(bytes);
    let machine = Machine::new(config(input));
    let mut stores = vec![machine.new_store(); MOST_VMMS];
    let mut stores = stores.iter_mut();
    let mut guest = Guest::start(&machine, stores.next().unwrap());
    guest.vm.kernel.refuses_active_registers = input.one_in(2);
    while !input.is_empty() {
        match input.below::<u8>(64) {
            0..3 => _ = guest.run_spare(input.below::<usize>(u8::MAX) % MAX_VCPUS),
            3..29 => run_vcpu(input, &mut guest),
            29..32 => debug(input, &mut guest),
            32..41 => be_bridge(input, &mut guest),
            41..49 if machine.desk.is_some() => be_manager(input, &mut guest),
            41..63 => be_board(input, &mut guest),
            _ => {
                let Some(store) = stores.next() else { continue };
                guest = guest.replace_vmm(store);
            }
        }
        guest.vm.kernel.loads.clear();
    }
    guest.request_shutdown();
    guest.wait(LONGEST_SHUTDOWN);
    assert!(guest.running().is_empty(), "the VM outlives a shutdown");
    assert!(!guest.cpu(0).is_demoted, "an idle VM stays demoted");
    // A slot is wiped only once its bridge has answered.
    offer(&mut Input(&[]), &machine.link);
    guest.bridge_signals(0);
    guest.wait(LONGEST_SHUTDOWN);
    assert!(machine.desk.is_none() || guest.state() == State::Off);
}

fn config(input: &mut Input) -> VmConfig {
    // The curve's base point: a valid key.
    let key = std::array::from_fn(|index| if index == 0 { 0x58 } else { 0x66 });
    let config = match input.below::<u8>(4) {
        0 => fake_guest::config(1 + input.below::<usize>(4)),
        1 => VmConfig { is_service: true, ..fake_guest::config(input.pick(&[1, 1, 2])) },
        _ => VmConfig {
            start: if input.one_in(2) { Start::OnRequest } else { Start::ByItsVmm },
            ..managed(input.pick(&[0, 300, 4096]), input.one_in(4).then_some(key))
        },
    };
    let restart = input.pick(&[Restart::Always, Restart::OnFailure, Restart::Never]);
    let cores = input.pick(&[[0; _], [0; _], [0, 1, 2, 3], [2, 1, 1, 2]]);
    VmConfig { restart, cores, is_smp: cores != [0; _], watches_boot: input.one_in(2), ..config }
}

fn value(input: &mut Input) -> u64 {
    match input.below::<u8>(4) {
        0 | 1 => input.below(16),
        2 => input.mostly(&[!0, RAM.base.0, RAM.end().0, TICKS_PER_SECOND]),
        _ => input.any(),
    }
}

fn run_vcpu(input: &mut Input, guest: &mut Guest) {
    let running = guest.running();
    if running.is_empty() {
        return be_board(input, guest);
    }
    let vcpu = input.pick(&running);
    let pc = guest.cpu(vcpu).pc();
    let exit = match input.below::<u8>(32) {
        0..14 => {
            guest.cpu(vcpu).frame.0[Frame::x(1)] = value(input);
            // Any size, sign, register and direction.
            let access = 0x9100_0007 | input.any::<u32>() & 0x02ff_8040;
            let syndrome = input.mostly(&[STORE, STORE, LOAD, access]);
            Exit::Abort { pc, address: address(input, guest), syndrome }
        }
        14..17 => {
            let function = input.mostly(&[0x8400_0000u32, 0xc400_0000]) ^ input.below::<u32>(20);
            let arguments = [function.into(), value(input), value(input), value(input)];
            guest.call(vcpu, arguments);
            return;
        }
        17 => {
            guest.call(vcpu, [psci::CPU_ON, input.below(4), RAM.base.0]);
            return;
        }
        18 => {
            let id: u16 = input.below(128);
            let enabling = (gicd::SET_ENABLE + u64::from(id / 32 * 4), 1 << (id % 32));
            let routing = (gicd::TARGETS + u64::from(id & !3), 0x0101_0101 << vcpu);
            for (offset, value) in [(gicd::CONTROL, 3), routing, enabling] {
                if guest.cpu(vcpu).is_running {
                    guest.write_gic(vcpu, offset, value);
                }
            }
            return;
        }
        19..22 => Exit::Trap {
            syndrome: {
                let register = register_write([0; 5]) | input.any::<u32>() & 0x3f_ffff;
                input.mostly(&[WFI, WFI | 1, SMC, register])
            },
        },
        22 | 23 => {
            Exit::Hypercall { pc, number: input.mostly(&[HYPERCALL_DOORBELL, HYPERCALL_WAIT]) }
        }
        24 => input.pick(&[Exit::Undefined, Exit::Completed { list_register: usize::MAX }]),
        25 => Exit::Timer,
        26 => {
            guest.cpu(vcpu).acknowledge();
            return;
        }
        27 => {
            let list_register = input.below(4);
            guest.cpu(vcpu).list_registers[list_register] = None;
            Exit::Completed { list_register }
        }
        28 => {
            use SystemRegister::*;
            let register = input.pick(&[Vbar, TimerControl, TimerDeadline]);
            guest.cpu(vcpu).system.insert(register, value(input));
            return;
        }
        29 => return guest.cpu(vcpu).frame.0[input.below::<usize>(34)] = value(input),
        _ => return start_device(guest),
    };
    guest.exit(vcpu, exit);
}

/// Steps through any code, behind any page tables.
fn debug(input: &mut Input, guest: &mut Guest) {
    use SystemRegister::*;
    let Some(&vcpu) = guest.running().first() else { return };
    match input.below::<u8>(8) {
        0 => guest.switch_mmu_on(vcpu),
        1 => {
            let register = input.pick(&[Tcr, Ttbr0, Ttbr1, Elr, Spsr]);
            guest.cpu(vcpu).system.insert(register, input.mostly(&[0, 1 << 21, RAM.base.0]));
        }
        2 => {
            _ = guest
                .vm
                .kernel
                .memory
                .insert(RAM.base.0 + 0x1000 * input.below::<u64>(7), input.any())
        }
        3 | 4 => {
            let address = input.pick(&[KERNEL_PAGE, PROGRAM_PAGE]) + 4 * input.below::<u64>(8);
            guest.put_code(address, &[input.mostly(&[paging::ERET, paging::NOP, 0x1400_0000])]);
        }
        5 => guest.write_debug_control(vcpu, input.mostly(&[1, 1, 0])),
        6 => _ = guest.run_to_tripwire(vcpu),
        _ => guest.exit(vcpu, Exit::Trap { syndrome: register_write(MDSCR) | 1 }),
    }
}

/// As far as the first vCPU gets before something stops it.
fn start_device(guest: &mut Guest) {
    for (offset, value) in [(STATUS, 0)].into_iter().chain(driver_writes(feature::VERSION_1)) {
        if guest.cpu(0).is_running {
            guest.write_virtio(offset, value);
            offer(&mut Input(&[]), &guest.machine.link);
            guest.bridge_signals(0);
        }
    }
}

fn address(input: &mut Input, guest: &Guest) -> u64 {
    let map = guest.machine.config.map;
    let (gic, virtio, watchdog) = (map.distributor(), map.virtio(0), map.watchdog());
    let others = [map.console(), map.agent(), map.rtc(), map.virtio(1), watchdog + 0x1000];
    match input.below::<u8>(16) {
        0..5 => {
            gic.0 + 0x80 * input.below::<u64>(32) + u64::from(input.mostly(&[0u8, 4, 12, 16, 48]))
        }
        5..9 => virtio.0 + 4 * input.below::<u64>(68),
        9 | 10 => watchdog.0 + input.pick(&[0, 8]),
        11..14 => input.pick(&others).0 + 4 * input.below::<u64>(20),
        14 => {
            input.pick(&[[gic, virtio, watchdog].as_slice(), &others].concat()).0
                + u64::from(input.any::<u16>() % 0x1000)
        }
        _ => input.any(),
    }
}

fn be_bridge(input: &mut Input, guest: &mut Guest) {
    let link = &guest.machine.link;
    match input.below::<u8>(4) {
        0 => return scribble(input, link),
        1 => _ = link.bridge_end().raise(input.any()),
        _ => offer(input, link),
    }
    guest.bridge_signals(0);
}

fn be_manager(input: &mut Input, guest: &mut Guest) {
    match input.below::<u8>(8) {
        0 => _ = guest.load(0, &KERNEL),
        1 => {
            let len = input.below(80);
            _ = guest.load(input.below(4), input.bytes(len));
        }
        2 => {
            scribble(input, &guest.machine.manager_link);
            guest.vm.handle_notifications(Notifications {
                peers: 1 << manager::PEER,
                ..Default::default()
            });
            // Makes the link whole again, with an order that no later one can be taken for.
            guest.send(&order(Verb::Report));
            guest.manager_end().take();
        }
        _ => give_order(input, guest),
    }
}

fn give_order(input: &mut Input, guest: &mut Guest) {
    let order = Order {
        label: 0,
        serial: 0,
        verb: input.mostly(&[0, 1, 2, 3, 4, 4, 5, 6, 7, 8]),
        part: input.mostly(&[0, 1, 2]),
        len: input.mostly(&[0, 64, 2000]),
        grace_seconds: input.mostly(&[0, 1]),
        vcpus: input.mostly(&[0, 1, 2]),
        memory_mebibytes: input.mostly(&[0, 0, 3, 4, 64]),
        absent_devices: input.mostly(&[0, 0, 1]),
        signature: [input.any(); _],
    };
    let Ok(report) = guest.ask(order) else { return };
    let has_key = guest.machine.config.management.as_ref().is_some_and(|it| it.key.is_some());
    assert!(!has_key || order.verb != Verb::StartLoaded as u32, "an unsigned image runs");
    assert!(u64::from(report.memory_mebibytes) << 20 <= RAM.size);
    assert!(guest.running().iter().all(|&vcpu| vcpu < report.vcpus as usize));
    match guest.state() {
        State::Off => {
            assert_eq!((guest.running(), guest.vm.kernel.clean_bytes), (vec![], RAM.size))
        }
        State::Paused | State::Restarting => assert!(guest.running().is_empty()),
        State::Running | State::Stopping => {}
    }
}

/// Time, interrupts, the console and a service VM's clients.
fn be_board(input: &mut Input, guest: &mut Guest) {
    let machine = guest.machine;
    match input.below::<u8>(16) {
        0..7 => {
            guest.wait(input.below::<u64>(255) * input.pick(&[1, 100, 10_000, TICKS_PER_SECOND]))
        }
        7..11 => guest.vm.handle_notifications(Notifications {
            alarm: input.one_in(2),
            console: input.one_in(2),
            peers: input.below(4),
            passthrough: input.mostly(&[0, 1, 1 << 31]),
        }),
        11 => _ = machine.port[input.pick(&Stream::ALL)].input.push(input.any()),
        12 => scribble(input, &machine.served),
        13 => input
            .pick(&[&machine.events.taken, &machine.events.finished])
            .store(input.mostly(&[0, 1]), Relaxed),
        14 => guest.vm.kernel.ticks_per_write = input.pick(&[0, 10, 10_000]),
        _ => _ = guest.log(),
    }
}
