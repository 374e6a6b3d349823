//! The *caretaker* is the service VM that controls the board, and keeps its logs and its time.

use std::num::NonZeroU16;
use std::ops::Range;

use super::{System, file};
use crate::{Error, Spanned};

#[derive(Clone, Debug)]
pub struct Caretaker {
    /// The service VM that has the board's disk.
    pub vm: Spanned<usize>,
    pub time_servers: Vec<String>,
}

impl System {
    /// `update` is the place of `[update]`, if the file has that.
    pub(super) fn read_caretaker(
        &self,
        services: &[(Spanned<String>, file::Vm)],
        update: Option<Range<usize>>,
    ) -> Result<Option<Caretaker>, Error> {
        let (source, with_disk) = (&self.source, self.storage_service());
        let mut caretaker = None;
        for (index, (name, table)) in services.iter().enumerate() {
            let implied = update.clone().filter(|_| with_disk == Some(index));
            let asked = match &table.controls_board {
                Some(flag) if !flag.get_ref() && implied.is_some() => {
                    let message =
                        "with [update], the service VM that has `storage` controls the board";
                    return Err(source.at(flag, message));
                }
                Some(flag) if *flag.get_ref() && with_disk != Some(index) => {
                    let message =
                        "this service VM needs \"storage\" in its `passthrough`, for the logs";
                    return Err(source.at(flag, message));
                }
                flag => flag.as_ref().filter(|flag| *flag.get_ref()).map(Spanned::span),
            };
            if let Some(span) = asked.or(implied) {
                if table.standalone {
                    return Err(source.at(name, "the board's caretaker cannot be `standalone`"));
                }
                let time_servers = table.ntp.iter().map(|it| self.read_time_server(it));
                let time_servers = time_servers.collect::<Result<_, _>>()?;
                caretaker = Some(Caretaker { vm: Spanned::new(span, index), time_servers });
            } else if let Some(server) = table.ntp.first() {
                let message = "`ntp` sets every VM's clock, so it is for the service VM that has \
                               `storage`, and needs [update] or `controls_board = true`";
                return Err(source.at(server, message));
            } else if let Some(key) = table.ssh_keys.first().filter(|_| table.manages.is_empty()) {
                let message = "`ssh_keys` lead to trestlectl, which needs `manages` or \
                               `controls_board`, or else [update] and `storage`";
                return Err(source.at(key, message));
            }
        }
        Ok(caretaker)
    }

    fn read_time_server(&self, server: &Spanned<String>) -> Result<String, Error> {
        let text = server.get_ref().trim();
        let (host, port) = text.split_once(':').unwrap_or((text, "123"));
        let is_plain = |letter: char| letter.is_ascii_alphanumeric() || ".-".contains(letter);
        let is_named =
            !host.is_empty() && host.chars().all(is_plain) && port.parse::<NonZeroU16>().is_ok();
        if is_named {
            return Ok(text.into());
        }
        Err(self
            .source
            .at(server, "write a time server as a name or an IPv4 address, with any `:PORT`"))
    }

    pub fn is_caretaker(&self, vm: usize) -> bool {
        self.caretaker.as_ref().is_some_and(|caretaker| *caretaker.vm.get_ref() == vm)
    }

    /// Whether the VM takes its time and its identity from the caretaker.
    pub fn follows_caretaker(&self, vm: usize) -> bool {
        self.caretaker.is_some() && !self.is_caretaker(vm) && !self.vms[vm].is_standalone
    }
}
