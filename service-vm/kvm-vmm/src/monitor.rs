//! The machine, shared by the vCPUs' threads and those that wait for calls, input and deadlines.

use std::convert::Infallible;
use std::fs::File;
use std::io::Read;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};

use anyhow::Result;
use console_wire::{Event, Stream};
use vmm::Clock;
use vmm::devices::Written;
use vmm::life_cycle::{Host, LifeCycle, Power};
use vmm_sys_util::epoll::{ControlOperation, Epoll, EpollEvent, EventSet};
use vmm_sys_util::eventfd::EventFd;

use crate::kvm::{Exit, Vcpu};
use crate::machine::{Machine, Parts};
use crate::threads::Gate;

struct State {
    machine: Machine,
    /// When the event thread will wake by itself.
    alarm: u64,
    /// Makes the event thread look again.
    nudge: EventFd,
    /// The process is about to end, so the life cycle stands still.
    is_leaving: bool,
}

impl State {
    fn deadline(&self) -> u64 {
        let Machine { parts, life, .. } = &self.machine;
        let life = if self.is_leaving { u64::MAX } else { life.deadline() };
        parts.devices.deadline(&parts.surroundings).min(life)
    }

    fn settle(&mut self) {
        self.machine.update_lines();
        if self.deadline() < self.alarm {
            self.alarm = 0;
            self.nudge.write(1).expect("an eventfd takes a write");
        }
    }

    fn take_input(&mut self) {
        if !self.is_leaving {
            // KVM handles most exits itself, so there are no counters to give.
            self.machine.serve_requests();
            self.machine.advance();
        }
        self.settle();
    }

    /// False if there is no device at `address`.
    fn read(&mut self, address: u64, data: &mut [u8]) -> bool {
        let (devices, surroundings) = self.machine.devices();
        let Some((target, offset)) = devices.find(address) else { return false };
        let value = u64::from(devices.read(target, offset, surroundings));
        data.copy_from_slice(&value.to_le_bytes()[..data.len()]);
        true
    }

    /// Returns the milliseconds until the next deadline, or -1 if there is none.
    fn serve_events(&mut self) -> Result<i32> {
        let (devices, surroundings) = self.machine.devices();
        surroundings.fronts.iter().try_for_each(|front| front.collect().map(drop))?;
        devices.poll(!0, surroundings);
        let (now, second) = (surroundings.now(), surroundings.ticks_per_second());
        if devices.deadline(surroundings) <= now {
            self.machine.tick(now);
        }
        if !self.is_leaving {
            self.machine.advance();
        }
        self.alarm = self.deadline();
        self.settle();
        let ticks = self.alarm.saturating_sub(self.machine.parts.surroundings.now());
        Ok(ticks.div_ceil(second / 1000).try_into().unwrap_or(-1))
    }
}

pub struct Monitor {
    state: Mutex<State>,
    /// Signalled when a bridge may have answered, or a ring may have room.
    changed: Condvar,
}

impl Monitor {
    /// Boots the guest.
    pub fn start(parts: Parts) -> Result<Arc<Self>> {
        let nudge = EventFd::new(0)?;
        let monitor = Arc::new_cyclic(|monitor| {
            let machine = Machine::new(parts, monitor.clone());
            let state = State { machine, alarm: 0, nudge, is_leaving: false };
            Self { state: Mutex::new(state), changed: Condvar::new() }
        });
        monitor.lock().machine.power_on();
        Ok(monitor)
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Returns when the vCPU's boot is over.
    pub fn run_vcpu(&self, mut vcpu: Vcpu, gate: &Gate) {
        loop {
            let exit = gate.run(&mut vcpu);
            let mut state = self.lock();
            if gate.is_closed() {
                return;
            }
            let (mut is_handled, mut result) = (true, Ok(()));
            match exit {
                Ok(Exit::Read(address, data)) => is_handled = state.read(address, data),
                Ok(Exit::Write(address, data)) => {
                    (state, is_handled) = self.write(state, gate, address, data)
                }
                Ok(Exit::BadAccess) => is_handled = false,
                Ok(Exit::Interrupted) => {}
                Ok(Exit::Reset) => state.machine.reboot(),
                Ok(Exit::WarmReset) => state.machine.crash(),
                Ok(Exit::PowerOff) => state.machine.power_off(),
                Err(error) => result = Err(error),
            }
            if let Err(error) = if is_handled { result } else { vcpu.abort_access() } {
                let (devices, surroundings) = state.machine.devices();
                devices.log.remark(format_args!("KVM cannot run it: {error:#}"), surroundings);
                state.machine.crash();
            }
            state.settle();
        }
    }

    /// Also returns whether there is a device at `address`.
    fn write<'a>(
        &self,
        mut state: MutexGuard<'a, State>,
        gate: &Gate,
        address: u64,
        data: &[u8],
    ) -> (MutexGuard<'a, State>, bool) {
        let Some(place) = state.machine.parts.devices.find(address) else { return (state, false) };
        let value = data.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte));
        loop {
            let (devices, surroundings) = state.machine.devices();
            let written = devices.write(place, data.len(), |_| value, surroundings);
            if written != Written::Done {
                state.settle();
                state.machine.held_vcpus += 1;
                let is_held = |state: &mut State| {
                    !gate.is_closed() && state.machine.parts.devices.is_waiting(place.0)
                };
                state = self.changed.wait_while(state, is_held).unwrap();
                state.machine.held_vcpus -= 1;
            }
            if written != Written::Busy || gate.is_closed() {
                return (state, true);
            }
        }
    }

    /// Stops the guest, as the process is about to end, and waits for its backends to let go.
    pub fn leave(&self) {
        let mut state = self.lock();
        state.is_leaving = true;
        if state.machine.life.power() != Power::Off {
            state.machine.halt_guest();
            let (devices, surroundings) = state.machine.devices();
            devices.stop(surroundings);
            state.settle();
            let is_stopping = |state: &mut State| !state.machine.parts.devices.have_stopped();
            drop(self.changed.wait_while(state, is_stopping));
            self.report(Event::Rebooting);
        }
    }

    pub fn report(&self, event: Event) {
        let mut state = self.lock();
        let (devices, surroundings) = state.machine.devices();
        devices.log.report(event, surroundings);
    }

    pub fn serve_events(&self) -> Result<Infallible> {
        let epoll = Epoll::new()?;
        {
            let state = self.lock();
            let readable = EpollEvent::new(EventSet::IN | EventSet::EDGE_TRIGGERED, 0);
            let fronts = state.machine.parts.surroundings.fronts.iter().map(AsRawFd::as_raw_fd);
            for source in fronts.chain([state.nudge.as_raw_fd()]) {
                epoll.ctl(ControlOperation::Add, source, readable)?;
            }
        }
        loop {
            let timeout = self.lock().serve_events()?;
            self.changed.notify_all();
            // An interruption only means looking again.
            _ = epoll.wait(timeout, &mut [EpollEvent::default(); 8]);
        }
    }

    /// Passes on what the host tool sends to `stream`.
    pub fn feed(&self, stream: Stream, mut file: File) {
        let port = self.lock().machine.parts.surroundings.port;
        let ring = &port[stream].input;
        let mut buffer = [0; 4096];
        while let Ok(len @ 1..) = file.read(&mut buffer) {
            let mut state = self.lock();
            for &byte in &buffer[..len] {
                while !ring.push(byte) {
                    state.take_input();
                    state = self.changed.wait_while(state, |_| ring.space() == 0).unwrap();
                }
            }
            state.take_input();
        }
    }
}
