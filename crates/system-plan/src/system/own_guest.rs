//! A kernel and an initrd that the user brings.

mod kernel;

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use vm_config::GuestAddress;

use vm_config::{BootLayout, GuestRange};

use super::{SharedMemory, file};
use crate::error::Source;
use crate::{Error, Size, Spanned};

pub(super) const MAX_BYTES: Size = Size(256 << 20);

#[derive(Clone)]
pub struct OwnGuest {
    /// Unpacked, and with an arm64 `Image` header.
    pub kernel: Vec<u8>,
    pub initrd: Vec<u8>,
    pub is_u_boot: bool,
}

impl std::fmt::Debug for OwnGuest {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("OwnGuest").finish_non_exhaustive()
    }
}

impl OwnGuest {
    /// The flash from which U-Boot reads its saved environment. Finding none, it uses its default.
    pub(crate) const U_BOOT_ENVIRONMENT: GuestRange =
        GuestRange { base: GuestAddress(0x400_0000), size: 0x4_0000 };

    pub(super) fn read(
        source: &Source,
        table: &file::Vm,
        memory: Size,
        folder: Option<&Path>,
    ) -> Result<Option<Self>, Error> {
        let Some(kernel_path) = &table.kernel else {
            let stray = table.initrd.as_ref();
            return stray
                .map_or(Ok(None), |initrd| Err(source.at(initrd, "`initrd` needs `kernel`")));
        };
        if let Some(package) = table.packages.iter().chain(table.files.keys()).next() {
            return Err(source.at(
                package,
                "`packages` and `files` are for the built-in guest, not for a `kernel`",
            ));
        }
        if table.shared_memory.is_none() && !table.device.is_empty() {
            let message = "a guest with its own kernel must set `shared_memory`: \"all\" works with \
                           any kernel, and \"window\" needs CONFIG_DMA_RESTRICTED_POOL";
            return Err(source.at(kernel_path, message));
        }
        let kernel = kernel::Kernel::from_file(read_file(source, kernel_path, folder)?)
            .map_err(|problem| source.at(kernel_path, problem))?;
        check_suits(source, table, &kernel)?;
        let kernel::Kernel { image: kernel, is_u_boot } = kernel;
        let initrd =
            table.initrd.as_ref().map_or(Ok(Vec::new()), |path| read_file(source, path, folder))?;
        let ram = GuestRange { base: GuestAddress(0), size: memory.0 };
        BootLayout::new(ram, &kernel, kernel.len() as u64, initrd.len() as u64)
            .map_err(|error| source.at(kernel_path, error))?;
        Ok(Some(Self { kernel, initrd, is_u_boot }))
    }
}

/// Refuses what would only hang at boot.
fn check_suits(source: &Source, table: &file::Vm, kernel: &kernel::Kernel) -> Result<(), Error> {
    if let Some(sharing) = table.shared_memory.as_ref().filter(|_| !table.device.is_empty())
        && *sharing.get_ref() == SharedMemory::Window
        && let Some(reason) = kernel.why_no_window()
    {
        return Err(source.at(sharing, format!("{reason}; set shared_memory = \"all\"")));
    }
    match (kernel.is_u_boot, &table.initrd, table.passthrough.first()) {
        (true, Some(initrd), _) => {
            Err(source.at(initrd, "U-Boot takes no `initrd`; it loads one from a disk"))
        }
        (true, _, Some(device)) => Err(source.at(
            device,
            "U-Boot needs QEMU's memory map, which a guest with a real device does not have",
        )),
        _ => Ok(()),
    }
}

pub(super) fn read_file(
    source: &Source,
    path: &Spanned<String>,
    folder: Option<&Path>,
) -> Result<Vec<u8>, Error> {
    let file = folder.unwrap_or(Path::new("")).join(path.get_ref());
    let bytes = File::open(&file).and_then(read_bounded);
    bytes.map_err(|error| source.at(path, format!("cannot read {}: {error}", file.display())))
}

pub(super) fn read_bounded(reader: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if reader.take(MAX_BYTES.0 + 1).read_to_end(&mut bytes)? as u64 > MAX_BYTES.0 {
        return Err(io::Error::other(format!("it is larger than {MAX_BYTES}")));
    }
    Ok(bytes)
}
