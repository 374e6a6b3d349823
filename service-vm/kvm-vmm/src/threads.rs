//! The threads that run one boot's vCPUs, and how they are brought out of the guest.

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::Result;
use nix::libc::siginfo_t;
use vmm_sys_util::signal::{Killable, SIGRTMIN, register_signal_handler};

use crate::kvm::{Exit, Vcpu};

/// A signal that arrives just before a thread enters the guest is missed, and so is repeated.
const SIGNAL_PERIOD: Duration = Duration::from_micros(200);

/// What a vCPU's thread passes through to enter the guest.
#[derive(Default)]
pub struct Gate {
    is_closed: AtomicBool,
    is_in_guest: AtomicBool,
}

impl Gate {
    pub fn run<'a>(&self, vcpu: &'a mut Vcpu) -> Result<Exit<'a>> {
        self.is_in_guest.store(true, SeqCst);
        let exit = if self.is_closed() { Ok(Exit::Interrupted) } else { vcpu.run() };
        self.is_in_guest.store(false, SeqCst);
        exit
    }

    /// Its boot is over, and the thread must leave the devices to the next.
    pub fn is_closed(&self) -> bool {
        self.is_closed.load(SeqCst)
    }
}

pub struct VcpuThread {
    gate: Arc<Gate>,
    thread: JoinHandle<()>,
}

impl VcpuThread {
    pub fn spawn(work: impl FnOnce(&Gate) + Send + 'static) -> Result<Self> {
        extern "C" fn only_interrupt(_: c_int, _: *mut siginfo_t, _: *mut c_void) {}
        register_signal_handler(SIGRTMIN(), only_interrupt)?;
        let gate = Arc::new(Gate::default());
        let its_gate = gate.clone();
        Ok(Self { gate, thread: thread::Builder::new().spawn(move || work(&its_gate))? })
    }
}

/// Returns once the vCPU is out of the guest for good. The thread may be the caller.
impl Drop for VcpuThread {
    fn drop(&mut self) {
        self.gate.is_closed.store(true, SeqCst);
        while self.gate.is_in_guest.load(SeqCst) {
            // It fails only if the thread has just ended.
            _ = self.thread.kill(SIGRTMIN());
            thread::sleep(SIGNAL_PERIOD);
        }
    }
}
