mod dist;
mod test;

use std::path::Path;
use std::process::{Command, ExitCode};

use clap::Parser;

/// Trestle, from a checkout.
#[derive(Parser)]
#[command(name = "cargo xtask", bin_name = "cargo xtask", version)]
enum Task {
    #[command(flatten)]
    Tool(trestle::cli::Command),
    /// Run the host tests and the system tests
    Test(test::Arguments),
    /// Measure Trestle beside native Linux and KVM
    Bench(system_benches::Arguments),
    /// Build an archive of the tool, under target/dist
    Dist,
}

fn main() -> ExitCode {
    trestle::cli::exit_with(match Task::parse() {
        Task::Tool(command) => command.run(),
        Task::Bench(arguments) => arguments.run(),
        Task::Dist => dist::run(),
        Task::Test(arguments) => arguments.run(),
    })
}

fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is in the workspace")
}

fn cargo() -> Command {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(workspace());
    cargo
}
