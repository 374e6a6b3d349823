//! The bus of emulated devices, other than the interrupt controller.

mod kicks;
mod transports;

use console_wire::{Port, Ring, Stream};
use transports::Transports;
pub use transports::VirtioPages;
use vm_config::{Line, PAGE, VmConfig};
use vm_control::post::Post;
use vm_control::{Desk, Notice};

use crate::pl011::Pl011;
use crate::pl031::Pl031;
use crate::watchdog::Watchdog;
use crate::{Clock, Log, Signals, low32};

/// How long a built-in VM may take to enable its watchdog.
const BOOT_SECONDS: u64 = 300;
/// A VM boots without the time once the caretaker has taken this long.
const NOTICE_SECONDS: u64 = 60;
/// Console output is batched for at most a 500th of a second.
const FLUSHES_PER_SECOND: u64 = 500;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Uart(usize),
    Rtc,
    /// With the offset of one of its two frames.
    Watchdog(usize),
    Doorbell(usize),
    Post,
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

pub struct Devices<'a> {
    config: &'a VmConfig,
    port: &'a Port,
    uarts: [Pl011<'a>; 2],
    rtc: Pl031,
    pub(crate) virtio: Transports<'a>,
    pub(crate) watchdog: Watchdog,
    desk: Option<&'a Desk>,
    pub(crate) post: Option<&'a Post>,
    notice: Option<&'a Notice>,
    notice_by: u64,
    flush_by: Option<u64>,
    pub log: Log<'a>,
}

impl<'a> Devices<'a> {
    pub fn new(
        config: &'a VmConfig,
        port: &'a Port,
        desk: Option<&'a Desk>,
        pages: impl IntoIterator<Item = VirtioPages<'a>>,
    ) -> Self {
        Self {
            config,
            port,
            desk,
            watchdog: Watchdog::default(),
            uarts: uarts(port, desk),
            rtc: Pl031::default(),
            virtio: Transports::new(config, pages),
            post: None,
            notice: None,
            notice_by: 0,
            flush_by: None,
            log: Log::new(&port[Stream::Log], desk),
        }
    }

    pub fn with_board(
        self,
        post: &'a Post,
        notice: Option<&'a Notice>,
        clock: &impl Clock,
    ) -> Self {
        let notice_by = clock.now() + NOTICE_SECONDS * clock.ticks_per_second();
        Self { post: Some(post), notice, notice_by, ..self }
    }

    pub(crate) fn awaits_notice(&self, now: u64) -> bool {
        now < self.notice_by && self.notice.is_some_and(|notice| notice.epoch().is_none())
    }

    /// The real-time clock, moved as far as the caretaker's time has moved.
    fn rtc(&mut self) -> &mut Pl031 {
        if let Some(nanoseconds) = self.notice.and_then(Notice::epoch) {
            self.rtc.follow(low32(nanoseconds.div_euclid(1_000_000_000).cast_unsigned()));
        }
        &mut self.rtc
    }

    pub fn set_wall_clock(&mut self, seconds: u64, clock: &impl Clock) {
        self.rtc = Pl031::default();
        self.rtc.follow(low32(seconds.wrapping_sub(uptime(clock))));
    }

    /// The device at a guest-physical address, and the offset in its page.
    pub fn find(&self, address: u64) -> Option<(Target, usize)> {
        let (map, page) = (self.config.map, address & !(PAGE - 1));
        let index = usize::try_from(page.wrapping_sub(map.virtio(0).0) / PAGE).ok()?;
        let frame = usize::try_from(page.wrapping_sub(map.watchdog().0)).ok()?;
        let region = usize::try_from(page.wrapping_sub(map.doorbell(0).0) / PAGE).ok()?;
        let target = match page {
            _ if self.virtio.is_present(index) => Target::Virtio(index),
            _ if page == map.console().0 => Target::Uart(0),
            _ if page == map.agent().0 && self.config.has_agent => Target::Uart(1),
            _ if page == map.rtc().0 && self.config.has_rtc => Target::Rtc,
            _ if frame as u64 <= PAGE && self.config.watchdog_seconds.is_some() => {
                Target::Watchdog(frame)
            }
            _ if region < self.config.regions.len() => Target::Doorbell(region),
            _ if page == map.post().0 && self.config.has_post => Target::Post,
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
            Target::Virtio(index) => self.virtio.read(index, word),
            Target::Watchdog(frame) => self.watchdog.read(frame + word),
            Target::Doorbell(_) => 0,
            Target::Post => self.post.map_or(0, |post| post.read(word)),
            Target::Rtc => self.rtc().read(word, uptime(host)),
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
                return self.virtio.write((index, offset), size, value, &mut self.log, host);
            }
            Target::Watchdog(frame) => {
                self.watchdog.write(frame + offset, low32(value(host)), host.now())
            }
            Target::Doorbell(region) => host.wake_peer(self.config.regions[region].peer),
            Target::Post => _ = self.post.map(|post| post.write(offset, low32(value(host)))),
            Target::Rtc => self.rtc().write(offset, low32(value(host)), uptime(host)),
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
        u128::from(self.virtio.levels()) << Line::Virtio(0).number()
            | level(Line::Console, self.uarts[0].interrupt())
            | level(Line::Agent, self.uarts[1].interrupt())
            | level(Line::Rtc, self.rtc.interrupt())
    }

    /// Takes the signals of every device that one of `peers` serves.
    pub fn poll(&mut self, peers: u32, host: &mut (impl Clock + Signals)) {
        self.virtio.poll(peers, &mut self.log, host);
    }

    /// Wakes the service VMs that were leaving the core to this guest.
    pub fn hand_over(&mut self, host: &mut (impl Clock + Signals)) {
        self.virtio.hand_over(host);
    }

    pub fn is_waiting(&self, target: Target) -> bool {
        matches!(target, Target::Virtio(index) if self.virtio.is_waiting(index))
    }

    /// Resets every device.
    pub fn stop(&mut self, host: &mut (impl Clock + Signals)) {
        self.watchdog = Watchdog::default();
        self.virtio.stop(&mut self.log, host);
    }

    /// True once no backend can be using the guest's RAM.
    pub fn have_stopped(&self) -> bool {
        self.virtio.have_stopped()
    }

    /// Readies the devices for a boot.
    pub fn reset(&mut self, occupant: &VmConfig, host: &mut (impl Clock + Signals)) {
        self.uarts = uarts(self.port, self.desk);
        self.virtio.begin_boot(occupant.absent_virtio);
        self.log.begin_boot();
        if occupant.watches_boot {
            self.watchdog =
                Watchdog::running(BOOT_SECONDS / 2 * host.ticks_per_second(), host.now());
        }
        self.drop_input(host);
    }

    /// Tells the bridges the page size of the kernel that is about to run.
    pub fn set_page_bytes(&mut self, page_bytes: u64) {
        self.virtio.set_page_bytes(page_bytes);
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
        let rtc = self.rtc.alarm.map(|uptime| uptime.saturating_mul(clock.ticks_per_second()));
        [self.flush_by, rtc, self.watchdog.due]
            .into_iter()
            .flatten()
            .fold(self.virtio.deadline(), u64::min)
    }

    pub fn tick(&mut self, host: &mut (impl Clock + Signals)) {
        self.rtc.tick(uptime(host));
        self.flush(host);
        self.virtio.tick(&mut self.log, host);
    }

    /// Hands batched output to the console.
    pub fn flush(&mut self, host: &mut impl Signals) {
        if self.flush_by.take().is_some() {
            host.wake_console();
        }
    }

    fn flush_soon(&mut self, clock: &impl Clock) {
        let delay = clock.ticks_per_second() / FLUSHES_PER_SECOND;
        self.flush_by.get_or_insert_with(|| clock.now() + delay);
    }
}

fn uarts<'a>(port: &'a Port, desk: Option<&'a Desk>) -> [Pl011<'a>; 2] {
    [Pl011::new(&port[Stream::Console], desk), Pl011::new(&port[Stream::Agent], None)]
}

fn uptime(clock: &impl Clock) -> u64 {
    clock.now() / clock.ticks_per_second()
}
