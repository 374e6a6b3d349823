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
use board::{Board, Bundles};
use clap::Parser;
use guest::Guest;
use vm_control::Verb;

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
    /// Print a guest's console. The board's caretaker has every VM's and component's, across resets
    Logs {
        /// [default: the board's own log, which says why it has restarted]
        name: Option<String>,
        /// Print what its VMM has logged instead
        #[arg(long)]
        vmm: bool,
    },
    /// Show a guest's exits, interrupts, time, I/O and restarts
    Stats { guest: String },
    /// Print the same for every guest, and the board's version, in Prometheus's text format
    Metrics,
    /// Install a whole system or one guest, from standard input, for its next boot to try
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
    let board = Board::find()?;
    let bundles = |guest: &str| board.as_ref().map_or(Ok(None), |board| Bundles::of(board, guest));
    let changed = match command {
        Command::List => return status::list(&Guest::all()?, board.as_ref(), json),
        Command::Stats { guest } => return status::stats(&Guest::named(&guest)?, json),
        Command::Console { guest } => return console::attach(&Guest::named(&guest)?),
        Command::Logs { name, vmm } => {
            let text = console::harmless(&match name.as_deref() {
                Some(name) if board.is_none() => console::history(&Guest::named(name)?, vmm)?,
                name => Board::open()?.history(name, vmm)?,
            });
            let text =
                if json { format!("{}\n", serde_json::json!({ "text": text })) } else { text };
            return Ok(stdout().write_all(text.as_bytes())?);
        }
        Command::Metrics => return metrics::print(board.as_ref()),
        Command::Update => return Board::open()?.update(json),
        Command::Board(command) => return Board::open()?.run(command, json),
        Command::Disk(command) => return command.run(json),
        Command::Start(arguments) => {
            let bundles = bundles(&arguments.guest)?;
            arguments.run(bundles)?
        }
        Command::Stop(shutdown) => shutdown.stop(bundles(&shutdown.guest)?.as_ref())?,
        Command::Reboot(shutdown) => shutdown.reboot(bundles(&shutdown.guest)?)?,
        Command::Pause { guest } => {
            Guest::named(&guest).and_then(|it| it.tell(Verb::Pause).map(|_| it))?
        }
        Command::Resume { guest } => {
            Guest::named(&guest).and_then(|it| it.tell(Verb::Resume).map(|_| it))?
        }
    };
    if json { status::list(&[changed], board.as_ref(), true) } else { Ok(()) }
}

impl Shutdown {
    fn stop(&self, bundles: Option<&Bundles>) -> Result<Guest> {
        let guest = Guest::named(&self.guest)?;
        guest.shut_down(Verb::Stop, self.grace)?;
        bundles.map_or(Ok(()), Bundles::end_trial).map(|()| guest)
    }

    fn reboot(&self, bundles: Option<Bundles>) -> Result<Guest> {
        if let Some(bundles) = bundles.filter(Bundles::has_change) {
            let guest = self.stop(Some(&bundles))?;
            return bundles.start(guest::order(Verb::Start)).map(|()| guest);
        }
        let guest = Guest::named(&self.guest)?;
        guest.shut_down(Verb::Reboot, self.grace).map(|()| guest)
    }
}
