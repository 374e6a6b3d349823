use std::convert::Infallible;
use std::path::PathBuf;

use anyhow::Context;
use backends::{Folder, serve_at};
use clap::Parser;

/// A vhost-user virtio-fs backend. It must start as root, and confines itself.
#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    options: backends::Options,
    /// The root of an ext4 file system
    #[arg(long, value_name = "PATH")]
    folder: PathBuf,
    /// The name by which the guest mounts it
    #[arg(long, value_name = "NAME")]
    tag: String,
    /// The user and group to become
    #[arg(long, value_name = "ID")]
    user: u32,
    /// Refuse every change
    #[arg(long)]
    read_only: bool,
}

fn main() -> anyhow::Result<Infallible> {
    let Arguments { options, folder: root, tag, user, read_only } = Arguments::parse();
    let mut folder = Folder::open(&root, &tag, read_only)
        .with_context(|| format!("cannot serve {}", root.display()))?;
    let listener = options.listen_for_good()?;
    folder.enter(user)?;
    serve_at(listener, folder, &options)
}
