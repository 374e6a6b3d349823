//! The emulated devices, shared by the vCPUs' threads and one that waits for calls and input.

use std::convert::Infallible;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::sync::{Condvar, Mutex, MutexGuard};
use std::time::{Instant, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use console_wire::{Event, Port, Stream, agent};
use vhost_bridge::LocalFront;
use vmm::devices::{Devices, Written};
use vmm::{Clock, Signals};
use vmm_sys_util::epoll::{ControlOperation, Epoll, EpollEvent, EventSet};
use vmm_sys_util::eventfd::EventFd;

use crate::kvm::Lines;

/// In place of seL4's notifications and of the console PD.
struct Host {
    started: Instant,
    fronts: Vec<LocalFront>,
    port: &'static Port,
    serial: Vec<(Stream, File)>,
    /// Makes the event thread look again.
    nudge: EventFd,
}

impl Clock for Host {
    fn now(&self) -> u64 {
        self.started.elapsed().as_millis().try_into().unwrap_or(u64::MAX)
    }

    fn ticks_per_second(&self) -> u64 {
        1000
    }
}

impl Signals for Host {
    fn wake_peer(&mut self, _: usize) {
        self.fronts.iter().for_each(|front| front.wake().expect("an eventfd takes a write"));
    }

    fn wake_console(&mut self) {
        // All go through the log's port, which keeps a guest's last words ahead of its end.
        let mut file = &self.serial[Stream::Log as usize].1;
        for stream in Stream::ALL {
            let bytes: Vec<u8> = std::iter::from_fn(|| self.port[stream].output.pop()).collect();
            if !bytes.is_empty() {
                // It fails only once the host tool has gone.
                _ = file.write_all(&agent::encode(&(stream, bytes)));
            }
        }
    }
}

struct State {
    devices: Devices<'static>,
    host: Host,
    lines: Lines,
    /// When the event thread will wake by itself.
    alarm: u64,
}

impl State {
    fn settle(&mut self) {
        self.lines.set(self.devices.levels());
        if self.devices.deadline(&self.host) < self.alarm {
            self.alarm = 0;
            self.host.nudge.write(1).expect("an eventfd takes a write");
        }
    }
}

pub struct Monitor {
    state: Mutex<State>,
    /// Signalled when a bridge may have answered, or a ring may have room.
    changed: Condvar,
}

impl Monitor {
    pub fn new(
        mut devices: Devices<'static>,
        lines: Lines,
        fronts: Vec<LocalFront>,
        port: &'static Port,
        paths: &[String; 3],
    ) -> Result<Self> {
        let open = |path: &String| {
            File::options().read(true).write(true).open(path).with_context(|| path.clone())
        };
        let serial =
            Stream::ALL.into_iter().zip(paths).map(|(stream, path)| Ok((stream, open(path)?)));
        let serial = serial.collect::<Result<_>>()?;
        let host = Host { started: Instant::now(), fronts, port, serial, nudge: EventFd::new(0)? };
        devices.set_wall_clock(SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs(), &host);
        Ok(Self {
            state: Mutex::new(State { devices, host, lines, alarm: 0 }),
            changed: Condvar::new(),
        })
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn log(&self, event: Event) {
        let State { devices, host, .. } = &mut *self.lock();
        devices.log.report(event, host);
    }

    /// False if there is no device at `address`.
    pub fn read(&self, address: u64, data: &mut [u8]) -> bool {
        let state = &mut *self.lock();
        let Some((target, offset)) = state.devices.find(address) else { return false };
        let value = u64::from(state.devices.read(target, offset, &mut state.host));
        data.copy_from_slice(&value.to_le_bytes()[..data.len()]);
        state.settle();
        true
    }

    pub fn write(&self, address: u64, data: &[u8]) -> bool {
        let mut guard = self.lock();
        let Some(place) = guard.devices.find(address) else { return false };
        let value = data.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte));
        loop {
            let state = &mut *guard;
            let written = state.devices.write(place, data.len(), |_| value, &mut state.host);
            state.settle();
            if written != Written::Done {
                guard = self
                    .changed
                    .wait_while(guard, |state| state.devices.is_waiting(place.0))
                    .unwrap();
            }
            if written != Written::Busy {
                return true;
            }
        }
    }

    /// Waits for the backends to let go, then says `why`.
    pub fn stop(&self, why: Event) {
        let mut guard = self.lock();
        let state = &mut *guard;
        state.devices.stop(&mut state.host);
        state.settle();
        drop(self.changed.wait_while(guard, |state| !state.devices.have_stopped()));
        self.log(why);
    }

    pub fn serve_events(&'static self) -> Result<Infallible> {
        let epoll = Epoll::new()?;
        {
            let host = &self.lock().host;
            let readable = EpollEvent::new(EventSet::IN | EventSet::EDGE_TRIGGERED, 0);
            for source in host.fronts.iter().map(AsRawFd::as_raw_fd).chain([host.nudge.as_raw_fd()])
            {
                epoll.ctl(ControlOperation::Add, source, readable)?;
            }
            for (stream, file) in &host.serial {
                let (stream, file) = (*stream, file.try_clone()?);
                std::thread::spawn(move || self.feed(stream, file));
            }
        }
        loop {
            let timeout = {
                let state = &mut *self.lock();
                state.host.fronts.iter().try_for_each(|front| front.collect().map(drop))?;
                state.devices.poll(!0, &mut state.host);
                if state.devices.deadline(&state.host) <= state.host.now() {
                    state.devices.tick(&mut state.host);
                }
                state.alarm = state.devices.deadline(&state.host);
                state.settle();
                state.alarm.saturating_sub(state.host.now()).try_into().unwrap_or(-1)
            };
            self.changed.notify_all();
            // An interruption only means looking again.
            _ = epoll.wait(timeout, &mut [EpollEvent::default(); 8]);
        }
    }

    fn feed(&self, stream: Stream, mut file: File) {
        let mut buffer = [0; 4096];
        while let Ok(len @ 1..) = file.read(&mut buffer) {
            let mut state = self.lock();
            for &byte in &buffer[..len] {
                while !state.host.port[stream].input.push(byte) {
                    state.settle();
                    state = self.changed.wait(state).unwrap();
                }
            }
            state.settle();
        }
    }
}
