use std::io::stdout;
use std::path::Path;

use anyhow::Result;
use system_plan::emit::report::Report;
use system_plan::{Board, Layout};

use super::{BoardArgument, ModelArgument, SystemArgument, print};
use crate::build::forecast::Forecast;
use crate::host::cache::Cache;
use crate::run::qemu::Peripherals;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    system: SystemArgument,
    #[command(flatten)]
    board: BoardArgument,
    #[command(flatten)]
    model: ModelArgument,
}

impl Arguments {
    pub fn run(self) -> Result<()> {
        let layout = self.system.layout(self.model.board(&self.board.board)?)?;
        layout.system.check_sources()?;
        // Without a cache, bounds stand in for the sizes.
        let mut cache = Cache::open().ok();
        if let Some(cache) = &mut cache {
            (cache.pins, cache.may_fill) = (self.system.pins()?, false);
        }
        let uncounted = Forecast::check(&layout, cache.as_ref())?.uncounted;
        let mut text = Report { layout: &layout }.to_string();
        if !uncounted.is_empty() {
            text += &format!(
                "\nNot counted, as only a build can tell their sizes: {}.\n\
                 The system may not fit with them; check it again after a build.\n",
                Vec::from_iter(uncounted).join(", ")
            );
        }
        if let Err(error) = check_emulated(layout, self.board.emulated()?, cache.as_ref()) {
            text +=
                &format!("\n`run-qemu` cannot run it on the board that QEMU emulates: {error:#}\n");
        }
        print(stdout(), text)
    }
}

/// That board may have less RAM than the real one, and its network is QEMU's.
fn check_emulated(layout: Layout, board: Board, cache: Option<&Cache>) -> Result<()> {
    let layout = Layout::new(layout.system, board, layout.hypervisor)?;
    Forecast::check(&layout, cache)?;
    if layout.board.card.is_none() {
        Peripherals::new(Path::new(""), String::new()).reserve(&layout.fixed_addresses())?;
    }
    Ok(())
}
