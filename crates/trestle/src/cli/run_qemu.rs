use std::io::{IsTerminal, stderr, stdin, stdout};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use system_plan::{Hypervisor, Layout};
use volumes::Name;

use super::{BoardArgument, StateArgument, SystemArgument};
use crate::build::Builder;
use crate::host::cache::Cache;
use crate::host::files::replace;
use crate::host::sdk::Sdk;
use crate::host::tools;
use crate::run::control::Listener;
use crate::run::forward::{Forward, Forwarder};
use crate::run::{DiskFault, Launch, Machine, Platform, Screen, Stopped, attach_terminal, gdb};
use crate::status::say;
use crate::storage::Reimport;

const TIMED_OUT: u8 = 124;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    system: SystemArgument,
    #[command(flatten)]
    board: BoardArgument,
    #[command(flatten)]
    state: StateArgument,
    /// KVM is for development, and gives none of seL4's isolation
    #[arg(long, value_enum, default_value = "sel4")]
    hypervisor: Choice,
    /// Use this if the Microkit SDK cannot be had
    #[arg(long, value_name = "HYPERVISOR", value_parser = ["kvm"])]
    fallback: Option<String>,
    /// Run a shell command in a VM once it is up; stop at the first that fails, and exit with its status
    #[arg(long, value_name = "VM:COMMAND", value_parser = split_exec)]
    exec: Vec<(String, String)>,
    /// Go on running after the commands, or with no terminal, for `trestle exec` and `trestle cp`
    #[arg(long)]
    keep_running: bool,
    /// Forward a TCP port of 127.0.0.1 (by default, any free one) to a VM
    #[arg(long, value_name = "[HOST_PORT:]VM:PORT")]
    forward: Vec<Forward>,
    /// Wait for gdb on this port of 127.0.0.1 (0: any free one), to debug a protection domain
    #[arg(long, value_name = "PORT", num_args = 0..=1, default_missing_value = "1234")]
    #[arg(conflicts_with = "fallback")]
    gdb: Option<u16>,
    /// Shut down and exit with 124 this long after the boot begins
    #[arg(long, value_name = "SECONDS")]
    timeout: Option<u32>,
    /// Replace these disks and folders with their sources [default: those whose sources have changed]
    #[arg(long, value_name = "NAME", num_args = 0..)]
    reimport: Option<Vec<Name>>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Choice {
    Sel4,
    Kvm,
}

fn split_exec(text: &str) -> Result<(String, String), &'static str> {
    let (vm, command) = text.split_once(':').ok_or("write VM:COMMAND, such as 'guest:uname -a'")?;
    Ok((vm.trim().into(), command.into()))
}

impl Arguments {
    pub fn run(self) -> Result<u8> {
        let wanted = match self.hypervisor {
            Choice::Sel4 => Hypervisor::Sel4,
            Choice::Kvm => Hypervisor::Kvm,
        };
        let mut layout = self.system.layout_on(self.board.emulated()?, wanted)?;
        self.check_commands(&layout)?;
        let state = self.state.lock(&self.system)?;
        let listener = Listener::bind(&state.path(""))?;
        let forwarder = Forwarder::new(&self.forward, &layout, &state.board_mac()?)?;
        ensure!(
            self.gdb.is_none() || wanted == Hypervisor::Sel4,
            "--gdb needs seL4: KVM has no protection domains"
        );
        let gdb_port = self.gdb.map(gdb::check_port).transpose()?;
        let cache = self.system.pinned_cache()?;
        let platform = self.platform(&layout, &cache)?;
        let hypervisor = platform.hypervisor();
        if hypervisor != wanted {
            layout = Layout::new(layout.system, layout.board, hypervisor)?;
        }

        tools::install(&cache, &[tools::BUILD_TOOLS, tools::RUN_TOOLS])?;
        let builder = Builder::new(cache)?;
        let reimport = match self.reimport.clone() {
            None => Reimport::Nothing,
            Some(names) if names.is_empty() => Reimport::Changed,
            Some(names) => Reimport::These(names),
        };
        let mut launch = Launch::in_state(&builder, &platform, &layout, &state, &reimport)?;
        let versions = state.path("versions.txt");
        replace(&versions, |new| Ok(std::fs::write(new, launch.output.versions_text())?))?;
        say(format_args!("{} lists what it is built from", versions.display()));

        if let Some(port) = gdb_port {
            let (programs, script) = (builder.programs.folder(), state.path("gdbinit"));
            gdb::attach(&mut launch.qemu, port, &layout, programs, &script)?;
        }
        let qemus_sockets = forwarder.attach(&mut launch.qemu)?;

        let first = layout.first_guest();
        let has_agent = launch.members[first].has_agent;
        let is_attached =
            self.exec.is_empty() && !self.keep_running && (stdin().is_terminal() || !has_agent);
        let mut machine = launch.start(if is_attached {
            Screen::new(stdout())
        } else {
            Screen::new(stderr())
        })?;
        drop(qemus_sockets);
        machine.catch_signals()?;
        machine.serve_clients(listener);
        machine.deadline =
            self.timeout.map(|seconds| Instant::now() + Duration::from_secs(seconds.into()));
        let result = match is_attached {
            true => attach_terminal(&mut machine, first).map(|()| 0),
            false => self.run_commands(&mut machine, layout.name(first)),
        };

        let result = result.and_then(|status| match status {
            0 => machine.check_devices().map(|()| 0),
            failure => Ok(failure),
        });

        let result = match machine.shut_down() {
            // Data may be lost, which matters more than why the run was ending.
            Err(fault) if fault.is::<DiskFault>() => Err(fault),
            shutdown => result.and_then(|status| shutdown.map(|()| status)),
        };
        let status = result.unwrap_or_else(|error| {
            say(format_args!("error: {error:#}"));
            match error.downcast_ref() {
                Some(Stopped::TimedOut) => TIMED_OUT,
                Some(Stopped::Signal(signal)) => 128 + signal.to_le_bytes()[0],
                None => 1,
            }
        });
        say(format_args!("the system on {hypervisor} has stopped"));
        Ok(status)
    }

    /// Chooses, and says which.
    fn platform(&self, layout: &Layout, cache: &Cache) -> Result<Platform> {
        let running =
            format!("running {} on an emulated {} with", layout.system.name(), layout.board.name);
        let on_kvm = format!("{running} KVM, which gives none of seL4's isolation");
        if let Choice::Kvm = self.hypervisor {
            say(on_kvm);
            return Ok(Platform::Kvm);
        }
        if self.fallback.is_none() {
            say(format_args!("{running} seL4"));
            return Sdk::get(cache).map(Platform::Sel4);
        }
        // The first line has to wait until we know.
        match crate::status::quietly(|| Sdk::get(cache)) {
            Ok(sdk) => {
                say(format_args!("{running} seL4"));
                Ok(Platform::Sel4(sdk))
            }
            Err(reason) => {
                say(format_args!("{on_kvm}, because {reason:#}"));
                Ok(Platform::Kvm)
            }
        }
    }

    fn check_commands(&self, layout: &Layout) -> Result<()> {
        let vms: Vec<&str> = (0..layout.vms.len()).map(|vm| layout.name(vm)).collect();
        for (name, _) in &self.exec {
            let is_known = vms.contains(&name.as_str());
            ensure!(is_known, "--exec: there is no VM named `{name}`, only {}", vms.join(", "));
        }
        Ok(())
    }

    fn run_commands(&self, machine: &mut Machine, first_guest: &str) -> Result<u8> {
        if self.exec.is_empty() && !self.keep_running {
            machine.take_input_from(stdin());
            return machine.exec((first_guest, b"exec sh"), true, &mut stdout(), &mut stderr());
        }
        for (vm, command) in &self.exec {
            let status =
                machine.exec((vm, command.as_bytes()), false, &mut stdout(), &mut stderr())?;
            if status != 0 {
                say(format_args!("{vm}: `{command}` ended with status {status}"));
                return Ok(status);
            }
        }
        while self.keep_running && !machine.has_ended() {
            machine.step()?;
        }
        Ok(0)
    }
}
