//! The commands for what a board keeps.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use system_plan::Layout;

use super::{BoardArgument, StateArgument, SystemArgument, print};
use crate::run::state::State;
use crate::status::say;
use crate::storage::{Choice, DataDisk};

#[derive(clap::Args)]
struct Place {
    #[command(flatten)]
    system: SystemArgument,
    #[command(flatten)]
    board: BoardArgument,
    #[command(flatten)]
    state: StateArgument,
}

#[derive(clap::Args)]
struct Medium {
    /// Read this card, card image or disk, and not the emulated board's
    #[arg(long, value_name = "FILE", conflicts_with = "state_dir")]
    from: Option<PathBuf>,
}

impl Place {
    /// The state folder is locked for as long as it is kept.
    fn open(&self, from: Option<&PathBuf>) -> Result<(Layout, DataDisk, Option<State>)> {
        let layout = self.system.layout(self.board.emulated()?)?;
        if self.system.file().is_none() {
            say("there is no system file here, so the built-in system says who uses what");
        }
        if let Some(file) = from {
            let disk = DataDisk::of_board(file, &layout.board);
            return Ok((layout, disk, None));
        }
        let folder = self.state.folder(&self.system);
        ensure!(folder.exists(), "there is no state folder {}", folder.display());
        let state = self.state.lock(&self.system)?;
        let disk = state.data_disk(&layout);
        Ok((layout, disk, Some(state)))
    }
}

#[derive(clap::Args)]
pub struct List {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    medium: Medium,
    #[command(flatten)]
    place: Place,
}

impl List {
    pub fn run(self) -> Result<()> {
        let (layout, disk, state) = self.place.open(self.medium.from.as_ref())?;
        let listing = disk.list(&layout.system, state.is_some())?;
        let text =
            if self.json { serde_json::to_string(&listing)? + "\n" } else { listing.to_string() };
        print(std::io::stdout(), text)
    }
}

#[derive(clap::Args)]
pub struct Export {
    /// The device's `image` or `folder`, or another name that `disks` shows
    name: String,
    /// A file or folder that does not exist yet; its ending chooses the format
    output: PathBuf,
    /// Take a disk's own image, and not the one that a manager has attached in its place
    #[arg(long)]
    own: bool,
    #[command(flatten)]
    medium: Medium,
    #[command(flatten)]
    place: Place,
}

impl Export {
    pub fn run(self) -> Result<()> {
        let (layout, disk, state) = self.place.open(self.medium.from.as_ref())?;
        let choice = if self.own { Choice::ItsOwnImage } else { Choice::WhatItsGuestSees };
        disk.export((&layout.system, state.is_some()), (&self.name, choice), &self.output)
    }
}

#[derive(clap::Args)]
pub struct Remove {
    /// A name that `disks` shows as used by nothing
    name: String,
    /// Delete it even if a device names it, or did when the board last ran
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    place: Place,
}

impl Remove {
    pub fn run(self) -> Result<()> {
        let (layout, disk, _lock) = self.place.open(None)?;
        disk.remove(&layout.system, &self.name, self.force)?;
        say(format_args!("removed {}", self.name));
        Ok(())
    }
}
