//! A network namespace of our own, with a tap for the emulated board and nothing else.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use trestle::host::process::{Background, command, join_namespaces};

pub const HOST: &str = "192.168.50.1";
pub const NETDEV: &str = "tap,ifname=board,script=no,downscript=no,vnet_hdr=on";

pub struct Namespace {
    /// The first keeps the namespace alive.
    processes: Vec<Background>,
    is_root: bool,
}

impl Namespace {
    pub fn new() -> Result<Self> {
        let is_root = nix::unistd::geteuid().is_root();
        let script = format!(
            "PATH=$PATH:/usr/sbin; ip link set lo up; ip tuntap add board mode tap vnet_hdr
             ip address add {HOST}/24 dev board; ip link set board up; echo ready; exec sleep infinity"
        );
        let mut unshare = command("unshare");
        unshare.args((!is_root).then_some("--map-root-user")).args(["--net", "sh", "-ec", &script]);
        let mut holder = unshare.stdout(Stdio::piped()).spawn()?;
        let mut line = String::new();
        BufReader::new(holder.stdout.take().context("no pipe")?).read_line(&mut line)?;
        let namespace = Self { processes: vec![Background(holder)], is_root };
        ensure!(line == "ready\n", "cannot make a network namespace with a tap; try as root");
        Ok(namespace)
    }

    pub fn enter(&self, command: &mut Command) -> Result<()> {
        let kinds: &[&str] = if self.is_root { &["net"] } else { &["user", "net"] };
        let files = kinds
            .iter()
            .map(|kind| File::open(format!("/proc/{}/ns/{kind}", self.processes[0].0.id())));
        join_namespaces(command, files.collect::<Result<_, _>>()?);
        Ok(())
    }

    /// Runs `server` in here until this is dropped.
    pub fn serve(&mut self, server: &mut Command) -> Result<()> {
        self.enter(server)?;
        self.processes.push(Background::start(server)?);
        Ok(())
    }
}
