//! A kernel and initrd that the user brings.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use flate2::read::MultiGzDecoder;
use toml::Spanned;
use vm_config::{BootLayout, Range};

use super::file;
use crate::error::Source;
use crate::{Error, Size};

const MAX_BYTES: Size = Size(256 << 20);
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

#[derive(Clone)]
pub struct OwnGuest {
    pub kernel: Vec<u8>,
    pub initrd: Vec<u8>,
}

impl std::fmt::Debug for OwnGuest {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("OwnGuest").finish_non_exhaustive()
    }
}

impl OwnGuest {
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
        if let Some(package) = table.packages.first() {
            return Err(
                source.at(package, "`packages` is for the built-in guest, not for a `kernel`")
            );
        }
        if table.shared_memory.is_none() && !table.device.is_empty() {
            let message = "a guest with its own kernel must set `shared_memory`: \"all\" works with \
                           any kernel, and \"window\" needs CONFIG_DMA_RESTRICTED_POOL";
            return Err(source.at(kernel_path, message));
        }
        let read = |path: &Spanned<String>, decode: fn(Vec<u8>) -> io::Result<Vec<u8>>| {
            let file = folder.unwrap_or(Path::new("")).join(path.get_ref());
            let bytes = File::open(&file).and_then(read_bounded).and_then(decode);
            bytes.map_err(|error| {
                source.at(path, format!("cannot read {}: {error}", file.display()))
            })
        };
        let kernel = read(kernel_path, |bytes| match bytes.starts_with(&GZIP_MAGIC) {
            true => read_bounded(MultiGzDecoder::new(bytes.as_slice())),
            false => Ok(bytes),
        })?;
        let initrd = table.initrd.as_ref().map_or(Ok(Vec::new()), |path| read(path, Ok))?;
        let ram = Range { base: 0, size: memory.0 };
        BootLayout::new(ram, &kernel, kernel.len() as u64, initrd.len() as u64)
            .map_err(|error| source.at(kernel_path, error))?;
        Ok(Some(Self { kernel, initrd }))
    }
}

fn read_bounded(reader: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if reader.take(MAX_BYTES.0 + 1).read_to_end(&mut bytes)? as u64 > MAX_BYTES.0 {
        return Err(io::Error::other(format!("it is larger than {MAX_BYTES}")));
    }
    Ok(bytes)
}
