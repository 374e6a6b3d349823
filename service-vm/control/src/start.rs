//! Filling a guest's slot.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use service_manifest::{DEFAULT_CMDLINE, IMAGE_DIRECTORY, Size};
use vm_control::signature::MAGIC;
use vm_control::{Order, Verb};

use crate::board::Bundles;
use crate::guest::{Guest, order};

#[derive(clap::Args)]
pub struct Arguments {
    pub guest: String,
    /// An uncompressed arm64 Image. A relative path is in /data/images
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,
    #[arg(long, value_name = "FILE", requires = "kernel")]
    initrd: Option<PathBuf>,
    #[arg(long, value_name = "TEXT", requires = "kernel", default_value = DEFAULT_CMDLINE)]
    cmdline: String,
    /// From `trestle sign`, for these three
    #[arg(long, value_name = "FILE", requires = "kernel")]
    signature: Option<PathBuf>,
    /// [default: the slot's]
    #[arg(long, value_name = "SIZE")]
    memory: Option<Size>,
    /// [default: the slot's]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..))]
    vcpus: Option<u32>,
    /// Which of the slot's devices it gets, counting from 0 [default: all]
    #[arg(long, value_name = "NUMBER,...", value_delimiter = ',', num_args = 0..=1)]
    devices: Option<Vec<usize>>,
}

fn open(path: &Path) -> Result<File> {
    let path = Path::new(IMAGE_DIRECTORY).join(path);
    File::open(&path).with_context(|| format!("cannot open {}", path.display()))
}

fn read_signature(path: &Path) -> Result<[u8; 64]> {
    let path = Path::new(IMAGE_DIRECTORY).join(path);
    let bytes = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
    let signature = bytes.strip_prefix(MAGIC).and_then(|rest| rest.try_into().ok());
    signature.with_context(|| format!("{} is not a signature from `trestle sign`", path.display()))
}

impl Arguments {
    pub fn run(self, bundles: Option<Bundles>) -> Result<Guest> {
        let guest = Guest::named(&self.guest)?;
        let count = guest.0.devices.len();
        let devices = self.devices.unwrap_or_else(|| (0..count).collect());
        ensure!(
            devices.iter().all(|&number| number < count),
            "{} has {count} devices, counting from 0",
            self.guest
        );
        let start = Order {
            memory_mebibytes: self
                .memory
                .map_or(0, |size| size.0.div_ceil(2 << 20) * 2)
                .try_into()?,
            vcpus: self.vcpus.unwrap_or(0),
            absent_devices: (0..count)
                .filter(|number| !devices.contains(number))
                .map(|number| 1 << number)
                .sum(),
            signature: self.signature.as_deref().map_or(Ok([0; _]), read_signature)?,
            ..order(if self.kernel.is_some() { Verb::StartLoaded } else { Verb::Start })
        };
        match (&self.kernel, bundles) {
            (None, None) => _ = guest.connect()?.order(start)?,
            (None, Some(bundles)) => bundles.start(start)?,
            (Some(kernel), _) => {
                let initrd: Box<dyn Read> = match &self.initrd {
                    Some(file) => Box::new(open(file)?),
                    None => Box::new(io::empty()),
                };
                let parts: [Box<dyn Read>; _] =
                    [Box::new(open(kernel)?), initrd, Box::new(self.cmdline.as_bytes())];
                guest.load_and_start(parts, start)?
            }
        }
        Ok(guest)
    }
}
