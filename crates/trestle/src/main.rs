use clap::Parser;

/// Runs Linux guests on seL4, with any virtio device.
#[derive(Parser)]
#[command(name = "trestle", version)]
struct Arguments {
    #[command(subcommand)]
    command: trestle::cli::Command,
}

fn main() -> std::process::ExitCode {
    trestle::cli::exit_with(Arguments::parse().command.run())
}
