//! A Microkit system description, and its XML. Every name in it is made of checked VM names and
//! numbers, so none needs escaping.

use std::fmt;

use vm_config::PhysicalAddress;
use vm_config::{PhysicalRange, Trigger};

#[derive(Debug, Default)]
pub struct Description {
    pub regions: Vec<Region>,
    pub pds: Vec<Pd>,
    pub channels: Vec<Channel>,
    /// Small files that regions are filled from, by name.
    pub files: Vec<(String, Vec<u8>)>,
}

#[derive(Debug)]
pub struct Region {
    pub name: String,
    pub size: u64,
    pub physical: Option<PhysicalAddress>,
    pub file: Option<String>,
    /// A property of the region and not of a mapping, so that no two mappings can differ.
    pub cached: bool,
}

impl Region {
    pub(super) fn memory(name: String, size: u64) -> Self {
        Self { name, size, physical: None, file: None, cached: true }
    }

    pub fn file(name: &str, size: u64) -> Self {
        Self { file: Some(name.into()), ..Self::memory(format!("file-{name}"), size) }
    }

    pub(super) fn device(range: PhysicalRange) -> Self {
        let region = Self::memory(format!("device-{:x}", range.base), range.size);
        Self { cached: false, ..region.at(range.base) }
    }

    pub(super) fn at(self, physical: PhysicalAddress) -> Self {
        Self { physical: Some(physical), ..self }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Permissions {
    Read,
    Execute,
    Write,
    WriteExecute,
}

#[derive(Debug)]
pub struct Map {
    /// An index into [`Description::regions`].
    pub region: usize,
    pub address: u64,
    pub permissions: Permissions,
    /// The variable in the program that gets the address.
    pub symbol: Option<String>,
}

#[derive(Debug)]
pub struct Irq {
    pub number: u32,
    pub trigger: Trigger,
    pub channel: usize,
}

#[derive(Debug)]
pub struct Pd {
    pub name: String,
    pub program: String,
    /// The PD that receives its faults, if that is not Microkit's monitor. Its children count from 0.
    pub parent: Option<String>,
    pub stack_bytes: u64,
    /// Without it, seL4 leaves a guest's floating-point registers in place.
    pub uses_floating_point: bool,
    pub priority: u8,
    pub core: u8,
    pub budget: u32,
    pub period: u32,
    pub maps: Vec<Map>,
    pub irqs: Vec<Irq>,
    pub vm: Option<Vm>,
}

#[derive(Debug)]
pub struct Vm {
    pub name: String,
    pub priority: u8,
    pub budget: u32,
    pub period: u32,
    /// The number and the core of each.
    pub vcpus: Vec<(usize, u8)>,
    pub maps: Vec<Map>,
}

/// It carries only signals. A channel for calls would let the caller receive others' calls too.
#[derive(Debug)]
pub struct Channel {
    /// Each PD's name, and its number for the channel.
    pub ends: [(String, usize); 2],
}

impl fmt::Display for Description {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "<?xml version='1.0' encoding='UTF-8'?>\n<system>")?;
        for Region { name, size, physical, file, .. } in &self.regions {
            write!(f, "  <memory_region name='{name}' size='{size:#x}'")?;
            physical.map_or(Ok(()), |address| write!(f, " phys_addr='{address:#x}'"))?;
            file.as_ref().map_or(Ok(()), |file| write!(f, " prefill_path='{file}'"))?;
            writeln!(f, "/>")?;
        }
        self.pds.iter().filter(|pd| pd.parent.is_none()).try_for_each(|pd| self.write_pd(f, pd))?;
        for Channel { ends: [(a, a_id), (b, b_id)] } in &self.channels {
            let first = format!("<end pd='{a}' id='{a_id}'/>");
            writeln!(f, "  <channel>{first}<end pd='{b}' id='{b_id}'/></channel>")?;
        }
        writeln!(f, "</system>")
    }
}

impl Description {
    fn write_pd(&self, f: &mut fmt::Formatter, pd: &Pd) -> fmt::Result {
        let Pd {
            name,
            program,
            priority,
            core,
            budget,
            period,
            stack_bytes,
            uses_floating_point,
            ..
        } = pd;
        let siblings = self.pds.iter().filter(|other| other.parent == pd.parent);
        let elders = siblings.take_while(|other| other.name != *name).count();
        let id = if pd.parent.is_some() { format!(" id='{elders}'") } else { String::new() };
        let rest = format!(
            "cpu='{core}' stack_size='{stack_bytes:#x}' fpu='{uses_floating_point}' budget='{budget}' period='{period}'{id}"
        );
        writeln!(f, "  <protection_domain name='{name}' priority='{priority}' {rest}>")?;
        writeln!(f, "    <program_image path='{program}'/>")?;
        self.write_maps(f, "    ", &pd.maps)?;
        for Irq { number, trigger, channel } in &pd.irqs {
            let trigger = if *trigger == Trigger::Edge { "edge" } else { "level" };
            writeln!(f, "    <irq irq='{number}' id='{channel}' trigger='{trigger}'/>")?;
        }
        if let Some(Vm { name, priority, budget, period, vcpus, maps }) = &pd.vm {
            let schedule = format!("priority='{priority}' budget='{budget}' period='{period}'");
            writeln!(f, "    <virtual_machine name='{name}' {schedule}>")?;
            vcpus
                .iter()
                .try_for_each(|(id, core)| writeln!(f, "      <vcpu id='{id}' cpu='{core}'/>"))?;
            self.write_maps(f, "      ", maps)?;
            writeln!(f, "    </virtual_machine>")?;
        }
        let mut children = self.pds.iter().filter(|other| other.parent.as_ref() == Some(name));
        children.try_for_each(|child| self.write_pd(f, child))?;
        writeln!(f, "  </protection_domain>")
    }

    fn write_maps(&self, f: &mut fmt::Formatter, indent: &str, maps: &[Map]) -> fmt::Result {
        maps.iter().try_for_each(|Map { region, address, permissions, symbol }| {
            let symbol = symbol.as_ref().map(|name| format!(" setvar_vaddr='{name}'"));
            let symbol = symbol.unwrap_or_default();
            let Region { name, cached, .. } = &self.regions[*region];
            let perms = match permissions {
                Permissions::Read => "r",
Permissions::Execute => "rx",
                Permissions::Write => "rw",
                Permissions::WriteExecute => "rwx",
            };
            writeln!(
                f,
                "{indent}<map mr='{name}' vaddr='{address:#x}' perms='{perms}' cached='{cached}'{symbol}/>"
            )
        })
    }
}
