//! Native Microkit programs, and the regions that they share with each other and with VMs.

use std::path::Path;

use vm_config::{MAX_REGIONS, PAGE};

use super::own_guest::read_file;
use super::{Schedule, System, file};
use crate::error::choices;
use crate::{Error, Size, Spanned};

const CHANNELS: u8 = 62;
const MAX_REGION: Size = Size(256 << 20);
const DEFAULT_STACK: u64 = 64 << 10;
const MAX_STACK: Size = Size(16 << 20);

#[derive(Clone, Debug)]
pub struct Component {
    pub name: Spanned<String>,
    pub program: Vec<u8>,
    /// What its segments take in memory, zeroed variables included.
    pub loaded_bytes: u64,
    pub core: Spanned<u8>,
    pub schedule: Schedule,
    pub stack_bytes: u64,
    pub log: Option<file::Log>,
    pub regions: Vec<file::Attachment>,
    pub devices: Vec<file::Attachment>,
    /// Each symbol, and the contents of the read-only memory that it points to.
    pub data: Vec<(String, Vec<u8>)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Member {
    Vm(usize),
    Component(usize),
}

#[derive(Clone, Debug)]
pub struct Region {
    pub name: Spanned<String>,
    pub size: u64,
    pub users: [Member; 2],
}

impl System {
    pub(super) fn read_component(
        &self,
        name: Spanned<String>,
        table: file::Component,
        folder: Option<&Path>,
    ) -> Result<Component, Error> {
        self.check_name(&name)?;
        let (source, attachments) = (&self.source, || table.regions.iter().chain(&table.devices));
        let program = read_file(source, &table.program, folder)?;
        let elf = elf::ElfBytes::<elf::endian::LittleEndian>::minimal_parse(&program).ok();
        let segments = elf.iter().flat_map(|elf| elf.segments()).flatten();
        let loaded = segments.filter(|it| it.p_type == elf::abi::PT_LOAD).map(|it| it.p_memsz);
        // More than any board has, and little enough to add up.
        let loaded_bytes = loaded.map(|bytes| bytes.min(1 << 40).next_multiple_of(PAGE)).sum();
        let symbols = elf
            .filter(|elf| elf.ehdr.e_machine == elf::abi::EM_AARCH64)
            .and_then(|elf| elf.symbol_table().ok()?);
        let symbols = symbols.map(|(table, names)| {
            table.iter().filter_map(|it| names.get(it.st_name as usize).ok()).collect::<Vec<_>>()
        });
        let Some(symbols) = symbols.filter(|symbols| symbols.contains(&"microkit_name")) else {
            return Err(source.at(
                &table.program,
                "it is not a Microkit program for AArch64, or has been stripped",
            ));
        };
        // They go into XML.
        let is_plain = |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        let mut wanted = attachments()
            .map(|it| &it.symbol)
            .chain(table.data.keys())
            .chain(table.log.as_ref().map(|log| &log.symbol));
        let mut channels =
            attachments().map(|it| &it.channel).chain(table.log.as_ref().map(|log| &log.channel));
        if let Some(symbol) =
            wanted.find(|it| !is_plain(it.get_ref()) || !symbols.contains(&it.get_ref().as_str()))
        {
            return Err(source.at(
                symbol,
                format!("{} has no variable `{symbol}` to take the address", table.program),
            ));
        } else if let Some(channel) = channels.find(|it| *it.get_ref() >= CHANNELS) {
            return Err(source.at(channel, format!("a channel is below {CHANNELS}")));
        } else if let Some(stack) = table.stack.as_ref().filter(|it| *it.get_ref() > MAX_STACK) {
            return Err(source.at(stack, format!("a stack has at most {MAX_STACK}")));
        }
        let data = table
            .data
            .iter()
            .map(|(symbol, path)| Ok((symbol.to_string(), read_file(source, path, folder)?)));
        Ok(Component {
            core: table.core.unwrap_or(Spanned::new(name.span(), 0)),
            schedule: Schedule::read(source, &table.priority, [&table.budget, &table.period], 1)?,
            stack_bytes: table
                .stack
                .map_or(DEFAULT_STACK, |size| size.get_ref().0.next_multiple_of(PAGE)),
            data: data.collect::<Result<_, Error>>()?,
            log: table.log,
            regions: table.regions,
            devices: table.devices,
            program,
            loaded_bytes,
            name,
        })
    }

    /// Each mention of a region, and whose it is.
    fn region_users(&self) -> impl Iterator<Item = (&Spanned<String>, Member)> {
        let vms =
            self.vms.iter().enumerate().flat_map(|(index, vm)| {
                vm.regions.iter().map(move |name| (name, Member::Vm(index)))
            });
        let components = self.components.iter().enumerate();
        vms.chain(components.flat_map(|(index, it)| {
            it.regions.iter().map(move |region| (&region.name, Member::Component(index)))
        }))
    }

    pub(super) fn read_regions(
        &self,
        tables: Vec<(Spanned<String>, file::Region)>,
    ) -> Result<Vec<Region>, Error> {
        let names = || tables.iter().map(|(name, _)| name.get_ref().as_str());
        if let Some((name, _)) =
            self.region_users().find(|(name, _)| !names().any(|known| known == name.get_ref()))
        {
            return Err(self
                .source
                .at(name, format!("no region `{name}`; {}", choices(name.get_ref(), names()))));
        } else if let Some((name, _)) = tables.get(MAX_REGIONS) {
            return Err(self
                .source
                .at(name, format!("a system has at most {MAX_REGIONS} regions")));
        }
        let read = |(name, table): &(Spanned<String>, file::Region)| {
            self.check_spelling(name)?;
            let users: Vec<Member> = self
                .region_users()
                .filter(|(used, _)| *used == name)
                .map(|(_, user)| user)
                .collect();
            match users[..] {
                _ if *table.size.get_ref() > MAX_REGION => {
                    Err(self.source.at(&table.size, format!("a region has at most {MAX_REGION}")))
                }
                [a, b] if a != b => Ok(Region {
                    name: name.clone(),
                    size: table.size.get_ref().0.next_multiple_of(PAGE),
                    users: [a, b],
                }),
                _ => Err(self
                    .source
                    .at(name, "exactly two VMs or components must list this in their `regions`")),
            }
        };
        tables.iter().map(read).collect()
    }
}
