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
            // It panics if a write fails.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "trestle", &mut script);
            trestle::cli::print(std::io::stdout(), String::from_utf8_lossy(&script)).map(|()| 0)
        }
    })
}
