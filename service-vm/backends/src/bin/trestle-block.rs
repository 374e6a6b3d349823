use std::convert::Infallible;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use backends::{Block, Image, Scsi, SectorSize, Serial, serve};
use clap::{Parser, value_parser};

/// A vhost-user disk backend for a raw image.
#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    options: backends::Options,
    /// The raw image or block device
    #[arg(long, value_name = "PATH")]
    image: PathBuf,
    /// How many request queues to offer
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..=32))]
    queues: u16,
    /// Refuse writes, and let other readers share the image
    #[arg(long)]
    read_only: bool,
    /// The size of the sectors that the guest sees, in bytes
    #[arg(long, value_name = "N", value_enum, default_value_t)]
    sector_size: SectorSize,
    /// The serial number that the guest sees, of at most 20 letters
    #[arg(long, value_name = "TEXT")]
    serial: Option<Serial>,
    /// Never free a discarded part's blocks, for a medium that gains nothing by it
    #[arg(long)]
    keep_blocks: bool,
    /// Transfer through the sel4-virt module, which is faster but needs its windows
    #[arg(long)]
    unpinned: bool,
    /// Serve virtio-scsi, with one request queue, in place of virtio-blk
    #[arg(long)]
    scsi: bool,
}

fn main() -> anyhow::Result<Infallible> {
    let arguments = Arguments::parse();
    ensure!(!arguments.scsi || arguments.queues == 1, "--scsi has one request queue");
    let image = Image::open(&arguments.image, arguments.read_only)
        .with_context(|| format!("cannot use {}", arguments.image.display()))?
        .with_serial(arguments.serial.unwrap_or_default())
        .keeping_blocks(arguments.keep_blocks)
        .with_sector_size(arguments.sector_size);
    let image = if arguments.unpinned { image.without_pinning()? } else { image };
    if arguments.scsi {
        return serve(Scsi::new(image)?, &arguments.options);
    }
    let block = Block::new(image, arguments.queues).context("cannot set up io_uring")?;
    serve(block, &arguments.options)
}
