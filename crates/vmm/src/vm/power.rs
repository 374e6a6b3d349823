//! A VM on a [`Kernel`], as the host of its life cycle.

use vm_config::{BootError, Line};

use super::{Vcpu, Vm};
use crate::devices::Devices;
use crate::life_cycle::{Host, Life, Power, Scrub};
use crate::{Events, InterruptController, Kernel, boot};

impl<'a, K: Kernel, I: InterruptController> Host<'a> for Vm<'a, K, I> {
    type Kernel = K;
    type BootError = BootError;

    fn life(&mut self) -> &mut Life {
        &mut self.life
    }

    fn devices(&mut self) -> (&mut Devices<'a>, &mut K) {
        (&mut self.devices, &mut self.kernel)
    }

    fn start_guest(&mut self) -> Result<(), BootError> {
        self.devices.reset(&self.occupant, &mut self.kernel);
        self.interrupts.reset();
        self.events.iter_mut().for_each(Events::reset);
        let board = self.kernel.ask_board();
        let images =
            self.slot.as_ref().filter(|_| self.is_loaded).map_or(self.images, |slot| slot.images());
        let load = |address, bytes: &[u8]| self.kernel.load(address, bytes);
        let layout = boot::load(&self.occupant, images, board, load)?;
        self.devices.set_page_bytes(layout.page_bytes);
        (self.unscrubbed, self.has_warned) = (!0, false);
        self.kernel.reclaim_physical_timer();
        (0..self.config.passthrough_interrupts.len())
            .for_each(|index| self.kernel.unmask_passthrough(index));
        (0..self.config.vcpus).for_each(|vcpu| self.kernel.unmask_timer(vcpu));
        self.start_vcpu(0, layout.kernel.0, layout.device_tree.0);
        Ok(())
    }

    fn halt_guest(&mut self) {
        (0..self.config.vcpus).for_each(|vcpu| self.stop_vcpu(vcpu));
        self.kernel.stop_dma();
        self.is_paused = false;
    }

    fn press_power_button(&mut self) {
        self.is_paused = false;
        self.interrupts.pulse(Line::PowerButton);
    }

    fn is_holding_guest(&self) -> bool {
        self.is_paused || self.vcpus.iter().any(|vcpu| matches!(vcpu, Vcpu::Held(_)))
    }

    fn scrub(&mut self, work: Scrub, offset: u64, len: u64) -> bool {
        match work {
            Scrub::Wipe => self.kernel.wipe(offset, len),
            Scrub::Clean => self.kernel.clean(offset, len),
        }
    }

    fn stay_off(&mut self) {
        self.answer_for_bridge();
    }
}

impl<K: Kernel, I: InterruptController> Vm<'_, K, I> {
    /// A service VM that is off has no backends, which its guests are waiting to hear.
    pub(super) fn answer_for_bridge(&mut self) {
        if let (Power::Off, Some(events)) = (self.life.power(), &self.events) {
            events.confirm_resets(&mut self.kernel);
        }
    }
}
