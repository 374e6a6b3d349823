//! Decompressing an image into a sparse file.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use volumes::Format;

use super::qemu_img::Image;
use super::{LARGEST_DISK, check_disk_size};
use crate::host::decompress;
use crate::status::Step;

const CHUNK: u64 = 1 << 20;
const ZEROES: [u8; 4096] = [0; 4096];
const TAR_MAGIC_OFFSET: usize = 257;

/// `name` is what the contents would be called.
pub fn unpack(packed: Image, name: &Path, target: &Path, step: &mut Step) -> Result<()> {
    let file = File::create_new(target)?;
    decompress::read(packed.file, step, |contents, step| {
        write_sparsely(contents, name, &file, step)
    })
}

fn write_sparsely(
    mut contents: impl Read,
    name: &Path,
    file: &File,
    step: &mut Step,
) -> Result<()> {
    let (mut chunk, mut len) = (Vec::new(), 0);
    while contents.by_ref().take(CHUNK).read_to_end(&mut chunk).context(decompress::DAMAGED)? != 0 {
        if len == 0 {
            refuse_wrappers(name, &chunk)?;
        }
        for block in chunk.chunks(ZEROES.len()) {
            if !ZEROES.starts_with(block) {
                file.write_all_at(block, len).context("cannot write the unpacked image")?;
            }
            len += block.len() as u64;
        }
        if len > LARGEST_DISK {
            return check_disk_size(len);
        }
        step.show(&format!("{} MiB unpacked", len >> 20));
        chunk.clear();
    }
    Ok(file.set_len(len)?)
}

fn refuse_wrappers(name: &Path, start: &[u8]) -> Result<()> {
    let format = Format::of(name, start);
    ensure!(
        !format.is_compression(),
        "it is compressed twice; unpack it, to get the {format} file"
    );
    let is_tar = start.get(TAR_MAGIC_OFFSET..).is_some_and(|it| it.starts_with(b"ustar"));
    ensure!(
        !is_tar || Format::of_ending(name) == Some(Format::Raw),
        "it is a tar archive; take the disk image out of it with `tar -xf`"
    );
    Ok(())
}
