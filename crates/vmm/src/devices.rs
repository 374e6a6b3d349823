//! The emulated devices other than the interrupt controller.

use alloc::vec::Vec;

use console_wire::{Port, Ring, Stream};
use sel4_virt_sys::{Link, Window};
use virtio_mmio_front::{Fault, Front, Outcome, RegisterPage, Wiring, register};
use vm_config::{Line, PAGE, VmConfig};
use vm_control::Desk;

use crate::pl011::Pl011;
use crate::pl031::Pl031;
use crate::watchdog::Watchdog;
use crate::{Clock, Log, Signals, low32};

/// How long a bridge may take to answer. It covers a service VM's boot and disk set-up.
const ANSWER_SECONDS: u64 = 120;
/// How long a built-in VM may take to enable its watchdog.
const BOOT_SECONDS: u64 = 300;
/// Console output is batched for at most a 500th of a second.
const FLUSHES_PER_SECOND: u64 = 500;

/// The two pages of one virtio device.
pub struct VirtioPages<'a> {
    pub registers: &'a RegisterPage,
    pub link: &'a Link,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Uart(usize),
    Rtc,
    /// With the offset of one of its two frames.
    Watchdog(usize),
    Doorbell(usize),
    Virtio(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Written {
    Done,
    /// The write is done, but its vCPU must wait while [`Devices::is_waiting`].
    Hold,
    /// The write was not done. Its vCPU must wait, then try again.
    Busy,
}

struct Transport<'a> {
    front: Front<'a>,
    registers: &'a RegisterPage,
    peer: usize,
    answer_by: u64,
}

pub struct Devices<'a> {
    config: &'a VmConfig,
    port: &'a Port,
    uarts: [Pl011<'a>; 2],
    rtc: Pl031,
    virtio: Vec<Transport<'a>>,
    absent_virtio: u32,
    /// A device that was working has failed for good.
    has_lost_device: bool,
    pub(crate) watchdog: Watchdog,
    desk: Option<&'a Desk>,
    flush_by: Option<u64>,
    kick_by: Option<u64>,
    pub log: Log<'a>,
}

impl<'a> Devices<'a> {
    pub fn new(
        config: &'a VmConfig,
        port: &'a Port,
        desk: Option<&'a Desk>,
        pages: impl IntoIterator<Item = VirtioPages<'a>>,
    ) -> Self {
        let virtio = config.virtio.iter().zip(pages).map(|(virtio, pages)| {
            let range = virtio.pool.unwrap_or(config.ram);
            let window = Window { base: range.base, size: range.size };
            let device = Wiring {
                id: virtio.id,
                window,
                has_own_window: virtio.pool.is_some(),
                polled: virtio.is_polled,
            };
            let front = Front::new(device, pages.registers, pages.link);
            Transport { front, registers: pages.registers, peer: virtio.peer, answer_by: 0 }
        });
        Self {
            config,
            port,
            desk,
            absent_virtio: 0,
            has_lost_device: false,
            watchdog: Watchdog::default(),
            uarts: uarts(port, desk),
            rtc: Pl031::default(),
            virtio: virtio.collect(),
            flush_by: None,
            kick_by: None,
            log: Log::new(&port[Stream::Log], desk),
        }
    }

    pub fn set_wall_clock(&mut self, seconds: u64, clock: &impl Clock) {
        self.rtc = Pl031::default();
        self.rtc.set(low32(seconds), uptime(clock));
    }

    /// The device at a guest-physical address, and the offset in its page.
    pub fn find(&self, address: u64) -> Option<(Target, usize)> {
        let (map, page) = (self.config.map, address & !(PAGE - 1));
        let index = usize::try_from(page.wrapping_sub(map.virtio(0)) / PAGE).ok()?;
        let frame = usize::try_from(page.wrapping_sub(map.watchdog())).ok()?;
        let region = usize::try_from(page.wrapping_sub(map.doorbell(0)) / PAGE).ok()?;
        let target = match page {
            _ if index < self.virtio.len() && self.absent_virtio >> index & 1 == 0 => {
                Target::Virtio(index)
            }
            _ if page == map.console() => Target::Uart(0),
            _ if page == map.agent() && self.config.has_agent => Target::Uart(1),
            _ if page == map.rtc() && self.config.has_rtc => Target::Rtc,
            _ if frame as u64 <= PAGE && self.config.watchdog_seconds.is_some() => {
                Target::Watchdog(frame)
            }
            _ if region < self.config.regions.len() => Target::Doorbell(region),
            _ => return None,
        };
        Some((target, (address % PAGE) as usize))
    }

    pub fn read(
        &mut self,
        target: Target,
        offset: usize,
        host: &mut (impl Clock + Signals),
    ) -> u32 {
        let word = offset & !3;
        let value = match target {
            Target::Virtio(index) => self.virtio[index].registers.get(word),
            Target::Watchdog(frame) => self.watchdog.read(frame + word),
            Target::Doorbell(_) => 0,
            Target::Rtc => self.rtc.read(word, uptime(host)),
            Target::Uart(index) => {
                let uart = &mut self.uarts[index];
                // The console stops reading the serial line while this ring is full.
                let was_full = uart.rings.input.space() == 0;
                let value = uart.read(word);
                if was_full {
                    self.flush_soon(host);
                }
                value
            }
        };
        value >> (8 * (offset % 4))
    }

    /// `value` is called only if the value matters.
    pub fn write<H: Clock + Signals>(
        &mut self,
        (target, offset): (Target, usize),
        size: usize,
        value: impl FnOnce(&mut H) -> u64,
        host: &mut H,
    ) -> Written {
        match target {
            Target::Virtio(index) => {
                let front = &mut self.virtio[index].front;
                // The link has room for one config write.
                if front.is_waiting() && offset >= register::CONFIG {
                    return Written::Busy;
                }
                let outcome = front.write(offset, size, || value(host));
                self.follow(index, outcome, host);
                return if outcome.hold { Written::Hold } else { Written::Done };
            }
            Target::Watchdog(frame) => {
                self.watchdog.write(frame + offset, low32(value(host)), host.now())
            }
            Target::Doorbell(region) => host.wake_peer(self.config.regions[region].peer),
            Target::Rtc => self.rtc.write(offset, low32(value(host)), uptime(host)),
            Target::Uart(index) => {
                self.uarts[index].write(offset, low32(value(host)));
                match self.uarts[index].rings.output.len() {
                    0 => {}
                    queued if queued == Ring::CAPACITY / 2 => host.wake_console(),
                    _ => self.flush_soon(host),
                }
            }
        }
        Written::Done
    }

    /// One bit for each interrupt line that is high.
    pub fn levels(&self) -> u128 {
        let level = |line: Line, high: bool| if high { line.bit() } else { 0 };
        let virtio = self.virtio.iter().rev();
        let virtio = virtio.fold(0u32, |bits, slot| bits << 1 | u32::from(slot.front.interrupt()));
        u128::from(virtio) << Line::Virtio(0).number()
            | level(Line::Console, self.uarts[0].interrupt())
            | level(Line::Agent, self.uarts[1].interrupt())
            | level(Line::Rtc, self.rtc.interrupt())
    }

    /// Takes the signals of every device that one of `peers` serves.
    pub fn poll(&mut self, peers: u32, host: &mut (impl Clock + Signals)) {
        for index in 0..self.virtio.len() {
            if peers >> self.virtio[index].peer & 1 != 0 {
                let outcome = self.virtio[index].front.poll();
                self.follow(index, outcome, host);
                if self.virtio[index].front.owes_kick() {
                    self.kick_by.get_or_insert_with(|| crate::end_of_batch(host));
                }
            }
        }
    }

    /// Wakes the service VMs that were leaving the core to this guest.
    pub fn hand_over(&mut self, host: &mut (impl Clock + Signals)) {
        self.pay_kicks(host);
        let dozing = self.virtio.iter().filter(|slot| slot.front.is_bridge_dozing());
        dozing.for_each(|slot| host.wake_peer_last(slot.peer));
    }

    pub fn is_waiting(&self, target: Target) -> bool {
        matches!(target, Target::Virtio(index) if self.virtio[index].front.is_waiting())
    }

    /// Resets every device.
    pub fn stop(&mut self, host: &mut (impl Clock + Signals)) {
        self.watchdog = Watchdog::default();
        for index in 0..self.virtio.len() {
            let outcome = self.virtio[index].front.stop();
            self.follow(index, outcome, host);
        }
    }

    /// True if a backend may be using one of the guest's windows.
    pub(crate) fn are_lent(&self) -> bool {
        self.virtio.iter().any(|slot| slot.front.is_lent())
    }

    /// True once no backend can be using the guest's RAM.
    pub fn have_stopped(&self) -> bool {
        self.virtio.iter().all(|slot| !slot.front.is_waiting())
    }

    pub(crate) fn take_loss(&mut self) -> bool {
        core::mem::take(&mut self.has_lost_device)
    }

    /// Readies the devices for a boot.
    pub fn reset(&mut self, occupant: &VmConfig, host: &mut (impl Clock + Signals)) {
        self.uarts = uarts(self.port, self.desk);
        (self.absent_virtio, self.has_lost_device) = (occupant.absent_virtio, false);
        self.log.begin_boot();
        if occupant.watches_boot {
            self.watchdog =
                Watchdog::running(BOOT_SECONDS / 2 * host.ticks_per_second(), host.now());
        }
        self.drop_input(host);
    }

    /// Tells the bridges the page size of the kernel that is about to run.
    pub fn set_page_bytes(&mut self, page_bytes: u64) {
        self.virtio.iter_mut().for_each(|it| it.front.set_page_bytes(page_bytes));
    }

    /// What was typed for one occupant is not for the next.
    pub fn drop_input(&mut self, host: &mut impl Signals) {
        self.desk.inspect(|desk| desk.typed.discard());
        if self.uarts.iter().any(|uart| uart.input().is_some()) {
            self.uarts.iter().for_each(|uart| uart.rings.input.discard());
            host.wake_console();
        }
    }

    /// When [`Self::tick`] next has something to do.
    pub fn deadline(&self, clock: &impl Clock) -> u64 {
        let waits = self.virtio.iter().filter(|slot| slot.front.expects_answer());
        let rtc = self.rtc.alarm.map(|uptime| uptime.saturating_mul(clock.ticks_per_second()));
        waits
            .map(|slot| slot.answer_by)
            .chain(self.flush_by)
            .chain(self.kick_by)
            .chain(rtc)
            .chain(self.watchdog.due)
            .min()
            .unwrap_or(u64::MAX)
    }

    pub fn tick(&mut self, host: &mut (impl Clock + Signals)) {
        let now = host.now();
        self.rtc.tick(uptime(host));
        self.flush(host);
        if self.kick_by.is_some_and(|deadline| deadline <= now) {
            self.hand_over(host);
        }
        for index in 0..self.virtio.len() {
            let slot = &mut self.virtio[index];
            if slot.front.expects_answer() && slot.answer_by <= now {
                slot.answer_by = now + ANSWER_SECONDS * host.ticks_per_second();
                let outcome = slot.front.give_up();
                self.follow(index, outcome, host);
            }
        }
    }

    /// Hands batched output to the console.
    pub fn flush(&mut self, host: &mut impl Signals) {
        if self.flush_by.take().is_some() {
            host.wake_console();
        }
    }

    fn pay_kicks(&mut self, host: &mut (impl Clock + Signals)) {
        if self.kick_by.take().is_some() {
            for index in 0..self.virtio.len() {
                let outcome = self.virtio[index].front.pay_kick();
                self.follow(index, outcome, host);
            }
        }
    }

    fn flush_soon(&mut self, clock: &impl Clock) {
        let delay = clock.ticks_per_second() / FLUSHES_PER_SECOND;
        self.flush_by.get_or_insert_with(|| clock.now() + delay);
    }

    fn follow(&mut self, index: usize, outcome: Outcome, host: &mut (impl Clock + Signals)) {
        let slot = &mut self.virtio[index];
        if outcome.hold {
            slot.answer_by = host.now() + ANSWER_SECONDS * host.ticks_per_second();
        }
        if outcome.wake_bridge {
            host.wake_peer(slot.peer);
        }
        if let Some(fault) = outcome.fault {
            self.has_lost_device |= slot.front.is_started()
                && matches!(fault, Fault::Backend | Fault::Unanswered | Fault::Link(_));
            match fault {
                Fault::WindowUnused => self.log.report_unused_window(index, host),
                _ => self.log.complain(format_args!("virtio device {index}: {fault}"), host),
            }
        }
    }
}

fn uarts<'a>(port: &'a Port, desk: Option<&'a Desk>) -> [Pl011<'a>; 2] {
    [Pl011::new(&port[Stream::Console], desk), Pl011::new(&port[Stream::Agent], None)]
}

fn uptime(clock: &impl Clock) -> u64 {
    clock.now() / clock.ticks_per_second()
}
