//! Giving the board's devices to VMs. A page or an interrupt has one owner.

use toml::Spanned;

use crate::board::Device;
use crate::error::choices;
use crate::{Error, Plan};

/// Every service VM gets this device, on boards that have it.
const IDENTITY: &str = "identity";

/// What two devices have in common, if anything.
fn shared_part(a: &Device, b: &Device) -> Option<&'static str> {
    if a.pages.iter().any(|page| b.pages.iter().any(|other| page.overlaps(*other))) {
        return Some("a page");
    }
    a.interrupts.iter().any(|interrupt| b.interrupts.contains(interrupt)).then_some("an interrupt")
}

impl Plan {
    pub(crate) fn assign_hardware(&mut self) -> Result<(), Error> {
        for (index, vm) in self.system.vms.clone().iter().enumerate() {
            if *vm.core.get_ref() >= self.board.cores {
                let message =
                    format!("{} has cores 0 to {}", self.board.name, self.board.cores - 1);
                return Err(self.system.source.at(&vm.core, message));
            }
            for name in &vm.passthrough {
                let known = self.board.devices.iter().filter(|(_, device)| !device.is_internal);
                let known: Vec<&str> = known.map(|(name, _)| name.as_str()).collect();
                if !known.contains(&name.get_ref().as_str()) {
                    let hint = choices(name.get_ref(), known);
                    return Err(self
                        .system
                        .source
                        .at(name, format!("{} has no device `{name}`; {hint}", self.board.name)));
                }
                self.give(index, name.get_ref(), name)?;
            }
            if vm.is_service && self.board.devices.contains_key(IDENTITY) {
                self.give(index, IDENTITY, &vm.name)?;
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
        for (owner, planned) in self.vms.iter().enumerate().filter(|(owner, _)| *owner != vm) {
            for owned in &planned.hardware {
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
        let planned = &mut self.vms[vm];
        planned.hardware.push(name.into());
        let new =
            device.interrupts.iter().filter(|interrupt| !planned.interrupts.contains(interrupt));
        planned.interrupts.extend(new.copied().collect::<Vec<_>>());
        device.needs.iter().try_for_each(|needed| self.give(vm, needed, asked))
    }
}
