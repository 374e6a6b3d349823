use std::convert::Infallible;
use std::path::PathBuf;

use anyhow::Context;
use backends::{Can, Console, Gpio, Input, Options, Sound, Vsock, serve};
use clap::{Parser, value_parser};

/// A vhost-user backend for one device.
#[derive(Parser)]
enum Device {
    /// A console, whose other end is a TCP client
    Console {
        #[command(flatten)]
        options: Options,
        /// The port to listen at, on 127.0.0.1
        #[arg(long, value_name = "N")]
        port: u16,
        /// Where to keep output until a client reads it
        #[arg(long, value_name = "FILE")]
        spool: PathBuf,
    },
    /// A CAN controller
    Can {
        #[command(flatten)]
        options: Options,
        /// The SocketCAN interface
        #[arg(long, value_name = "NAME")]
        interface: String,
    },
    /// A keyboard, mouse, tablet or other input device
    Input {
        #[command(flatten)]
        options: Options,
        /// The event device
        #[arg(long, value_name = "PATH")]
        device: PathBuf,
    },
    /// A GPIO controller
    Gpio {
        #[command(flatten)]
        options: Options,
        /// The chip's character device
        #[arg(long, value_name = "PATH")]
        chip: PathBuf,
    },
    /// Stream sockets, whose other ends are Unix sockets
    Vsock {
        #[command(flatten)]
        options: Options,
        /// The guest's address
        #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(3..0xffff_ffff))]
        cid: u32,
        /// Where to take connections to the guest. Its own to port P go to PATH_P
        #[arg(long, value_name = "PATH")]
        listen: PathBuf,
    },
    /// A sound card, which runs aplay and arecord
    Sound {
        #[command(flatten)]
        options: Options,
        /// The ALSA PCM
        #[arg(long, value_name = "NAME")]
        pcm: String,
    },
}

fn main() -> anyhow::Result<Infallible> {
    let cannot_use = |path: &PathBuf| format!("cannot use {}", path.display());
    match Device::parse() {
        Device::Console { options, port, spool } => {
            let problem = || format!("cannot use port {port} and {}", spool.display());
            serve(Console::new(port, &spool).with_context(problem)?, &options)
        }
        Device::Can { options, interface } => {
            let problem = || format!("cannot use {interface}");
            serve(Can::new(&interface).with_context(problem)?, &options)
        }
        Device::Input { options, device } => {
            serve(Input::new(&device).with_context(|| cannot_use(&device))?, &options)
        }
        Device::Gpio { options, chip } => {
            serve(Gpio::new(&chip).with_context(|| cannot_use(&chip))?, &options)
        }
        Device::Vsock { options, cid, listen } => {
            serve(Vsock::new(cid, &listen).with_context(|| cannot_use(&listen))?, &options)
        }
        Device::Sound { options, pcm } => serve(Sound::new(&pcm)?, &options),
    }
}
