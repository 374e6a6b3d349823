//! What is measured, and what each figure has to reach.

use anyhow::Result;

use crate::new_disks;
use crate::rig::{Mode, Rig};
use crate::subject::Subject::{self, *};
use crate::target::{Base, Target};
use crate::workloads::Requests;

const WITH_BACKENDS: &[Subject] =
    &[Native, Kvm, KvmMmio, Service, Trestle, TrestleWindow, TrestleOther];
const ON_SEL4: &[Subject] = &[Service, Trestle, TrestleWindow, TrestleApart];

type Measure = Box<dyn Fn(&mut Rig) -> Result<f64>>;

pub struct Row {
    pub name: &'static str,
    pub unit: &'static str,
    pub mode: Mode,
    pub subjects: Vec<Subject>,
    pub measure: Measure,
    /// The default run has it.
    pub is_headline: bool,
    pub musts: Vec<(Subject, Target)>,
    /// For `trestle`, beyond what it must reach.
    pub goal: Option<Target>,
}

fn row(
    name: &'static str,
    unit: &'static str,
    measure: impl Fn(&mut Rig) -> Result<f64> + 'static,
) -> Row {
    let measure = Box::new(measure);
    Row {
        name,
        unit,
        mode: Mode::Timed,
        subjects: Subject::MAIN.into(),
        measure,
        is_headline: false,
        musts: Vec::new(),
        goal: None,
    }
}

impl Row {
    fn on(self, subjects: &[Subject]) -> Self {
        Self { subjects: subjects.into(), ..self }
    }

    fn mode(self, mode: Mode) -> Self {
        Self { mode, ..self }
    }

    fn must(mut self, subject: Subject, target: Target) -> Self {
        self.musts.push((subject, target));
        self
    }

    /// With what `trestle-window` and `trestle` must reach, and the goal.
    fn headline(self, [window, all]: [Target; 2], goal: Target) -> Self {
        let row = self.must(TrestleWindow, window).must(Trestle, all);
        Self { is_headline: true, goal: Some(goal), ..row }
    }

    /// Also with the service VM on a core of its own.
    fn also_apart(mut self) -> Self {
        self.subjects.extend([KvmTwoCores, KvmMmioTwoCores, TrestleApart, TrestleWindowApart]);
        self.must(TrestleApart, Target::of(1.0, KvmMmioTwoCores))
    }

    /// Rates are better high; times and counts, low.
    pub fn is_rate(&self) -> bool {
        self.unit.ends_with("/s")
    }
}

pub fn all() -> Vec<Row> {
    let mut rows = with_targets();
    rows.extend(untuned());
    rows.extend(in_a_crowd());
    rows.extend(in_scenes());
    rows.extend(on_new_disks());
    rows.extend(from_papers());
    rows.extend(for_each_request());
    // Last, as the other rows should not run on what has been restarted.
    rows.extend(pauses());
    rows
}

fn for_each_request() -> Vec<Row> {
    let unit = "a request";
    let exits = |name, requests| {
        row(name, unit, move |rig| rig.per_request(requests, Rig::exits)).on(ON_SEL4)
    };
    let instructions = |name, requests| {
        row(name, unit, move |rig| rig.per_request(requests, Rig::instructions)).mode(Mode::Counted)
    };
    let [alone, in_batches] = [1, 32].map(|depth| Requests::Reads { depth });
    vec![
        exits("exits-qd1", alone),
        instructions("instructions-qd1", alone).must(Trestle, Target::plain(40_000.0)),
        exits("exits-qd32", in_batches),
        instructions("instructions-qd32", in_batches),
        exits("exits-rr", Requests::RoundTrips),
        instructions("instructions-rr", Requests::RoundTrips),
    ]
}

fn pauses() -> [Row; 4] {
    [
        ("pause-backend", "killall -q -9 trestle-block || killall -9 qemu-storage-daemon"),
        ("pause-bridge", "killall -9 vhost-bridge"),
        ("pause-reboot", "reboot"),
        ("pause-panic", "echo c >/proc/sysrq-trigger"),
    ]
    .map(|(name, strike)| {
        row(name, "s", move |rig| rig.pause(strike)).on(&[TrestleWindow, TrestleOther])
    })
}

fn with_targets() -> Vec<Row> {
    let (kvm, native) = (|factor| Target::of(factor, Kvm), |factor| Target::of(factor, Native));
    let tcp = |name, options| row(name, "Mbit/s", move |rig| rig.iperf3(options)).on(WITH_BACKENDS);
    let iops = |name, pattern, depth| {
        row(name, "IO/s", move |rig| Ok(rig.direct(pattern, "4k", depth)?.0)).on(&[
            Subject::MAIN,
            Subject::VARIANTS,
        ]
        .concat())
    };
    let streaming =
        |name, pattern| row(name, "MiB/s", move |rig| Ok(rig.direct(pattern, "1m", 4)?.1));
    let disk_and_tcp = [
        tcp("tcp-tx", "").headline([1.5, 1.6].map(kvm), kvm(2.0)),
        tcp("tcp-rx", "-R").headline([1.4, 2.0].map(kvm), kvm(2.5)),
        row("tcp-rr", "1/s", |rig| rig.round_trips())
            .on(WITH_BACKENDS)
            .headline([1.3, 1.3].map(kvm), kvm(2.0)),
        iops("read-4k-qd1", "randread", 1).headline([1.9, 2.0].map(kvm), kvm(4.4)),
        iops("read-4k-qd32", "randread", 32).headline([1.7, 2.0].map(kvm), native(0.9)),
        iops("write-4k-qd32", "randwrite", 32).headline([1.7, 2.0].map(kvm), native(0.9)),
        streaming("read-1m", "read").headline([0.5, 2.0].map(kvm), kvm(3.0)),
        streaming("write-1m", "write").headline([0.7, 2.0].map(kvm), kvm(3.0)),
    ];
    let others = [
        row("cpu-2-threads", "events/s", |rig| rig.sysbench("cpu --threads=2"))
            .on(&[TrestleApart, TrestleWide])
            .must(TrestleWide, Target::of(1.7, TrestleApart)),
        row("cpu", "events/s", |rig| rig.sysbench("cpu"))
            .mode(Mode::Counted)
            .must(Trestle, native(0.98)),
        row("timer", "µs", |rig| rig.cyclictest()).headline([kvm(1.0); 2], kvm(0.5)),
        row("boot", "s", |rig| Ok(rig.boot_time.as_secs_f64()))
            .mode(Mode::Bare)
            .headline([kvm(0.75); 2], kvm(0.4)),
        row("idle", "%", |rig| rig.idle())
            .on(&[Subject::MAIN, &[TrestleApart]].concat())
            .mode(Mode::Bare)
            .headline([Target::plain(1.0); 2], kvm(1.0)),
    ];
    disk_and_tcp.map(Row::also_apart).into_iter().chain(others).collect()
}

fn untuned() -> Vec<Row> {
    vec![
        row("udp-tx", "Mbit/s", |rig| rig.iperf3("-u -b 0 -l 1400")),
        row("udp-64-tx", "Mbit/s", |rig| rig.iperf3("-u -b 0 -l 64")),
        row("tcp-tx-8", "Mbit/s", |rig| rig.iperf3("-P 8")),
        row("tcp-rx-8", "Mbit/s", |rig| rig.iperf3("-P 8 -R")),
        row("mixed-16k-qd8", "IO/s", |rig| Ok(rig.direct("randrw", "16k", 8)?.0)),
        row("boot-warm", "s", |rig| Ok(rig.boot_time.as_secs_f64())).mode(Mode::Warm),
        row("console", "KiB/s", |rig| rig.console())
            .mode(Mode::Bare)
            .must(Trestle, Target::of(0.5, Native)),
        row("rebuild", "s", |rig| rig.rebuild()).on(&[Trestle]),
    ]
}

/// With one guest at work, and with four, whose figures are added up.
fn in_a_crowd() -> Vec<Row> {
    type Workload = fn(&mut Rig, usize) -> Result<f64>;
    let workloads: [([_; 2], _, Workload); 7] = [
        (["fs-read-4k", "fs-read-4k-x4"], "IO/s", |rig, guests| {
            rig.shared_file(guests, false, 4096)
        }),
        (["fs-read-1m", "fs-read-1m-x4"], "MiB/s", |rig, guests| {
            rig.shared_file(guests, false, 1 << 20)
        }),
        (["fs-write-1m", "fs-write-1m-x4"], "MiB/s", |rig, guests| {
            rig.shared_file(guests, true, 1 << 20)
        }),
        (["vsock-tx", "vsock-tx-x4"], "Mbit/s", |rig, guests| rig.vsock(guests, true)),
        (["vsock-rx", "vsock-rx-x4"], "Mbit/s", |rig, guests| rig.vsock(guests, false)),
        (["vhost-vsock-tx", "vhost-vsock-tx-x4"], "Mbit/s", |rig, guests| rig.vsock(guests, true)),
        (["vhost-vsock-rx", "vhost-vsock-rx-x4"], "Mbit/s", |rig, guests| rig.vsock(guests, false)),
    ];
    let rows = workloads.into_iter().flat_map(|(names, unit, workload)| {
        names
            .into_iter()
            .zip([1, 4])
            .map(move |(name, guests)| row(name, unit, move |rig| workload(rig, guests)))
    });
    let mode =
        |row: &Row| if row.name.starts_with("vhost-") { Mode::KernelCrowd } else { Mode::Crowd };
    rows.map(|row| Row { mode: mode(&row), ..row }.on(&[KvmMmio, Trestle, TrestleWindow])).collect()
}

fn in_scenes() -> Vec<Row> {
    let lateness = |name, is_loaded, figure: usize| {
        row(name, "µs", move |rig| Ok(rig.lateness(is_loaded)?[figure])).mode(Mode::RealTime)
    };
    let start = |name, slot, options| {
        row(name, "s", move |rig| rig.start_slot(slot, options)).mode(Mode::Slots)
    };
    let rows = [
        lateness("rt-average", false, 0),
        lateness("rt-p99.9", false, 1),
        lateness("rt-average-loaded", true, 0),
        lateness("rt-p99.9-loaded", true, 1),
        start("start", "open", ""),
        start("start-signed", "signed", "--signature /sig"),
        row("minimal-ready", "s", |rig| Ok(rig.boot_time.as_secs_f64())).mode(Mode::Minimal),
    ];
    rows.map(|row| row.on(&[TrestleWindow])).into()
}

/// The same writes twice, to a disk that is new for each pair of rows.
fn on_new_disks() -> Vec<Row> {
    let pairs = new_disks::JOBS.iter().enumerate().flat_map(|(disk, job)| {
        let [first, again] = job.rows;
        [
            row(first, "IO/s", move |rig| rig.write_new_disk(disk))
                .must(Trestle, Target { factor: 0.7, base: Base::Row(again) }),
            row(again, "IO/s", move |rig| rig.rewrite_disk(disk)),
        ]
    });
    pairs.map(|row| row.mode(Mode::NewDisks).on(&[Trestle])).collect()
}

fn from_papers() -> Vec<Row> {
    let posixaio = [
        "posixaio-4k",
        "posixaio-16k",
        "posixaio-64k",
        "posixaio-256k",
        "posixaio-1m",
        "posixaio-2m",
        "posixaio-4m",
    ];
    let posixaio = posixaio.map(|name| {
        let block = name.trim_start_matches(crate::programs::POSIXAIO);
        row(name, "MiB/s", move |rig| rig.posixaio(block)).on(&[Kvm, Service, Trestle])
    });
    let sysbench = [
        ("memory", "memory --memory-block-size=1M"),
        ("threads", "threads --threads=4"),
        ("mutex", "mutex --threads=4 --mutex-loops=500"),
    ];
    let sysbench = sysbench.map(|(name, test)| {
        row(name, "events/s", move |rig| rig.sysbench(test))
            .mode(Mode::Counted)
            .on(&[Native, Kvm, Trestle])
    });
    let interrupt =
        row("interrupt", "µs", |rig| rig.interrupt_latency()).on(&[Native, Service, Trestle]);
    posixaio.into_iter().chain(sysbench).chain([interrupt]).collect()
}
