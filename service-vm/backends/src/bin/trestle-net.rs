use std::convert::Infallible;
use std::io;
use std::os::fd::AsFd;
use std::path::PathBuf;

use anyhow::Context;
use backends::{Net, serve};
use clap::Parser;

/// A vhost-user network backend. Standard input is the tap, with 12-byte virtio headers.
#[derive(Parser)]
struct Arguments {
    /// Where to listen for the front end
    #[arg(long, value_name = "PATH")]
    socket: PathBuf,
}

fn main() -> anyhow::Result<Infallible> {
    let arguments = Arguments::parse();
    let tap = io::stdin().as_fd().try_clone_to_owned();
    let net = tap.and_then(Net::new).context("cannot use standard input as the tap")?;
    serve(net, &arguments.socket)
}
