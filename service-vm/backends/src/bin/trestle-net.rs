use std::convert::Infallible;
use std::io;
use std::os::fd::AsFd;

use anyhow::Context;
use backends::{Net, serve};
use clap::Parser;

/// A vhost-user network backend. Standard input is the tap, with 12-byte virtio headers.
#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    options: backends::Options,
}

fn main() -> anyhow::Result<Infallible> {
    let arguments = Arguments::parse();
    let tap = io::stdin().as_fd().try_clone_to_owned();
    let net = tap.and_then(Net::new).context("cannot use standard input as the tap")?;
    serve(net, &arguments.options)
}
