//! When a VM starts and restarts, and who may choose what it runs.

use std::path::Path;

use ed25519_dalek::VerifyingKey;
use ed25519_dalek::pkcs8::DecodePublicKey;
use vm_config::Restart;

use super::{SharedMemory, System, file, own_guest};
use crate::error::{Source, choices};
use crate::layout::placement::LARGE_PAGE;
use crate::{Error, Spanned};

/// The driver's register holds half of this at the fastest counter that a board has.
const LONGEST_WATCHDOG_SECONDS: u64 = 120;
const DEFAULT_IMAGE_ROOM: u64 = 64 << 20;

#[derive(Clone, Debug)]
pub struct Lifecycle {
    pub watchdog_seconds: Option<u32>,
    /// The file asks for a watchdog, as opposed to leaving the default.
    pub demands_watchdog: bool,
    pub restart: Restart,
    /// Set if it waits for its manager to start it.
    pub no_autostart: Option<Spanned<bool>>,
    /// The guests that it manages, by name.
    pub manages: Vec<Spanned<String>>,
    /// Set if its manager may load images: the room for one.
    pub image_room: Option<Spanned<u64>>,
    pub key: Option<[u8; 32]>,
}

impl Lifecycle {
    pub(super) fn read(
        source: &Source,
        table: &file::Vm,
        is_service: bool,
        folder: Option<&Path>,
    ) -> Result<Self, Error> {
        let watchdog_seconds = match &table.watchdog {
            None => Some(if is_service { 10 } else { 60 }),
            Some(time) if time.get_ref().0.is_zero() => None,
            Some(time) if (2..=LONGEST_WATCHDOG_SECONDS).contains(&time.get_ref().0.as_secs()) => {
                time.get_ref().0.as_secs().try_into().ok()
            }
            Some(time) => {
                return Err(source.at(
                    time,
                    format!(
                        "a watchdog takes from 2 to {LONGEST_WATCHDOG_SECONDS} seconds, or \"off\""
                    ),
                ));
            }
        };
        let unsigned = table.load_unsigned.as_ref().filter(|flag| *flag.get_ref());
        let loading = match (&table.public_key, unsigned, &table.image_room) {
            (Some(_), Some(flag), _) => {
                return Err(source.at(flag, "with `public_key`, only signed images load"));
            }
            (None, None, Some(room)) => {
                return Err(source.at(
                    room,
                    "loading images needs `public_key`, or else `load_unsigned = true`",
                ));
            }
            (key, flag, _) => key.as_ref().map(Spanned::span).or(flag.map(Spanned::span)),
        };
        let room = table
            .image_room
            .as_ref()
            .map_or(DEFAULT_IMAGE_ROOM, |room| room.get_ref().0.next_multiple_of(LARGE_PAGE));
        Ok(Self {
            watchdog_seconds,
            demands_watchdog: table.watchdog.is_some() && watchdog_seconds.is_some(),
            restart: table.restart,
            no_autostart: table.autostart.clone().filter(|flag| !flag.get_ref()),
            manages: table.manages.clone(),
            image_room: loading.map(|span| Spanned::new(span, room)),
            key: table
                .public_key
                .as_ref()
                .map(|path| read_key(source, table, path, folder))
                .transpose()?,
        })
    }
}

fn read_key(
    source: &Source,
    table: &file::Vm,
    path: &Spanned<String>,
    folder: Option<&Path>,
) -> Result<[u8; 32], Error> {
    if table.shared_memory.as_ref().is_some_and(|it| *it.get_ref() == SharedMemory::All) {
        let message =
            "with `shared_memory = \"all\"` the service VM can change what runs, whoever signed it";
        return Err(source.at(path, message));
    }
    let text = own_guest::read_file(source, path, folder)?;
    let key = slots::keys::find(&text, |block| VerifyingKey::from_public_key_pem(block).ok());
    key.map(|key| key.to_bytes()).ok_or_else(|| {
        source.at(path, "it is not an Ed25519 public key in PEM; `make-key` writes one")
    })
}

impl System {
    /// The service VM that manages a guest.
    pub fn manager(&self, guest: usize) -> Option<usize> {
        self.vms.iter().position(|vm| vm.lifecycle.manages.contains(&self.vms[guest].name))
    }

    pub(super) fn check_managers(&self) -> Result<(), Error> {
        let guests =
            || self.vms.iter().filter(|vm| !vm.is_service).map(|vm| vm.name.get_ref().as_str());
        let managed: Vec<_> = self.vms.iter().flat_map(|vm| &vm.lifecycle.manages).collect();
        for (index, &name) in managed.iter().enumerate() {
            if !guests().any(|guest| guest == name.get_ref()) {
                return Err(self.source.at(
                    name,
                    format!("no guest `{name}`; {}", choices(name.get_ref(), guests())),
                ));
            } else if managed[..index].contains(&name) {
                return Err(self.source.at(name, format!("{name} has a manager already")));
            }
        }
        for vm in self.vms.iter().filter(|vm| !managed.contains(&&vm.name)) {
            let Lifecycle { no_autostart, image_room, .. } = &vm.lifecycle;
            if let Some(span) =
                no_autostart.as_ref().map(Spanned::span).or(image_room.as_ref().map(Spanned::span))
            {
                let message =
                    format!("nobody could start {}; add it to a service VM's `manages`", vm.name);
                return Err(self.source.error(Some(span), message));
            }
        }
        Ok(())
    }
}
