//! `trestlectl`. It is also the login shell of the account that `ssh_keys` lead to.

mod board;
mod console;
mod disk;
mod guest;
mod metrics;
mod put;
mod start;
mod status;

use std::io::{Write, stdout};
use std::process::ExitCode;

use anyhow::Result;
use board::Board;
use clap::Parser;
use guest::Guest;
use vm_control::{Order, State, Verb};

/// Manages the guests that the system file gives to this service VM.
#[derive(Parser)]
#[command(name = "trestlectl", version)]
struct Arguments {
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Args)]
struct Shutdown {
    guest: String,
    /// How long the guest gets to answer its power button, before it is stopped by force
    #[arg(long, value_name = "SECONDS", default_value_t = 30)]
    grace: u32,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show each guest's state
    List,
    /// Start a guest, from the system file's image or from files
    Start(start::Arguments),
    /// Shut a guest down, and wipe its memory
    Stop(Shutdown),
    /// Shut a guest down, and boot the same image again
    Reboot(Shutdown),
    /// Keep a guest's vCPUs from running
    Pause { guest: String },
    /// Let a paused guest run on
    Resume { guest: String },
    /// Attach to a guest's console, until Ctrl-\ or the end of input
    Console { guest: String },
    /// Print the latest 64 KiB of a guest's console
    Logs {
        guest: String,
        /// Print what its VMM has logged instead
        #[arg(long)]
        vmm: bool,
    },
    /// Show a guest's exits, interrupts, time, I/O and restarts
    Stats { guest: String },
    /// Print the same for every guest, and the board's version, in Prometheus's text format
    Metrics,
    /// Install a whole system, from standard input, for the next boot to try
    Update,
    /// Show, reboot or switch off the board
    #[command(subcommand)]
    Board(board::Command),
    #[command(flatten)]
    Disk(disk::Command),
}

fn main() -> ExitCode {
    run().map_or_else(
        |error| {
            eprintln!("trestlectl: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn run() -> Result<()> {
    let mut words: Vec<String> = std::env::args().collect();
    if let [_, flag, line] = &words[..]
        && flag == "-c"
    {
        let line = shlex::split(line).ok_or_else(|| anyhow::anyhow!("a quote is not closed"))?;
        words.splice(1.., line.into_iter().skip_while(|word| word == "trestlectl"));
    }
    let Arguments { json, command } = Arguments::parse_from(words);
    let changed = match command {
        Command::List => return status::list(&Guest::all()?, json),
        Command::Stats { guest } => return status::stats(&Guest::named(&guest)?, json),
        Command::Console { guest } => return console::attach(&Guest::named(&guest)?),
        Command::Logs { guest, vmm } => {
            let text = console::history(&Guest::named(&guest)?, vmm)?;
            let text =
                if json { format!("{}\n", serde_json::json!({ "text": text })) } else { text };
            return Ok(stdout().write_all(text.as_bytes())?);
        }
        Command::Metrics => return metrics::print(),
        Command::Update => return Board::open()?.update(json),
        Command::Board(command) => return Board::open()?.run(command, json),
        Command::Disk(command) => return command.run(json),
        Command::Start(arguments) => arguments.run()?,
        Command::Stop(shutdown) => shutdown.run(Verb::Stop)?,
        Command::Reboot(shutdown) => shutdown.run(Verb::Reboot)?,
        Command::Pause { guest } => {
            Guest::named(&guest).and_then(|it| it.tell(Verb::Pause).map(|_| it))?
        }
        Command::Resume { guest } => {
            Guest::named(&guest).and_then(|it| it.tell(Verb::Resume).map(|_| it))?
        }
    };
    if json { status::list(&[changed], true) } else { Ok(()) }
}

impl Shutdown {
    /// Returns once the guest is off, or has begun its next boot.
    fn run(self, verb: Verb) -> Result<Guest> {
        let guest = Guest::named(&self.guest)?;
        let mut report =
            guest.connect()?.order(Order { grace_seconds: self.grace, ..guest::order(verb) })?;
        while guest::state(&report)? == State::Stopping {
            std::thread::sleep(std::time::Duration::from_millis(50));
            report = guest.tell(Verb::Report)?;
        }
        Ok(guest)
    }
}
