//! What a system test has to work with.

use std::fs::{self, File};
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, bail, ensure};
use system_plan::{Board, Layout, System};
use tempfile::TempDir;
use trestle::build::{Builder, sources};
use trestle::host::process::{Background, CommandOutcome, command};
use trestle::host::sdk::Sdk;
use trestle::host::tools::{LINUX_TARGET, PD_TARGET};
use trestle::run::forward::{Forward, Forwarder};
use trestle::run::qemu::option_value;
use trestle::run::state::State;
use trestle::run::{Launch, Machine, Platform, Screen};
use trestle::storage::Reimport;

use crate::Test;

/// Ends a test that hangs. It is far beyond what any should take.
pub const PATIENCE: Duration = Duration::from_secs(600);

pub struct Lab {
    pub builder: Arc<Builder>,
    pub platform: Platform,
    folder: TempDir,
}

impl Lab {
    /// A failure comes with the end of the consoles' output.
    pub(crate) fn run(
        builder: Arc<Builder>,
        platform: Platform,
        test: &Test,
    ) -> Result<(), String> {
        // QEMU's options are separated by commas.
        let folder = tempfile::Builder::new().prefix("trestle test,").tempdir();
        let lab = Self { builder, platform, folder: folder.map_err(|error| error.to_string())? };
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| (test.body)(&lab)));
        result.unwrap_or_else(|_| Err(anyhow::anyhow!("an assertion failed"))).map_err(|error| {
            let console = lab.console();
            let lines: Vec<&str> = console.lines().collect();
            format!(
                "{error:#}\n--- consoles ---\n{}",
                lines[lines.len().saturating_sub(60)..].join("\n")
            )
        })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// All that the consoles and logs have shown.
    pub fn console(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.path("console")).unwrap_or_default()).into()
    }

    /// The service VM `io`, and a guest `guest` whose table ends with `rest`.
    pub fn system(sharing: &str, rest: &str) -> String {
        format!(
            "[service.io]\nmemory = '256M'\npassthrough = ['net', 'storage']\n\
             [vm.guest]\nmemory = '256M'\nshared_memory = '{sharing}'\n{rest}"
        )
    }

    /// The text of `images/examples/NAME.toml`.
    pub fn example(name: &str) -> Result<&'static str> {
        let file = sources::under(&format!("images/examples/{name}.toml")).next();
        Ok(str::from_utf8(file.with_context(|| format!("there is no example {name}"))?.1)?)
    }

    /// Builds one of the `hostile` package's bare-metal guests into this folder.
    pub fn build_guest(&self, name: &str) -> Result<()> {
        self.build(name, PD_TARGET, "bare-metal")
    }

    /// The same for one of its Linux programs.
    pub fn build_program(&self, name: &str) -> Result<()> {
        self.build(name, LINUX_TARGET, "linux")
    }

    fn build(&self, name: &str, target: &str, feature: &str) -> Result<()> {
        let (folder, _lock) = self.builder.cache.workshop("hostile-build")?;
        let mut cargo = Command::new(env!("CARGO"));
        cargo.current_dir(crate::workspace());
        cargo.args(["build", "--locked", "--profile=board", "--package=hostile", "--bin", name]);
        cargo.args(["--features", feature, "--target", target, "--target-dir"]).arg(&folder);
        cargo.env("CARGO_ENCODED_RUSTFLAGS", "-Clinker=rust-lld").read()?;
        Ok(fs::copy(folder.join(target).join("board").join(name), self.path(name)).map(drop)?)
    }

    pub fn layout(&self, text: &str) -> Result<Layout> {
        self.layout_for("qemu-virt", text)
    }

    pub fn layout_for(&self, board: &str, text: &str) -> Result<Layout> {
        let system = System::parse("test", text, Some(self.folder.path()))?;
        Ok(Layout::new(
            system,
            Board::emulated(board).map_err(Error::msg)?,
            self.platform.hypervisor(),
        )?)
    }

    /// Every boot in one test uses the same disk.
    pub fn boot(&self, text: &str) -> Result<Machine> {
        self.boot_on(&self.platform, &self.layout(text)?)
    }

    pub fn boot_on(&self, platform: &Platform, layout: &Layout) -> Result<Machine> {
        self.start(self.launch(platform, layout)?)
    }

    /// Also returns the port of this machine that leads to each of `ports` in `vm`.
    pub fn boot_forwarding<const N: usize>(
        &self,
        text: &str,
        vm: &str,
        ports: [u16; N],
    ) -> Result<(Machine, [u16; N])> {
        let layout = self.layout(text)?;
        let mut launch = self.launch(&self.platform, &layout)?;
        let free = ports.map(|_| TcpListener::bind("127.0.0.1:0").expect("a port is free"));
        let outside = free.map(|listener| listener.local_addr().expect("it is bound").port());
        let forwards =
            outside.iter().zip(ports).map(|(from, to)| format!("{from}:{vm}:{to}").parse());
        let forwards: Vec<Forward> = forwards.collect::<Result<_, _>>().map_err(Error::msg)?;
        let mac = State::lock(&self.path("state"))?.board_mac()?;
        let _qemus_sockets = Forwarder::new(&forwards, &layout, &mac)?.attach(&mut launch.qemu)?;
        let mut machine = self.start(launch)?;
        machine.wait_until_up(vm).map(|()| (machine, outside))
    }

    /// On a processor whose clock counts its instructions, at two nanoseconds each.
    pub fn boot_counted(&self, layout: &Layout) -> Result<Machine> {
        let mut launch = self.launch(&self.platform, layout)?;
        launch.qemu.args(["-icount", "shift=1"]);
        self.start(launch)
    }

    pub fn launch(&self, platform: &Platform, layout: &Layout) -> Result<Launch> {
        Launch::in_state(
            &self.builder,
            platform,
            layout,
            &State::lock(&self.path("state"))?,
            &Reimport::Nothing,
        )
    }

    pub fn start(&self, launch: Launch) -> Result<Machine> {
        let console = File::options().create(true).append(true).open(self.path("console"))?;
        let mut machine = launch.start(Screen::new(console))?;
        Self::be_patient(&mut machine);
        Ok(machine)
    }

    pub fn be_patient(machine: &mut Machine) {
        machine.deadline = Some(Instant::now() + PATIENCE);
    }

    /// How often the consoles and logs have shown `text`.
    pub fn count(&self, text: &str) -> usize {
        self.console().matches(text).count()
    }

    pub fn step_until(&self, machine: &mut Machine, text: &str, count: usize) -> Result<()> {
        while self.count(text) < count {
            machine.step().with_context(|| format!("waiting for `{text}`"))?;
        }
        Ok(())
    }

    pub fn sdk(&self) -> Result<&Sdk> {
        match &self.platform {
            Platform::Sel4(sdk) => Ok(sdk),
            Platform::Kvm => bail!("this test needs seL4"),
        }
    }

    /// Starts a board whose serial port is the socket `serial`, and is copied to the console log.
    pub fn start_with_socket(&self, mut qemu: Command) -> Result<Background> {
        let [socket, log] = ["serial", "console"].map(|name| option_value(&self.path(name)));
        let device = format!("socket,id=serial,path={socket},server=on,wait=off,logfile={log}");
        let board =
            Background::start(qemu.args(["-chardev", &device, "-serial", "chardev:serial"]))?;
        self.wait_for(|| self.path("serial").exists()).map(|()| board)
    }

    pub fn wait_for(&self, condition: impl Fn() -> bool) -> Result<()> {
        let begun = Instant::now();
        while !condition() {
            ensure!(begun.elapsed() < PATIENCE, "timed out");
            std::thread::sleep(Duration::from_millis(20));
        }
        Ok(())
    }

    /// The command line, as a user would run it in this test's folder.
    pub fn tool(&self, subcommand: &str) -> Result<Command> {
        let mut tool = command(std::env::current_exe()?);
        tool.current_dir(&self.folder).arg(subcommand);
        Ok(tool)
    }

    pub fn run_qemu(&self, commands: &[&str]) -> Result<Command> {
        let mut tool = self.tool("run-qemu")?;
        tool.args(["--hypervisor", &self.platform.hypervisor().to_string().to_lowercase()]);
        tool.args(commands.iter().flat_map(|command| ["--exec", command]));
        Ok(tool)
    }
}
