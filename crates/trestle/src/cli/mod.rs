//! The commands that both `trestle` and `cargo xtask` have.

mod build_image;
mod build_update;
mod check;
mod copy;
mod debian_guest;
mod disks;
mod exec;
mod housekeeping;
mod identify;
mod run_qemu;
mod self_test;
mod signing;

use std::fmt::Display;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Error, Result};
use clap::builder::PossibleValuesParser;
use system_plan::{Board, DEFAULT_SYSTEM, Hypervisor, Layout, System};

use crate::build::lock::Lock;
use crate::host::cache::Cache;
use crate::run::state::State;
use crate::status::say;

const SYSTEM_FILE: &str = "system.toml";
const DEFAULT_BOARD: &str = "qemu-virt";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Write a commented system file
    Init {
        #[arg(default_value = SYSTEM_FILE)]
        file: PathBuf,
    },
    /// Build a system and boot it on QEMU
    RunQemu(run_qemu::Arguments),
    /// Run a command in a VM of the system that is running
    Exec(exec::Arguments),
    /// Copy a file or a folder to or from a VM of the system that is running
    Cp(copy::Arguments),
    /// Build a system's boot image for a board
    BuildImage(build_image::Arguments),
    /// Build a signed file that updates a board to this system, or one of its guests
    BuildUpdate(build_update::Arguments),
    /// Give one card a name, keys and certificates of its own
    Identify(identify::Arguments),
    /// Make a Debian guest's kernel, initrd, U-Boot and root disk
    DebianGuest(debian_guest::Arguments),
    /// Validate a system, and draw its VMs, windows and devices, and who trusts whom
    Check(check::Arguments),
    /// Print the system file's JSON Schema, for editors
    Schema,
    /// Report which of a running board's devices work
    SelfTest(self_test::Arguments),
    /// List the disks and folders that the emulated board keeps
    Disks(disks::List),
    /// Copy a guest's disk or folder out of the emulated board
    Export(disks::Export),
    /// Delete a disk or folder that the system file no longer names from the emulated board
    Remove(disks::Remove),
    /// Make a key to sign updates and guests' images with, and FILE.pub
    MakeKey { file: PathBuf },
    /// Sign a kernel, an initrd and a command line, for `trestlectl start`
    Sign(signing::Arguments),
    /// Say what this machine lacks, and how to get it
    Doctor,
    /// Empty the cache of builds; no disk is touched
    Clean {
        /// Remove the Microkit SDK too
        #[arg(long)]
        sdk: bool,
    },
}

#[derive(clap::Args)]
pub struct SystemArgument {
    /// The system file [default: ./system.toml if there is one, else a built-in system]
    #[arg(long, value_name = "FILE")]
    system: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct BoardArgument {
    #[arg(long, default_value = DEFAULT_BOARD, value_parser = PossibleValuesParser::new(Board::names()))]
    board: String,
}

#[derive(clap::Args)]
pub struct ModelArgument {
    /// For rpi4: 1gb, 2gb, 4gb or 8gb [default: 4gb]
    #[arg(long)]
    model: Option<String>,
}

/// What an image or an update is built of, and for.
#[derive(clap::Args)]
pub struct TargetArguments {
    #[arg(value_parser = PossibleValuesParser::new(Board::names()))]
    board: String,
    #[command(flatten)]
    model: ModelArgument,
    #[command(flatten)]
    system: SystemArgument,
}

impl TargetArguments {
    fn layout(&self) -> Result<Layout> {
        self.system.layout(self.model.board(&self.board)?)
    }
}

impl ModelArgument {
    fn board(&self, name: &str) -> Result<Board> {
        Board::real(name, self.model.as_deref()).map_err(Error::msg)
    }
}

impl BoardArgument {
    fn emulated(&self) -> Result<Board> {
        Board::emulated(&self.board).map_err(Error::msg)
    }
}

#[derive(clap::Args)]
pub struct StateArgument {
    /// Where the emulated board's disk is kept [default: .trestle beside the system file]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
}

impl SystemArgument {
    fn file(&self) -> Option<&Path> {
        self.system.as_deref().or(Some(Path::new(SYSTEM_FILE)).filter(|file| file.exists()))
    }

    fn lock_file(&self) -> Option<PathBuf> {
        self.file().map(Lock::beside)
    }

    fn pins(&self) -> Result<Lock> {
        self.lock_file().map_or(Ok(Lock::default()), |file| Lock::read(&file))
    }

    /// The cache, made to obey the system's lock file if it has one.
    fn pinned_cache(&self) -> Result<Cache> {
        let mut cache = Cache::open()?;
        cache.pins = self.pins()?;
        Ok(cache)
    }

    fn layout(&self, board: Board) -> Result<Layout> {
        self.layout_on(board, Hypervisor::Sel4)
    }

    fn layout_on(&self, board: Board, hypervisor: Hypervisor) -> Result<Layout> {
        let system = match self.file() {
            Some(file) => System::load(file)?,
            None => System::parse("the built-in system", DEFAULT_SYSTEM, None)?,
        };
        Ok(Layout::new(system, board, hypervisor)?)
    }
}

impl StateArgument {
    fn lock(&self, system: &SystemArgument) -> Result<State> {
        State::lock(&self.folder(system))
    }

    fn folder(&self, system: &SystemArgument) -> PathBuf {
        let beside = system.file().and_then(Path::parent).unwrap_or(Path::new(""));
        self.state_dir.clone().unwrap_or_else(|| beside.join(".trestle"))
    }
}

impl Command {
    /// Returns the exit status.
    pub fn run(self) -> Result<u8> {
        match self {
            Self::Init { file } => housekeeping::init(&file)?,
            Self::MakeKey { file } => signing::make_key(&file)?,
            Self::Sign(arguments) => arguments.run()?,
            Self::Doctor => return Ok((!housekeeping::doctor()?).into()),
            Self::Clean { sdk } => housekeeping::clean(sdk)?,
            Self::RunQemu(arguments) => return arguments.run(),
            Self::BuildImage(arguments) => arguments.run()?,
            Self::BuildUpdate(arguments) => arguments.run()?,
            Self::Identify(arguments) => arguments.run()?,
            Self::DebianGuest(arguments) => arguments.run()?,
            Self::SelfTest(arguments) => return Ok((!arguments.run()?).into()),
            Self::Exec(arguments) => return arguments.run(),
            Self::Cp(arguments) => arguments.run()?,
            Self::Check(arguments) => return arguments.run(),
            Self::Schema => {
                print(std::io::stdout(), format_args!("{:#}\n", system_plan::system::schema()))?
            }
            Self::Disks(arguments) => arguments.run()?,
            Self::Export(arguments) => arguments.run()?,
            Self::Remove(arguments) => arguments.run()?,
        }
        Ok(0)
    }
}

/// A reader that has seen enough, as `head` does, is no error.
pub fn print(mut output: impl Write, text: impl Display) -> Result<()> {
    match write!(output, "{text}") {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => Ok(result?),
    }
}

pub fn exit_with(result: Result<u8>) -> ExitCode {
    result.map(ExitCode::from).unwrap_or_else(|error| {
        say(format_args!("error: {error:#}"));
        ExitCode::FAILURE
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_closed_pipe_is_no_error_but_a_full_disk_is() {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        print(writer, "text").unwrap();
        let full = std::fs::File::options().write(true).open("/dev/full").unwrap();
        let error = print(full, "text").unwrap_err().downcast::<std::io::Error>().unwrap();
        assert_eq!(error.kind(), ErrorKind::StorageFull);
    }
}
