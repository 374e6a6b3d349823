//! Process 1 of a built-in VM. BusyBox's `reboot`, `poweroff` and `halt` signal it.

mod agent;
mod application;
mod children;
mod copy;
mod disk;
mod identity;
mod notice;
mod own_init;
mod root;
mod service;
mod steps;
mod supervision;
mod sys;

use std::io::Write;
use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use agent::Agent;
use anyhow::{Context, Result};
use children::Children;
use identity::Identity;
use nix::sys::reboot::{RebootMode, reboot};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::unistd::{Pid, gethostname, sethostname, sync};
use own_init::OwnInit;
use post::{Access, Post, flag};
use service_manifest::{INIT_MANIFEST, Init, Service, Step, Values, expand};

/// How long to wait for a device or a DHCP lease before going on without it.
const AWAIT_LIMIT: Duration = Duration::from_secs(10);
const EXIT_LIMIT: Duration = Duration::from_secs(5);
const RESPAWN_PAUSE: Duration = Duration::from_millis(200);

/// What every thread shares.
struct Vm {
    init: Init,
    container: Option<Service>,
    children: Children,
    own_init: Option<OwnInit>,
    post: Option<Post>,
}

/// On the console, in one write, so that no other thread's words land in the line.
fn say(line: impl std::fmt::Display) {
    _ = std::io::stderr().write_all(format!("{line}\n").as_bytes());
}

fn main() -> Result<()> {
    copy::run_if_asked();
    let user_files = root::enter().context("cannot mount the root")?;
    let init: Init = serde_json::from_slice(&std::fs::read(INIT_MANIFEST)?)?;
    sethostname(&init.hostname)?;
    let post = init.post.map(Post::map).transpose()?;
    post.inspect(|post| post.say(flag::UP));
    let mut vm = Vm { init, post, container: None, children: Children::default(), own_init: None };
    let prepared = prepare_root(&mut vm, user_files);

    let signals = [Signal::SIGCHLD, Signal::SIGTERM, Signal::SIGUSR1, Signal::SIGUSR2];
    let signals = SigSet::from_iter(signals);
    signals.thread_block()?;
    let vm = &*Box::leak(Box::new(vm));
    vm.init.watchdog_seconds.map(supervision::feed_watchdog).transpose()?;
    supervision::watch_power_button();
    await_files(vm.init.devices.iter().map(Path::new));
    let agent = vm.init.agent.as_ref().map(|port| Agent::open(port, vm)).transpose()?;
    let starting = agent.clone();
    thread::spawn(move || start(vm, prepared, starting));

    // Linux hands over the lowest pending signal first, so the agent hears of a `reboot` before it
    // hears that the command has ended.
    let mode = loop {
        match (signals.wait()?, vm.own_init.as_ref().filter(|it| it.has_started())) {
            (Signal::SIGCHLD, _) => _ = vm.children.reap(),
            // That init is ending every process, and waits for this one too.
            (Signal::SIGTERM, Some(_)) => {
                vm.children.close();
                agent.inspect(|agent| agent.cut_short());
                // Not every init unmounts what it has not mounted.
                reap_until(own_init::are_others_gone, &vm.children);
                root::unmount_disks();
                return Ok(());
            }
            (_, Some(own_init)) => own_init.power_off(&vm.children),
            (Signal::SIGTERM, None) => break RebootMode::RB_AUTOBOOT,
            (_, None) => break RebootMode::RB_POWER_OFF,
        }
    };
    vm.children.close();
    agent.inspect(|agent| agent.going_down());
    stop(&vm.children);
    match reboot(mode)? {}
}

/// Comes before any thread starts, as it may fork.
fn prepare_root(vm: &mut Vm, user_files: root::UserFiles) -> Result<()> {
    let application = vm.init.application.as_ref();
    let load = || vm.init.modules.iter().try_for_each(|module| steps::load_module(module));
    let has_input = vm.init.modules.iter().any(|module| module.ends_with("/virtio_input.ko"));
    if has_input { supervision::ahead_of_power_button(load) } else { load() }?;
    if let Some(application) = application {
        vm.container = application::enter(application, &vm.init.hostname)?;
        vm.children.use_application(vm.container.as_ref());
    }
    identity::write_machine_id(&vm.init.hostname)?;
    user_files.move_into_root().context("cannot add the `files`")?;
    if application.is_some_and(|it| it.container.is_none()) {
        vm.own_init = Some(OwnInit::fork()?);
    }
    Ok(())
}

fn start(vm: &'static Vm, prepared: Result<()>, agent: Option<Arc<Agent>>) {
    let result = prepared.and_then(|()| set_up(vm));
    if let Err(error) = &result {
        say(format_args!("init: {error:#}; nothing more is started"));
    }
    // A root's own init has the console.
    let has_shell = ["/bin/sh", "/usr/bin/sh"].iter().any(|path| Path::new(path).exists());
    if vm.init.shell && has_shell && (vm.own_init.is_none() || result.is_err()) {
        keep_running(&vm.children, || sys::console_shell(&vm.children));
    }
    let greet = |is_ready| {
        vm.post.filter(|_| is_ready).inspect(|post| post.say(flag::READY));
        agent.iter().for_each(|agent| agent.greet(is_ready));
    };
    let services = vm.container.iter().chain(&vm.init.services).filter(|_| result.is_ok());
    let started = services.map(|service| service::start(service, &vm.children));
    let late: Vec<_> = started.filter(|service| !service.becomes_ready_in_time()).collect();
    greet(result.is_ok() && late.is_empty());
    if let Some(agent) = agent.clone() {
        thread::spawn(move || agent.serve());
    }
    if !late.is_empty() {
        late.iter().for_each(|service| service.await_late());
        greet(true);
    }
}

fn await_files(paths: impl Iterator<Item = impl AsRef<Path>> + Clone) {
    let begun = Instant::now();
    while !paths.clone().all(|path| path.as_ref().exists()) && begun.elapsed() < AWAIT_LIMIT {
        thread::sleep(Duration::from_millis(10));
    }
}

fn set_up(vm: &'static Vm) -> Result<()> {
    let Vm { init, children, .. } = vm;
    init.notice.map(|address| post::map(address, Access::Read).map(notice::follow)).transpose()?;
    let user = vm.container.as_ref().and_then(|it| it.process.user.as_deref());
    let has_disks = init.setup.iter().any(|step| matches!(step, Step::MountDisk { .. }));
    let owner = user.filter(|_| has_disks).map(Identity::find).transpose()?;
    init.setup.iter().try_for_each(|step| steps::take(step, children, owner.as_ref()))?;
    if init.application.is_none() {
        identity::make_default_tls_key(&init.hostname, children)?;
    }
    let values = Values::from([("hostname".into(), gethostname()?.display().to_string())]);
    for argv in &init.daemons {
        let argv = Vec::from_iter(argv.iter().map(|word| expand(word, &values)));
        keep_running(children, move || Ok(children.built_in_command(&argv)));
    }
    await_files(init.awaited.iter().map(|path| children.built_in_path(path)));
    for argv in &init.startup {
        children.succeed(children.command(argv), argv)?;
    }
    vm.own_init.as_ref().map_or(Ok(()), |own_init| own_init.start(children))
}

fn keep_running(
    children: &'static Children,
    command: impl Fn() -> Result<std::process::Command> + Send + 'static,
) {
    thread::spawn(move || {
        while !children.is_closed() {
            let begun = Instant::now();
            if let Err(error) = command().and_then(|mut command| children.run(&mut command)) {
                return say(format_args!("init: {error:#}"));
            }
            thread::sleep(RESPAWN_PAUSE.saturating_sub(begun.elapsed()));
        }
    });
}

fn stop(children: &Children) {
    if children.send_stop_signals() {
        reap_until(|| !children.has_stop_signals(), children);
    }
    children.hang_up();
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        // It fails only when no process is left.
        _ = kill(Pid::from_raw(-1), signal);
        reap_until(|| !children.reap(), children);
    }
    root::unmount_disks();
    sync();
}

fn reap_until(is_done: impl Fn() -> bool, children: &Children) {
    let begun = Instant::now();
    while !is_done() && begun.elapsed() < EXIT_LIMIT {
        thread::sleep(Duration::from_millis(2));
        children.reap();
    }
}
