//! What the user brings: a kernel and initrd, or files for the built-in Linux.

use std::collections::BTreeMap;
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
        let mut kernel = read_file(source, kernel_path, folder)?;
        if kernel.starts_with(&GZIP_MAGIC) {
            kernel = read_bounded(MultiGzDecoder::new(kernel.as_slice()))
                .map_err(|error| source.at(kernel_path, format!("cannot unpack it: {error}")))?;
        }
        let initrd =
            table.initrd.as_ref().map_or(Ok(Vec::new()), |path| read_file(source, path, folder))?;
        let ram = Range { base: 0, size: memory.0 };
        BootLayout::new(ram, &kernel, kernel.len() as u64, initrd.len() as u64)
            .map_err(|error| source.at(kernel_path, error))?;
        Ok(Some(Self { kernel, initrd }))
    }
}

/// The contents of `files`, by their paths in the VM.
pub(super) fn read_files(
    source: &Source,
    table: &file::Vm,
    folder: Option<&Path>,
) -> Result<BTreeMap<String, Vec<u8>>, Error> {
    let files = table.files.iter().map(|(target, path)| {
        let is_name = |part: &str| !["", ".", ".."].contains(&part) && !part.contains('\0');
        let inside = target.get_ref().strip_prefix('/').filter(|rest| rest.split('/').all(is_name));
        let inside =
            inside.ok_or_else(|| source.at(target, "write a file's full path in the VM"))?;
        if ["dev/", "proc/", "run/", "sys/", "tmp/"].iter().any(|folder| inside.starts_with(folder))
        {
            return Err(
                source.at(target, "a file there would be hidden by what is mounted at boot")
            );
        }
        // These are links, which a folder of the same name would hide.
        let is_merged = ["bin/", "lib/", "sbin/"].iter().any(|folder| inside.starts_with(folder));
        Ok((
            format!("{}/{inside}", if is_merged { "/usr" } else { "" }),
            read_file(source, path, folder)?,
        ))
    });
    files.collect()
}

fn read_file(
    source: &Source,
    path: &Spanned<String>,
    folder: Option<&Path>,
) -> Result<Vec<u8>, Error> {
    let file = folder.unwrap_or(Path::new("")).join(path.get_ref());
    let bytes = File::open(&file).and_then(read_bounded);
    bytes.map_err(|error| source.at(path, format!("cannot read {}: {error}", file.display())))
}

fn read_bounded(reader: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if reader.take(MAX_BYTES.0 + 1).read_to_end(&mut bytes)? as u64 > MAX_BYTES.0 {
        return Err(io::Error::other(format!("it is larger than {MAX_BYTES}")));
    }
    Ok(bytes)
}
