use clap::{CommandFactory, Parser};

/// Runs Linux guests on seL4, with any virtio device.
#[derive(Parser)]
#[command(name = "trestle", version)]
enum Arguments {
    #[command(flatten)]
    Common(trestle::cli::Command),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

fn main() -> std::process::ExitCode {
    trestle::cli::exit_with(match Arguments::parse() {
        Arguments::Common(command) => command.run(),
        Arguments::Completions { shell } => {
            clap_complete::generate(
                shell,
                &mut Arguments::command(),
                "trestle",
                &mut std::io::stdout(),
            );
            Ok(0)
        }
    })
}
