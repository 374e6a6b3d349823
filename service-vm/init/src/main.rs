//! Process 1 of a built-in VM. BusyBox's `reboot`, `poweroff` and `halt` signal it.

mod agent;
mod children;
mod root;
mod sys;

use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use agent::Agent;
use anyhow::{Context, Result, ensure};
use children::Children;
use nix::errno::Errno;
use nix::sys::reboot::{RebootMode, reboot};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{Pid, sethostname, sync};
use service_manifest::{Argv, INIT_MANIFEST, Init};

/// How long to wait for a device or a DHCP lease before going on without it.
const AWAIT_LIMIT: Duration = Duration::from_secs(10);
const EXIT_LIMIT: Duration = Duration::from_secs(5);
const RESPAWN_PAUSE: Duration = Duration::from_millis(200);

fn main() -> Result<()> {
    let signals = [Signal::SIGCHLD, Signal::SIGTERM, Signal::SIGUSR1, Signal::SIGUSR2];
    let signals = SigSet::from_iter(signals);
    signals.thread_block()?;
    root::enter().context("cannot mount the root")?;
    let init: Init = serde_json::from_slice(&std::fs::read(INIT_MANIFEST)?)?;
    let init = &*Box::leak(Box::new(init));
    sethostname(&init.hostname)?;
    await_files(&init.devices);

    let children = &*Box::leak(Box::new(Children::default()));
    let agent = init.agent.as_ref().map(|port| Agent::open(port, children)).transpose()?;
    let starting = agent.clone();
    thread::spawn(move || start(init, children, starting));

    // Linux hands over the lowest pending signal first, so the agent hears of a `reboot` before it
    // hears that the command has ended.
    let mode = loop {
        match signals.wait()? {
            Signal::SIGCHLD => children.reap(),
            Signal::SIGTERM => break RebootMode::RB_AUTOBOOT,
            _ => break RebootMode::RB_POWER_OFF,
        }
    };
    children.close();
    agent.inspect(|agent| agent.going_down());
    stop(children);
    match reboot(mode)? {}
}

fn start(init: &'static Init, children: &'static Children, agent: Option<Arc<Agent>>) {
    let result = set_up(init, children);
    match &result {
        Ok(()) => {
            for daemon in &init.daemons {
                keep_running(children, move || Ok(children::command(daemon)));
            }
            await_files(&init.awaited);
        }
        Err(error) => eprintln!("init: {error:#}"),
    }
    if init.shell {
        keep_running(children, sys::console_shell);
    }
    if let Some(agent) = agent {
        agent.serve(result.is_ok());
    }
}

fn await_files(paths: &[String]) {
    let begun = Instant::now();
    while !paths.iter().all(|path| Path::new(path).exists()) && begun.elapsed() < AWAIT_LIMIT {
        thread::sleep(Duration::from_millis(10));
    }
}

fn set_up(init: &Init, children: &Children) -> Result<()> {
    init.mounts.iter().try_for_each(std::fs::create_dir_all)?;
    let applets: Argv = ["busybox", "--install", "-s"].map(String::from).into();
    [&applets].into_iter().chain(&init.setup).try_for_each(|step| {
        let line = step.join(" ");
        let status = children.run(children::command(step).stdin(Stdio::null()));
        let status = status.with_context(|| format!("cannot run `{line}`"))?;
        ensure!(status == 0, "`{line}` ended with status {status}");
        Ok(())
    })?;
    init.settings
        .iter()
        .try_for_each(|(file, value)| std::fs::write(file, value).context(file.clone()))
}

fn keep_running(
    children: &'static Children,
    command: impl Fn() -> Result<std::process::Command> + Send + 'static,
) {
    thread::spawn(move || {
        while !children.is_closed() {
            let begun = Instant::now();
            if let Err(error) = command().and_then(|mut command| children.run(&mut command)) {
                return eprintln!("init: {error:#}");
            }
            thread::sleep(RESPAWN_PAUSE.saturating_sub(begun.elapsed()));
        }
    });
}

fn stop(children: &Children) {
    children.hang_up();
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        // It fails only when no process is left.
        _ = kill(Pid::from_raw(-1), signal);
        let begun = Instant::now();
        while begun.elapsed() < EXIT_LIMIT {
            match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
                Err(Errno::ECHILD) => break,
                Ok(WaitStatus::StillAlive) => thread::sleep(Duration::from_millis(2)),
                _ => {}
            }
        }
    }
    root::unmount_disks();
    sync();
}
