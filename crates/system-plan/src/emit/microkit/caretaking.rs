//! The memory through which the caretaker gets every log, and tells each VM the time.
//!
//! It is uncached, because that is how Linux maps `/dev/mem` outside its own RAM.

use console_wire::Records;
use vm_control::Notice;

use super::{Builder, Map, Permissions, Region, port_names};

impl Builder<'_> {
    pub(super) fn logbook(&self) -> Region {
        let size = port_names(self.layout).len() as u64 * Records::SIZE;
        Region { cached: false, ..Region::memory("logbook".into(), size) }
    }

    pub(super) fn notice(&self, vm: usize) -> Region {
        let name = format!("notice-{}", self.layout.name(vm));
        Region { cached: false, ..Region::memory(name, Notice::SIZE) }
    }

    /// What the VM itself sees of that.
    pub(super) fn map_caretaking(&mut self, vm: usize) -> Vec<Map> {
        let config = &self.layout.vms[vm].config;
        let mut maps = Vec::new();
        if config.awaits_notice {
            maps.push(self.map(self.notice(vm), config.map.notice().0, Permissions::Read));
        } else if self.layout.system.is_caretaker(vm) {
            maps.push(self.map(self.logbook(), config.map.logbook().0, Permissions::Write));
            for reader in 0..self.layout.vms.len() {
                let address = config.map.notices().0 + reader as u64 * Notice::SIZE;
                maps.push(self.map(self.notice(reader), address, Permissions::Write));
            }
        }
        maps
    }
}
