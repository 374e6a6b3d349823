//! Decompressing an image into a sparse file.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result, bail, ensure};
use volumes::Format;

use super::qemu_img::Image;
use super::{LARGEST_DISK, check_disk_size};
use crate::host::process::Background;
use crate::host::tools::{self, GZIP, XZ, ZSTD};
use crate::status::Step;

const CHUNK: u64 = 1 << 20;
const ZEROES: [u8; 4096] = [0; 4096];
const TAR_MAGIC_OFFSET: usize = 257;

/// `name` is what the contents would be called.
pub fn unpack(packed: Image, name: &Path, target: &Path, step: &mut Step) -> Result<()> {
    let (tool, options) = match packed.format {
        Format::Xz => (XZ, &["--threads=0"][..]),
        Format::Gzip => (GZIP, &[][..]),
        Format::Zstd => (ZSTD, &["--long=31"][..]),
        format => bail!("it is a {format} file; unpack it"),
    };
    let mut command = tools::on_need(tool, step)?;
    command.args(["--decompress", "--stdout"]).args(options);
    command.stdin(packed.file).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = Background(command.spawn().with_context(|| format!("cannot run {}", tool.0))?);
    let contents = child.0.stdout.take().expect("it is piped");
    write_sparsely(contents, name, &File::create_new(target)?, step)?;
    let errors = std::io::read_to_string(child.0.stderr.take().expect("it is piped"))?;
    ensure!(child.0.wait()?.success(), "it is damaged or cut short ({})", errors.trim());
    Ok(())
}

fn write_sparsely(
    mut contents: impl Read,
    name: &Path,
    file: &File,
    step: &mut Step,
) -> Result<()> {
    let (mut chunk, mut len) = (Vec::new(), 0);
    while contents.by_ref().take(CHUNK).read_to_end(&mut chunk)? != 0 {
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
