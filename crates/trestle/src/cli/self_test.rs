//! Finding out which of a running board's devices work.

use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;
use system_plan::Layout;
use system_plan::device_type::Protocol;

use super::{BoardArgument, ModelArgument, SystemArgument};
use crate::run::Machine;

#[derive(clap::Args)]
pub struct Arguments {
    /// The board's serial port, or an emulator's socket
    #[arg(long, value_name = "PATH")]
    serial: PathBuf,
    #[command(flatten)]
    board: BoardArgument,
    #[command(flatten)]
    model: ModelArgument,
    #[command(flatten)]
    system: SystemArgument,
    /// How long to wait for each VM and each check
    #[arg(long, value_name = "SECONDS", default_value_t = 120)]
    timeout: u32,
}

/// A name and a shell command for each thing that a VM has. None of them writes to a disk.
fn checks(layout: &Layout, vm: usize) -> Vec<(String, String)> {
    let mut checks = vec![("timer".to_owned(), "sleep 1".to_owned())];
    for name in &layout.vms[vm].hardware {
        checks
            .extend(layout.board.devices[name].self_test.clone().map(|test| (name.clone(), test)));
    }
    let (mut disks, mut nics) = ('a'..='z', 0..);
    for (number, device) in layout.system.vms[vm].devices.iter().enumerate() {
        checks.extend(match device.description.protocol {
            Protocol::Block => disks.next().map(|letter| {
                (
                    format!("vd{letter}"),
                    format!("dd if=/dev/vd{letter} of=/dev/null count=1 iflag=direct"),
                )
            }),
            Protocol::Plain => Some((
                device.type_name.to_string(),
                format!("ls /sys/bus/virtio/devices/virtio{number}/driver"),
            )),
            Protocol::Net => nics.next().map(|number: u32| {
                (
                    format!("eth{number}"),
                    format!("grep -v '^0$' /sys/class/net/eth{number}/statistics/rx_packets"),
                )
            }),
        });
    }
    checks
}

impl Arguments {
    /// Returns whether everything works.
    pub fn run(self) -> Result<bool> {
        let layout = self.system.layout(self.model.board(&self.board.board)?)?;
        let mut machine = Machine::on_serial_port(&self.serial, &layout)?;
        let mut all_work = true;
        for vm in 0..layout.vms.len() {
            let name = layout.name(vm);
            for (what, script) in
                [("boot".to_owned(), "true".to_owned())].into_iter().chain(checks(&layout, vm))
            {
                machine.deadline = Some(Instant::now() + Duration::from_secs(self.timeout.into()));
                let outcome = machine.capture(name, &script);
                let verdict = match &outcome {
                    Ok(result) if result.status == 0 => "works".into(),
                    Ok(result) => format!(
                        "FAILS: `{script}` ended with {}. {}",
                        result.status,
                        result.errors.trim()
                    ),
                    Err(error) => format!("FAILS: {error:#}"),
                };
                all_work &= verdict == "works";
                writeln!(std::io::stdout(), "{name}: {what} {verdict}")?;
                if outcome.is_err() {
                    break;
                }
            }
        }
        Ok(all_work)
    }
}
