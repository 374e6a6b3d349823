//! Giving orders to a guest's VMM.

use std::fs;
use std::io::{self, ErrorKind, Read};
use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use sel4_virt_sys::{CONTROL, End};
use service_manifest::{CONTROL_MANIFEST, ManagedGuest};
use vhost_bridge::{ModulePort, Port, Signal, wait_readable};
use vm_control::signature::PARTS;
use vm_control::{COUNTERS, Desk, Order, Refusal, Report, State, Verb};
use zerocopy::FromZeros;

const PATIENCE: Duration = Duration::from_secs(60);

pub struct Guest(pub ManagedGuest);

/// Nobody else gives orders to that VMM while this lasts.
pub struct Connection<'a> {
    name: &'a str,
    port: ModulePort,
    signal: Signal,
}

pub fn order(verb: Verb) -> Order {
    Order { verb: verb as u32, ..Order::new_zeroed() }
}

pub fn state(report: &Report) -> Result<State> {
    zerocopy::try_transmute!(report.state).map_err(|_| anyhow!("the VMM reports an unknown state"))
}

pub fn counter(report: &Report, name: &str) -> u64 {
    report.counters[COUNTERS.iter().position(|it| *it == name).expect("a VMM counts it")]
}

impl Guest {
    pub fn all() -> Result<Vec<Self>> {
        let guests: Vec<ManagedGuest> = serde_json::from_slice(&fs::read(CONTROL_MANIFEST)?)?;
        Ok(guests.into_iter().map(Self).collect())
    }

    pub fn named(name: &str) -> Result<Self> {
        let guests = Self::all()?;
        let names = guests.iter().map(|guest| guest.0.name.as_str()).collect::<Vec<_>>().join(", ");
        ensure!(!guests.is_empty(), "this service VM `manages` no guest");
        let guest = guests.into_iter().find(|guest| guest.0.name == name);
        guest.with_context(|| format!("this service VM does not manage `{name}`, only {names}"))
    }

    pub fn desk(&self) -> Result<&'static Desk> {
        ModulePort::desk(&ManagedGuest::link(&self.0.name))
    }

    pub fn connect(&self) -> Result<Connection<'_>> {
        let is_busy = |error: &anyhow::Error| {
            error.downcast_ref().is_some_and(|it: &io::Error| it.kind() == ErrorKind::ResourceBusy)
        };
        let began = Instant::now();
        let port = loop {
            match ModulePort::open(&ManagedGuest::link(&self.0.name)) {
                Err(error) if is_busy(&error) && began.elapsed() < PATIENCE => {
                    std::thread::sleep(Duration::from_millis(10))
                }
                port => break port?,
            }
        };
        Ok(Connection { name: &self.0.name, signal: Signal::bind(&port, CONTROL)?, port })
    }

    pub fn tell(&self, verb: Verb) -> Result<Report> {
        self.connect()?.order(order(verb))
    }

    /// Returns once the guest is off, or has begun its next boot.
    pub fn shut_down(&self, verb: Verb, grace_seconds: u32) -> Result<()> {
        let mut report = self.connect()?.order(Order { grace_seconds, ..order(verb) })?;
        while state(&report)? == State::Stopping {
            std::thread::sleep(Duration::from_millis(50));
            report = self.tell(Verb::Report)?;
        }
        Ok(())
    }

    /// `parts` are the kernel, the initrd and the command line.
    pub fn load_and_start(&self, parts: [impl Read; PARTS], start: Order) -> Result<()> {
        let (vmm, desk) = (self.connect()?, self.desk()?);
        vmm.order(order(Verb::Unload))?;
        (0..).zip(parts).try_for_each(|(part, source)| load(&vmm, desk, part, source))?;
        vmm.order(start).map(drop)
    }
}

fn load(vmm: &Connection, desk: &Desk, part: u32, mut source: impl Read) -> Result<()> {
    let mut piece = Vec::with_capacity(Desk::STAGING_BYTES + 8);
    loop {
        piece.clear();
        let len = source.by_ref().take(Desk::STAGING_BYTES as u64).read_to_end(&mut piece)?;
        if len == 0 {
            return Ok(());
        }
        piece.resize(len.next_multiple_of(8), 0);
        desk.staging
            .iter()
            .zip(piece.as_chunks().0)
            .for_each(|(word, bytes)| word.store(u64::from_ne_bytes(*bytes), Relaxed));
        vmm.order(Order { part, len: len.try_into()?, ..order(Verb::Load) })?;
    }
}

impl Connection<'_> {
    pub fn order(&self, order: Order) -> Result<Report> {
        let (link, began) = (self.port.link(), Instant::now());
        let (ours, theirs): (End<Order, Report>, End<Report, Order>) =
            (link.service_end(), link.vmm_end());
        let serial = theirs.read().map_or(0, |last| last.serial).wrapping_add(1);
        ours.publish(&Order { serial, ..order });
        self.signal.call.write(1)?;
        let report = loop {
            _ = self.signal.kick.read();
            if let Some(report) = ours.read().ok().filter(|report| report.serial == serial) {
                break report;
            }
            let left = PATIENCE.saturating_sub(began.elapsed());
            ensure!(
                wait_readable(&[self.signal.kick.as_raw_fd()], Some(left))?,
                "the VMM of {} does not answer",
                self.name
            );
        };
        let refusal: Result<Refusal, _> = zerocopy::try_transmute!(report.refusal);
        refusal.map_or(Ok(report), |refusal| Err(anyhow!("{}: {refusal}", self.name)))
    }
}
