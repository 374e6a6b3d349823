//! Converting an image with qemu-img, which is never left to guess a format.

use std::fs::File;
use std::io::Seek;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use volumes::{Format, qcow2};

use super::check_disk_size;
use super::other_files::names_other_files;
use crate::host::process::CommandOutcome;
use crate::host::tools::{self, QEMU_IMG};
use crate::status::Step;

/// qemu-img gets the very file that was inspected, and no name to read options or a protocol in.
const INPUT: &str = "/dev/stdin";
/// By default a VHD's size may be rounded down to whole cylinders.
const VHD_INPUT: &str =
    r#"json:{"force_size_calc":"current_size","file":{"driver":"file","filename":"/dev/stdin"}}"#;
/// The status of `qemu-img check` for an image that wastes room, and is sound.
const ONLY_LEAKS: i32 = 3;
const DAMAGED: &str = "it is damaged or cut short";

pub struct Image {
    pub file: File,
    pub format: Format,
    /// For messages.
    pub name: PathBuf,
}

#[derive(Deserialize)]
struct Info {
    #[serde(rename = "virtual-size")]
    size: u64,
}

/// A line of `qemu-img map`.
#[derive(Deserialize)]
struct Extent {
    length: u64,
    data: bool,
    offset: Option<u64>,
}

impl Image {
    /// Makes `target`, a sparse image of the same disk.
    pub fn convert(&self, format: Format, target: &Path, step: &mut Step) -> Result<()> {
        self.check_header()?;
        let size = self.query::<Info>("info", step)?.size;
        check_disk_size(size)?;
        self.check_tables(step)?;
        let mut convert = self.command("convert", step)?;
        convert.args(["-O", driver(format)?]);
        if format == Format::Vhd {
            convert.args(["-o", "force_size=on"]);
        }
        let converted = convert.arg(std::path::absolute(target)?).run_in(step);
        converted.with_context(|| format!("cannot convert it from {} to {format}", self.format))?;
        let made = Self { file: File::open(target)?, format, name: target.into() };
        let made_size = made.query::<Info>("info", step)?.size;
        ensure!(made_size == size, "as {format}, its {size} bytes would become {made_size}");
        Ok(())
    }

    fn check_header(&self) -> Result<()> {
        if names_other_files(&self.file, self.format).context(DAMAGED)? {
            let name = self.quoted_name()?;
            let flatten = match self.format {
                Format::Vhd | Format::Vdi => {
                    format!("VBoxManage clonemedium {name} flat.raw --format RAW")
                }
                Format::Vhdx => format!("Convert-VHD {name} flat.vhdx -VHDType Dynamic"),
                format => {
                    format!("qemu-img convert -f {} -O qcow2 {name} flat.qcow2", driver(format)?)
                }
            };
            bail!(
                "part of the disk is in other files; if you trust it, flatten it with `{flatten}`"
            );
        }
        if self.format == Format::Qcow2 {
            (&self.file).rewind()?;
            qcow2::disk_size(&self.file)?;
        }
        Ok(())
    }

    /// qemu-img reads whatever is past the end of a file as zeroes, without a word.
    fn check_tables(&self, step: &Step) -> Result<()> {
        if self.format == Format::Raw {
            return Ok(());
        }
        if matches!(self.format, Format::Qcow2 | Format::Vdi) {
            let status = self.command("check", step)?.output()?.status;
            let is_sound = matches!(status.code(), Some(0 | ONLY_LEAKS));
            ensure!(is_sound, "{DAMAGED}; `qemu-img check {}` says how", self.quoted_name()?);
        }
        let (extents, len) = (self.query::<Vec<Extent>>("map", step)?, self.file.metadata()?.len());
        let mut ends =
            extents.iter().filter(|it| it.data).filter_map(|it| Some(it.offset? + it.length));
        ensure!(ends.all(|end| end <= len), "{DAMAGED}: some of its data is past its end");
        Ok(())
    }

    fn query<T: DeserializeOwned>(&self, verb: &str, step: &Step) -> Result<T> {
        let answer = self.command(verb, step)?.arg("--output=json").read();
        let answer = answer
            .with_context(|| format!("it is not a {} image that can be read", self.format))?;
        Ok(serde_json::from_str(&answer)?)
    }

    fn command(&self, verb: &str, step: &Step) -> Result<Command> {
        let mut command = tools::on_need(QEMU_IMG, step)?;
        let input = if self.format == Format::Vhd { VHD_INPUT } else { INPUT };
        command.args([verb, "-f", driver(self.format)?, input]).stdin(self.file.try_clone()?);
        // Options follow the input.
        command.env_remove("POSIXLY_CORRECT");
        Ok(command)
    }

    fn quoted_name(&self) -> Result<String> {
        Ok(shlex::try_quote(&std::path::absolute(&self.name)?.to_string_lossy())?.into_owned())
    }
}

fn driver(format: Format) -> Result<&'static str> {
    Ok(match format {
        Format::Raw => "raw",
        Format::Qcow2 => "qcow2",
        Format::Vmdk => "vmdk",
        Format::Vhdx => "vhdx",
        Format::Vhd => "vpc",
        Format::Vdi => "vdi",
        _ => bail!("{format} is not a format of disk images"),
    })
}
