use std::io::stdout;
use std::path::Path;

use anyhow::Result;
use serde_json::json;
use system_plan::emit::report::Report;
use system_plan::{Board, Layout, System, emit};

use super::{BoardArgument, ModelArgument, SystemArgument, print};
use crate::application;
use crate::build::debian;
use crate::build::forecast::Forecast;
use crate::build::linux::Options;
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
    /// Print the findings, or the error, as JSON
    #[arg(long)]
    json: bool,
}

impl Arguments {
    /// Returns the exit status.
    pub fn run(self) -> Result<u8> {
        let outcome = self.check();
        if !self.json {
            let (layout, warnings) = outcome?;
            let warnings: String = warnings.iter().map(|text| format!("\n{text}\n")).collect();
            return print(stdout(), format_args!("{}{warnings}", Report { layout: &layout }))
                .map(|()| 0);
        }
        let mut findings = match &outcome {
            Ok((layout, _)) => emit::json::describe(layout),
            Err(error) => json!({ "error": describe_error(error) }),
        };
        findings["ok"] = outcome.is_ok().into();
        findings["warnings"] = json!(outcome.as_ref().map_or(&[][..], |(_, warnings)| warnings));
        print(stdout(), format_args!("{findings:#}\n")).map(|()| outcome.is_err().into())
    }

    fn check(&self) -> Result<(Layout, Vec<String>)> {
        let layout = self.system.layout(self.model.board(&self.board.board)?)?;
        layout.system.check_sources()?;
        application::check(&layout.system)?;
        // Without a cache, bounds stand in for the sizes.
        let (mut cache, mut warnings) = (Cache::open().ok(), Vec::new());
        if let Some(cache) = &mut cache {
            cache.pins = self.system.pins()?;
            warnings = check_names(&layout.system, cache)?;
            cache.may_fill = false;
        }
        let uncounted = Forecast::check(&layout, cache.as_ref())?.uncounted;
        if !uncounted.is_empty() {
            warnings.push(format!(
                "Not counted, as only a build can tell their sizes: {}.\n\
                 The system may not fit with them; check it again after a build.",
                Vec::from_iter(uncounted).join(", ")
            ));
        }
        if let Err(error) = check_emulated(&layout, self.board.emulated()?, cache.as_ref()) {
            warnings.push(format!(
                "`run-qemu` cannot run it on the board that QEMU emulates: {error:#}"
            ));
        }
        Ok((layout, warnings))
    }
}

fn describe_error(error: &anyhow::Error) -> serde_json::Value {
    match error.downcast_ref::<system_plan::Error>() {
        Some(system_plan::Error { file, line, message }) => {
            json!({ "file": file, "line": line.as_ref().map(|(number, _)| number), "message": message })
        }
        None => json!({ "file": null, "line": null, "message": format!("{error:#}") }),
    }
}

/// Fails for a package or a kernel option that does not exist. Returns a warning for each list of
/// names that cannot be fetched.
fn check_names(system: &System, cache: &Cache) -> Result<Vec<String>> {
    let mut warnings = Vec::new();
    let mut warn = |key, error: anyhow::Error| {
        warnings.push(format!("The names in `{key}` are not checked: {error:#}"));
    };
    if system.packages().next().is_some() {
        match debian::package_names(cache) {
            Ok(names) => system.check_packages_are_in(&names.lines().collect())?,
            Err(error) => warn("packages", error),
        }
    }
    if system.kernel_options().next().is_some() {
        match Options::get(cache) {
            Ok(options) => system.check_kernel_options_are_in(&options.names().collect())?,
            Err(error) => warn("kernel_config", error),
        }
    }
    Ok(warnings)
}

/// That board may have less RAM than the real one, and its network is QEMU's.
fn check_emulated(layout: &Layout, board: Board, cache: Option<&Cache>) -> Result<()> {
    let layout = Layout::new(layout.system.clone(), board, layout.hypervisor)?;
    Forecast::check(&layout, cache)?;
    if layout.board.card.is_none() {
        Peripherals::new(Path::new(""), String::new()).reserve(&layout.fixed_addresses())?;
    }
    Ok(())
}
