//! Process 1 of a built-in VM. BusyBox's `reboot`, `poweroff` and `halt` signal it.

mod agent;
mod children;
mod root;
mod steps;
mod supervision;
mod sys;

use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use agent::Agent;
use anyhow::{Context, Result};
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
    init.watchdog_seconds.map(supervision::feed_watchdog).transpose()?;
    supervision::watch_power_button();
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
    if let Err(error) = &result {
        eprintln!("init: {error:#}");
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

fn set_up(init: &'static Init, children: &'static Children) -> Result<()> {
    let keep_all_running = |commands: &'static [Argv]| {
        commands
            .iter()
            .for_each(|argv| keep_running(children, move || Ok(children::command(argv))));
    };
    init.setup.iter().try_for_each(|step| steps::take(step, children))?;
    keep_all_running(&init.daemons);
    await_files(&init.awaited);
    init.startup.iter().try_for_each(|argv| steps::run(argv, children))?;
    keep_all_running(&init.services);
    Ok(())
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
