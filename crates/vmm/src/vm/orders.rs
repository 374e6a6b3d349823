//! What the VMM does for a guest's manager.

use vm_config::{BootLayout, GuestRange, VmConfig};
use vm_control::post::Post;
use vm_control::{Order, Refusal, Report, State, Verb};

use super::Vm;
use crate::life_cycle::{After, LifeCycle, Power};
use crate::{InterruptController, Kernel, low32};

impl<K: Kernel, I: InterruptController> Vm<'_, K, I> {
    pub(super) fn serve_manager(&mut self, peers: u32) {
        let Some(order) = self.slot.as_mut().and_then(|slot| slot.next_order(peers)) else {
            return;
        };
        let refusal = self.obey(&order).err();
        let state = match self.life.power() {
            Power::Off => State::Off,
            Power::On if self.is_paused => State::Paused,
            Power::On if !self.life.is_shutting_down() => State::Running,
            Power::Resting { .. } => State::Restarting,
            _ => State::Stopping,
        };
        let report = Report {
            serial: order.serial,
            refusal: refusal.map_or(0, |refusal| refusal as u32),
            state: state as u32,
            vcpus: low32(self.occupant.vcpus as u64),
            memory_mebibytes: low32(self.occupant.ram.size >> 20),
            absent_devices: self.occupant.absent_virtio,
            is_loaded: self.is_loaded.into(),
            is_ready: self.devices.post.is_some_and(Post::is_ready).into(),
            label: self.label,
            ticks_per_second: self.kernel.ticks_per_second(),
            counters: self.counts(),
        };
        self.slot.iter().for_each(|slot| slot.answer(&report, &mut self.kernel));
    }

    fn obey(&mut self, order: &Order) -> Result<(), Refusal> {
        let verb = zerocopy::try_transmute!(order.verb).map_err(|_| Refusal::Malformed)?;
        let slot = self.slot.as_mut().ok_or(Refusal::Malformed)?;
        match (verb, self.life.power()) {
            (Verb::Report, _) => {}
            (Verb::Unload, Power::Off) => slot.unload(),
            (Verb::Load, Power::Off) => slot.load(order)?,
            (Verb::Start | Verb::StartLoaded, Power::Off) => {
                self.admit(order, verb == Verb::StartLoaded)?
            }
            (Verb::Unload | Verb::Load | Verb::Start | Verb::StartLoaded, _) => {
                return Err(Refusal::NotOff);
            }
            (Verb::Stop, _) => self.shut_down(order.grace_seconds, After::Off),
            (Verb::Reboot, Power::On) => self.shut_down(order.grace_seconds, After::Reboot),
            (Verb::Pause, Power::On) => self.pause(),
            (Verb::Resume, Power::On) => self.is_paused = false,
            (Verb::Reboot | Verb::Pause | Verb::Resume, _) => return Err(Refusal::NotRunning),
        }
        Ok(())
    }

    fn admit(&mut self, order: &Order, is_loaded: bool) -> Result<(), Refusal> {
        let (config, slot) = (self.config, self.slot.as_ref().filter(|_| is_loaded));
        let within = |wanted: u64, most: u64| match wanted {
            0 => Ok(most),
            _ => Some(wanted).filter(|&wanted| wanted <= most).ok_or(Refusal::BeyondSlot),
        };
        let size = within(u64::from(order.memory_mebibytes) << 20, config.ram.size)?;
        let occupant = VmConfig {
            ram: GuestRange { size, ..config.ram },
            vcpus: low32(within(order.vcpus.into(), config.vcpus as u64)?) as usize,
            absent_virtio: order.absent_devices,
            cmdline: slot
                .map_or(Ok(config.cmdline.as_str()), |slot| slot.admit(&order.signature))?
                .into(),
            watches_boot: config.watches_boot && !is_loaded,
            ..config.clone()
        };
        let images = slot.map_or(self.images, |slot| slot.images());
        let lens = [images.kernel, images.initrd].map(|part| part.len() as u64);
        BootLayout::new(occupant.ram, images.kernel, lens[0], lens[1])
            .map_err(|_| Refusal::Unbootable)?;
        (self.occupant, self.is_loaded, self.life.quick_restarts) = (occupant, is_loaded, 0);
        self.label = order.label;
        // The last occupant may have set it.
        self.devices.set_wall_clock(self.kernel.wall_clock().unwrap_or(0), &self.kernel);
        self.boot();
        Ok(())
    }

    fn pause(&mut self) {
        self.is_paused = true;
        (0..self.config.vcpus).for_each(|vcpu| self.halt(vcpu));
    }
}
