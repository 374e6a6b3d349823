//! A board's data disk, from the host: importing, listing, exporting and removing volumes.
//!
//! All of it works on the disk's file, with no root and no running board.

mod contents;
mod draft;
mod export;
pub mod ext4;
pub mod folder;
pub mod image;
mod import;
mod sources;

use std::path::{Path, PathBuf};

pub use export::Choice;
pub use import::{Reimport, Room};
use system_plan::Board;

use crate::build::card;

/// An ext4 file system, from `start` to the end of a file.
pub struct DataDisk {
    file: PathBuf,
    start: u64,
}

impl DataDisk {
    pub fn of_board(file: &Path, board: &Board) -> Self {
        Self { file: file.into(), start: board.card.as_ref().map_or(0, |_| card::DATA_START) }
    }
}
