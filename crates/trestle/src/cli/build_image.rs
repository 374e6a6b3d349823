use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::builder::PossibleValuesParser;
use system_plan::{Access, Board};

use super::SystemArgument;
use crate::build::{Builder, Output};
use crate::host::cache::Cache;
use crate::host::sdk::Sdk;
use crate::run::data_disk::{self, with_suffix};
use crate::status::say;

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(value_parser = PossibleValuesParser::new(Board::names()))]
    board: String,
    #[command(flatten)]
    system: SystemArgument,
    /// [default: trestle-BOARD.img]
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
}

impl Arguments {
    pub fn run(self) -> Result<()> {
        let plan = self.system.plan(&self.board)?;
        let target = self.output.unwrap_or_else(|| format!("trestle-{}.img", self.board).into());
        let target = std::path::absolute(target)?;
        let (versions, disk) = (with_suffix(&target, ".versions"), with_suffix(&target, ".disk"));
        // The list of versions marks a file as an earlier image, and not somebody's disk.
        let is_free = target.metadata().map_or(true, |file| file.is_file() && file.len() == 0);
        ensure!(
            is_free || versions.exists(),
            "{} exists, and is not an earlier image",
            target.display()
        );
        let cache = Cache::open()?;
        let sdk = Sdk::get(&cache)?;
        let built = Builder::new(cache)?.sel4_image(&sdk, &plan, Access::AsDeclared)?;

        fs::copy(built.path(Output::SEL4_IMAGE), &target)
            .with_context(|| format!("cannot write {}", target.display()))?;
        fs::write(&versions, built.versions_text())?;
        data_disk::prepare(&disk, &plan.disks().collect::<Vec<_>>(), false)?;
        say(format_args!(
            "wrote {}, to be loaded at {:#x}",
            target.display(),
            plan.board.load_address
        ));
        say(format_args!(
            "its disk is {}, and {} lists what is in it",
            disk.display(),
            versions.display()
        ));
        Ok(())
    }
}
