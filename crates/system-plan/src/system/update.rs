//! `[update]`: the key and the version of a system that can replace itself.

use std::ops::RangeInclusive;
use std::path::Path;

use super::{System, file, own_guest};
use crate::{Error, Spanned};

const DEFAULT_TRIAL_SECONDS: u64 = 300;
/// Every VM has to stay ready for 10 s of it.
const TRIAL_SECONDS: RangeInclusive<u64> = 20..=24 * 60 * 60;

#[derive(Clone, Debug)]
pub struct Update {
    /// The text of the key's file, and the place that names it.
    pub public_key: Spanned<String>,
    pub version: u64,
    pub trial_seconds: u64,
}

impl System {
    pub(super) fn read_update(
        &self,
        table: &Spanned<file::Update>,
        folder: Option<&Path>,
    ) -> Result<Update, Error> {
        let (source, file::Update { public_key, version, confirm_within }) =
            (&self.source, table.get_ref());
        if self.has_boot_prompt {
            let message =
                "U-Boot's prompt would be a way past the signature; remove `prompt` from [boot]";
            return Err(source.at(table, message));
        }
        self.check_updatable()?;
        self.storage_service().ok_or_else(|| {
            source.at(table, "updates need a service VM with \"storage\" in its `passthrough`")
        })?;
        let key = own_guest::read_file(source, public_key, folder)?;
        slots::keys::public(&key).map_err(|error| source.at(public_key, error.to_string()))?;
        if memchr::memmem::find(&key, b"PRIVATE KEY").is_some() {
            return Err(
                source.at(public_key, "it has a private key too, which every board would get")
            );
        }
        let seconds = |time: &Spanned<super::time::Time>| time.get_ref().0.as_secs();
        if let Some(time) =
            confirm_within.as_ref().filter(|it| !TRIAL_SECONDS.contains(&seconds(it)))
        {
            return Err(source.at(time, "`confirm_within` is from 20 seconds to a day"));
        }
        Ok(Update {
            public_key: Spanned::new(public_key.span(), String::from_utf8_lossy(&key).into()),
            version: *version,
            trial_seconds: confirm_within.as_ref().map_or(DEFAULT_TRIAL_SECONDS, seconds),
        })
    }

    /// Fails, with the reason, unless a bundle can update this guest alone.
    pub fn check_takes_bundles(&self, guest: usize) -> Result<(), String> {
        let (vm, name) = (&self.vms[guest], &self.vms[guest].name);
        if self.update.is_none() {
            Err(format!("{} has no [update] table", self.name()))
        } else if vm.is_service {
            Err(format!("{name} is a service VM, which is updated with the whole system"))
        } else if !self.manager(guest).is_some_and(|manager| self.is_caretaker(manager)) {
            Err(format!("the service VM that has `storage` needs {name} in its `manages`"))
        } else if vm.lifecycle.key.is_none() {
            Err(format!("{name} needs a `public_key`, with which its VMM checks a bundle"))
        } else {
            Ok(())
        }
    }

    fn check_updatable(&self) -> Result<(), Error> {
        let renamed = self.volume_uses().find_map(|(_, used)| used.renamed_from.as_ref());
        renamed.map_or(Ok(()), |name| {
            Err(self
                .source
                .at(name, "with [update], a roll-back would not find this data under its old name"))
        })
    }
}
