//! The tables of TII's paper on a real board, driven through its serial port.

use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::fs::FileTypeExt;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Error, Result};
use system_plan::{Board, Hypervisor, Layout, System};
use trestle::build::debian::HostPackages;
use trestle::host::cache::Cache;
use trestle::host::process::Background;
use trestle::host::tools;
use trestle::run::Machine;
use trestle::status::say;

use crate::programs::{self, POSIXAIO};
use crate::results::Results;
use crate::rig::PATIENCE;
use crate::rows::Row;
use crate::subject::Subject;

const SYSTEM: &str = include_str!("../../../images/systems/bench.toml");

#[derive(clap::Args)]
#[group(skip)]
pub struct Arguments {
    /// Measure a board that runs images/systems/bench.toml, through this serial port or socket
    #[arg(long, value_name = "PATH", requires = "server")]
    pub serial: Option<PathBuf>,
    /// This machine's address on the board's network, where iperf3 will listen
    #[arg(long, value_name = "ADDRESS", requires = "serial")]
    server: Option<Ipv4Addr>,
    /// The address at which the board reaches that server, if it is another
    #[arg(long, value_name = "ADDRESS", requires = "serial")]
    seen_as: Option<Ipv4Addr>,
}

impl Arguments {
    pub fn measure(&self, rows: &[Row], rounds: u32, seconds: u32) -> Result<Results> {
        let (serial, address) =
            self.serial.as_ref().zip(self.server).context("no board was named")?;
        let cache = Cache::open()?;
        tools::install(&cache, &[tools::BUILD_TOOLS])?;
        let port = TcpListener::bind((address, 0))
            .with_context(|| format!("cannot listen on {address}"))?
            .local_addr()?
            .port();
        let mut iperf3 = HostPackages::get(&cache, &programs::SERVERS)?.command("iperf3");
        let _server = Background::start(iperf3.args([
            "--server",
            "--bind",
            &address.to_string(),
            "--port",
            &port.to_string(),
        ]))?;
        let server = format!("{} -p {port}", self.seen_as.unwrap_or(address));

        // Only the VMs' names matter here, and those are the same on every board.
        let board = Board::real("qemu-virt", None).map_err(Error::msg)?;
        let layout =
            Layout::new(System::parse("bench.toml", SYSTEM, None)?, board, Hypervisor::Sel4)?;
        let mut machine = Machine::on_serial_port(serial, &layout)?;
        machine.deadline = Some(Instant::now() + PATIENCE);
        machine.wait_until_up("guest")?;
        machine.counters("guest").context("only a VMM on seL4 answers this")?;
        programs::fill(&mut machine, "guest", "/dev/vda")?;

        let mut results = Results::default();
        let place = if serial.metadata()?.file_type().is_socket() {
            "Emulated: a board behind a socket"
        } else {
            "A real board"
        };
        results.method = format!("{place}, {rounds} rounds, {seconds} s a workload");
        for row in rows.iter().cycle().take(rows.len() * rounds as usize) {
            for (subject, vm) in [
                (Subject::Service, "io"),
                (Subject::Trestle, "vhost"),
                (Subject::TrestleOther, "guest"),
            ] {
                machine.deadline = Some(Instant::now() + PATIENCE);
                let value = match (row.name, row.name.strip_prefix(POSIXAIO)) {
                    ("tcp-tx", _) => programs::iperf3(&mut machine, vm, &server, seconds, "")?,
                    ("tcp-rx", _) => programs::iperf3(&mut machine, vm, &server, seconds, "-R")?,
                    (_, Some(block)) if subject == Subject::Trestle => {
                        programs::fio(
                            &mut machine,
                            "guest",
                            "/dev/vda",
                            &programs::posixaio_job(block),
                        )?
                        .1
                    }
                    _ => continue,
                };
                say(format_args!("{} on {subject}: {value:.2} {}", row.name, row.unit));
                results.add(row.name, subject, value);
            }
        }
        Ok(results)
    }
}
