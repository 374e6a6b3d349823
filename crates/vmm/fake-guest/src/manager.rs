//! What a guest's manager can do to it.

use std::sync::atomic::Ordering::Relaxed;

use sel4_virt_sys::{CONTROL, End};
use vm_config::{Management, VmConfig};
use vm_control::{Order, Refusal, Report, State, Verb};
use vmm::Notifications;
use zerocopy::{FromZeros, try_transmute};

use crate::Guest;

pub const PEER: usize = 2;

/// A guest of two vCPUs that is off until its manager starts it.
pub fn managed(store_bytes: u64, key: Option<[u8; 32]>) -> VmConfig {
    let management = Some(Management { peer: PEER, store_bytes, key });
    VmConfig { management, start: vm_config::Start::OnRequest, ..crate::config(2) }
}

pub fn order(verb: Verb) -> Order {
    Order { verb: verb as u32, ..Order::new_zeroed() }
}

impl<'a> Guest<'a> {
    pub fn manager_end(&self) -> End<'a, Order, Report> {
        self.machine.manager_link.service_end()
    }

    /// Publishes the order as it is, and wakes the VMM.
    pub fn send(&mut self, order: &Order) {
        self.manager_end().publish(order);
        self.manager_end().raise(1 << CONTROL);
        self.vm.handle_notifications(Notifications { peers: 1 << PEER, ..Default::default() });
    }

    /// Sends the order under a new serial number, and returns the answer.
    pub fn ask(&mut self, order: Order) -> Result<Report, Refusal> {
        self.serial += 1;
        self.send(&Order { serial: self.serial, ..order });
        let report = self.manager_end().read().unwrap();
        assert_eq!((report.serial, self.manager_end().take()), (self.serial, 1 << CONTROL));
        if report.refusal == 0 { Ok(report) } else { Err(try_transmute!(report.refusal).unwrap()) }
    }

    /// Returns the state that the order leaves the VM in.
    pub fn obey(&mut self, order: Order) -> Result<State, Refusal> {
        self.ask(order).map(|report| try_transmute!(report.state).unwrap())
    }

    pub fn tell(&mut self, verb: Verb) -> Result<State, Refusal> {
        self.obey(order(verb))
    }

    pub fn state(&mut self) -> State {
        self.tell(Verb::Report).unwrap()
    }

    /// Puts a piece of an image on the desk.
    pub fn stage(&self, bytes: &[u8]) {
        let staging = &self.machine.desk.as_ref().unwrap().staging;
        for (word, piece) in staging.iter().zip(bytes.chunks(8)) {
            let padded = std::array::from_fn(|index| piece.get(index).copied().unwrap_or(0));
            word.store(u64::from_ne_bytes(padded), Relaxed);
        }
    }

    pub fn load(&mut self, part: u32, bytes: &[u8]) -> Result<State, Refusal> {
        self.stage(bytes);
        self.obey(Order { part, len: bytes.len().try_into().unwrap(), ..order(Verb::Load) })
    }
}
