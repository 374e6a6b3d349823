//! Giving the board's devices to VMs. A page or an interrupt has one owner.

use crate::board::Hardware;
use crate::error::choices;
use crate::system::Caretaker;
use crate::{Error, Layout, Spanned};

/// Every service VM gets this device, on boards that have it.
const IDENTITY: &str = "identity";

/// What two devices have in common, if anything.
fn shared_part(a: &Hardware, b: &Hardware) -> Option<&'static str> {
    if a.pages.iter().any(|page| b.pages.iter().any(|other| page.overlaps(*other))) {
        return Some("a page");
    }
    a.interrupts.iter().any(|interrupt| b.interrupts.contains(interrupt)).then_some("an interrupt")
}

impl Layout {
    pub(super) fn assign_hardware(&mut self) -> Result<(), Error> {
        for (index, vm) in self.system.vms.clone().iter().enumerate() {
            for &core in vm.cores.of_vcpus() {
                self.check_core(&Spanned::new(vm.cores.0.span(), core))?;
            }
            for name in &vm.passthrough {
                self.find_device(name)?;
                self.give(index, name.get_ref(), name)?;
            }
            if vm.is_service && self.board.devices.contains_key(IDENTITY) {
                self.give(index, IDENTITY, &vm.name)?;
            }
        }
        if let Some(Caretaker { vm, .. }) = self.system.caretaker.clone() {
            let lacks = |what| self.system.source.at(&vm, format!("{} {what}", self.board.name));
            if self.board.power.is_none() || self.board.boot_words().is_none() {
                return Err(lacks("cannot be reset by Trestle"));
            } else if let Some(update) = self.system.update.clone() {
                let board = self.board.update.clone().ok_or_else(|| lacks("takes no updates"))?;
                self.give(*vm.get_ref(), &board.device, &update.public_key)?;
            }
        }
        self.check_components()
    }

    fn find_device(&self, name: &Spanned<String>) -> Result<&Hardware, Error> {
        let known = || self.board.devices.iter().filter(|(_, device)| !device.is_internal);
        known().find(|(known, _)| *known == name.get_ref()).map(|(_, device)| device).ok_or_else(
            || {
                let hint = choices(name.get_ref(), known().map(|(name, _)| name.as_str()));
                self.system
                    .source
                    .at(name, format!("{} has no device `{name}`; {hint}", self.board.name))
            },
        )
    }

    fn check_core(&self, core: &Spanned<u8>) -> Result<(), Error> {
        let message = format!(
            "{} has cores 0 to {}, and no core {core}",
            self.board.name,
            self.board.cores - 1
        );
        (*core.get_ref() < self.board.cores)
            .then_some(())
            .ok_or_else(|| self.system.source.at(core, message))
    }

    fn check_components(&self) -> Result<(), Error> {
        let vms = (0..self.vms.len())
            .flat_map(|vm| self.hardware(vm).map(move |device| (self.name(vm), device)));
        let mut owned: Vec<_> = vms.collect();
        for component in &self.system.components {
            self.check_core(&component.core)?;
            let mut channels: Vec<_> =
                component.regions.iter().map(|it| (&it.channel, 1)).collect();
            channels.extend(component.log.as_ref().map(|log| (&log.channel, 1)));
            for wanted in &component.devices {
                let device = self.find_device(&wanted.name)?;
                if let Some((owner, part)) = owned
                    .iter()
                    .find_map(|(owner, other)| Some((owner, shared_part(device, other)?)))
                {
                    return Err(self
                        .system
                        .source
                        .at(&wanted.name, format!("{owner} has {part} of this device already")));
                }
                owned.push((component.name.get_ref(), device));
                channels.push((&wanted.channel, device.interrupts.len()));
            }
            let mut taken = 0u128;
            for (first, count) in channels {
                let wanted: u128 = ((1 << count) - 1) << first.get_ref();
                if taken & wanted != 0 {
                    return Err(self.system.source.at(first, "this channel is in use already"));
                }
                taken |= wanted;
            }
        }
        Ok(())
    }

    /// Gives `vm` a device and all that it needs, because the file asks for `asked`.
    fn give(&mut self, vm: usize, name: &str, asked: &Spanned<String>) -> Result<(), Error> {
        if self.vms[vm].hardware.iter().any(|owned| owned == name) {
            return Ok(());
        }
        let device = self.board.devices[name].clone();
        for (owner, placed) in self.vms.iter().enumerate().filter(|(owner, _)| *owner != vm) {
            for owned in &placed.hardware {
                let Some(part) = shared_part(&device, &self.board.devices[owned]) else { continue };
                let owner = self.name(owner);
                let message = match (name == asked.get_ref(), name == owned) {
                    (true, true) => format!("`{name}` already belongs to {owner}"),
                    (true, false) => format!(
                        "`{name}` shares {part} with `{owned}`, which belongs to {owner}; one VM must own both"
                    ),
                    (false, _) => format!(
                        "`{asked}` needs `{name}`, which {owner} has already; one VM must own all that need it"
                    ),
                };
                return Err(self.system.source.at(asked, message));
            }
        }
        let placed = &mut self.vms[vm];
        placed.hardware.push(name.into());
        let new =
            device.interrupts.iter().filter(|interrupt| !placed.interrupts.contains(interrupt));
        placed.interrupts.extend(new.copied().collect::<Vec<_>>());
        device.needs.iter().try_for_each(|needed| self.give(vm, needed, asked))
    }
}
