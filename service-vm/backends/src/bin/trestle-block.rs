use std::convert::Infallible;
use std::path::PathBuf;

use anyhow::Context;
use backends::{Block, Image, serve};
use clap::{Parser, value_parser};

/// A vhost-user block backend for a raw image.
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
}

fn main() -> anyhow::Result<Infallible> {
    let arguments = Arguments::parse();
    let image = Image::open(&arguments.image, arguments.read_only)
        .with_context(|| format!("cannot use {}", arguments.image.display()))?;
    let block = Block::new(image, arguments.queues).context("cannot set up io_uring")?;
    serve(block, &arguments.options)
}
