use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Error, Result, ensure};
use clap::builder::PossibleValuesParser;
use slots::{HEADER_BYTES, Header};
use system_plan::{Access, Board};

use super::build_image::warn_of_open_doors;
use super::signing::read_update_key;
use super::{ModelArgument, SystemArgument};
use crate::build::Builder;
use crate::build::update::SlotContents;
use crate::host::files::{replace, with_suffix, write};
use crate::host::sdk::Sdk;
use crate::status::say;

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(value_parser = PossibleValuesParser::new(Board::names()))]
    board: String,
    #[command(flatten)]
    model: ModelArgument,
    /// For the board that `run-qemu --board` emulates
    #[arg(long, conflicts_with = "model")]
    emulated: bool,
    #[command(flatten)]
    system: SystemArgument,
    /// The private half of the system's `public_key`
    #[arg(long, value_name = "FILE")]
    key: PathBuf,
    #[arg(long, value_name = "FILE")]
    output: PathBuf,
}

impl Arguments {
    pub fn run(self) -> Result<()> {
        let board = match self.emulated {
            true => Board::emulated(&self.board).map_err(Error::msg)?,
            false => self.model.board(&self.board)?,
        };
        // `run-qemu` needs its agents in the next version too.
        let is_for_qemu = self.emulated || board.card.is_none();
        let access = if is_for_qemu { Access::Open } else { Access::AsDeclared };
        let layout = self.system.layout(board)?;
        let key = read_update_key(&self.key, &layout)?;
        check_replaceable(&self.output)?;

        let cache = self.system.pinned_cache()?;
        let sdk = Sdk::get(&cache)?;
        let built = Builder::new(cache)?.sel4_image(&sdk, &layout, access)?;
        let update = SlotContents::new(&layout, &built)?.signed(&key)?;
        replace(&self.output, |new| write(new, &update))?;
        replace(&with_suffix(&self.output, ".versions"), |new| write(new, built.versions_text()))?;
        say(format_args!("wrote {}, for `trestlectl update`", self.output.display()));
        for source in layout.system.volumes().into_iter().filter_map(|volume| volume.source) {
            say(format_args!(
                "{} is not in it, as an update leaves guests' data alone",
                source.display()
            ));
        }
        warn_of_open_doors(&layout);
        Ok(())
    }
}

fn check_replaceable(target: &Path) -> Result<()> {
    let is_free = target.metadata().map_or(true, |file| file.is_file() && file.len() == 0);
    let is_update = || {
        let mut start = [0; HEADER_BYTES];
        let is_read = File::open(target).and_then(|mut it| it.read_exact(&mut start)).is_ok();
        is_read && Header::parse(&start).is_ok()
    };
    ensure!(is_free || is_update(), "{} exists, and is not an earlier update", target.display());
    Ok(())
}
