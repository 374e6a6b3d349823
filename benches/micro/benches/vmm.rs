//! The VMM's share of an exit, without the kernel's.

use std::hint::black_box;

use criterion::{Criterion, criterion_group, criterion_main};
use fake_guest::FakeKernel;
use vm_config::{Line, Trigger, VmConfig};
use vmm::InterruptController;
use vmm::exit::{Access, Trap};
use vmm::gic::{Gic, LIST_REGISTERS};

const GICD_CONTROL: usize = 0;
const GICD_SET_ENABLE: usize = 0x100;
const GICD_SEND_SGI: usize = 0xf00;

fn exits(criterion: &mut Criterion) {
    const STR_W1: u32 = 0x9381_0047;
    const LDRSH_X0: u32 = 0x9360_8007;
    const WFI: u32 = 0x0600_0000;
    let mut group = criterion.benchmark_group("exit");
    group.bench_function("decode-store", |bencher| {
        bencher.iter(|| Access::decode(black_box(STR_W1)).map(|it| it.truncate(black_box(!0))));
    });
    group.bench_function("decode-load", |bencher| {
        bencher.iter(|| Access::decode(black_box(LDRSH_X0)).map(|it| it.extend(black_box(0x8000))));
    });
    group.bench_function("decode-trap", |bencher| bencher.iter(|| Trap::decode(black_box(WFI))));
}

fn edges() -> impl Iterator<Item = Line> {
    (0..32).map(|index| Line::Passthrough(index, Trigger::Edge))
}

/// One vCPU, with every line enabled.
fn enabled_gic() -> Gic {
    let passthrough_interrupts = vec![Trigger::Edge; edges().count()];
    let mut gic = Gic::new(&VmConfig { vcpus: 1, passthrough_interrupts, ..VmConfig::default() });
    gic.write(0, GICD_CONTROL, 4, 1);
    (0..4).for_each(|word| gic.write(0, GICD_SET_ENABLE + 4 * word, 4, !0));
    gic
}

fn deliver(gic: &mut Gic, kernel: &mut FakeKernel) -> u64 {
    black_box(gic).deliver(0, black_box(kernel))
}

/// Delivers and ends one interrupt.
fn take(gic: &mut Gic, kernel: &mut FakeKernel) {
    assert_eq!(deliver(gic, kernel), 1);
    gic.complete(0, 0);
}

fn vgic(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("vgic");
    let mut bench = |name: &str, step: fn(&mut Gic, &mut FakeKernel)| {
        let (mut gic, mut kernel) = (enabled_gic(), FakeKernel::default());
        group.bench_function(name, |bencher| bencher.iter(|| step(&mut gic, &mut kernel)));
    };
    bench("nothing-pending", |gic, kernel| assert_eq!(deliver(gic, kernel), 0));
    bench("tick", |gic, kernel| {
        gic.forward(0, Line::Timer);
        take(gic, kernel);
    });
    bench("sgi", |gic, kernel| {
        const TO_SELF: u64 = 2 << 24;
        gic.write(0, GICD_SEND_SGI, 4, black_box(TO_SELF));
        take(gic, kernel);
    });
    bench("level-raised-and-withdrawn", |gic, kernel| {
        gic.set_levels(Line::Virtio(0).bit());
        assert_eq!(deliver(gic, kernel), 1);
        let fallen = gic.set_levels(0);
        gic.withdraw(0, fallen, kernel);
    });
    bench("32-edges", |gic, kernel| {
        edges().for_each(|line| gic.pulse(line));
        while deliver(gic, kernel) > 0 {
            (0..LIST_REGISTERS).for_each(|list_register| _ = gic.complete(0, list_register));
        }
    });
}

criterion_group!(benches, exits, vgic);
criterion_main!(benches);
