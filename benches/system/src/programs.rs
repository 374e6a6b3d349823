//! Running iperf3 and fio in a VM, and reading their figures.

use anyhow::{Context, Result};
use trestle::run::Machine;

pub const SERVERS: [&str; 2] = ["iperf3", "netperf"];
pub const DISK_MIB: usize = 128;
/// Starts the names of the rows that repeat TII's fio table.
pub const POSIXAIO: &str = "posixaio-";

/// The number that follows `label` in `text`.
pub fn after(text: &str, label: &str) -> Result<f64> {
    let word = text.split_once(label).and_then(|(_, rest)| rest.split_whitespace().next());
    let number = word.and_then(|word| word.trim_end_matches(char::is_alphabetic).parse().ok());
    number.with_context(|| format!("no figure after {label:?} in:\n{text}"))
}

/// Mbit/s, as the receiver counted them.
pub fn iperf3(
    machine: &mut Machine,
    vm: &str,
    server: &str,
    seconds: u32,
    options: &str,
) -> Result<f64> {
    let run = format!("iperf3 -c {server} -f m -i 0 -t {seconds} {options}");
    after(&machine.run(vm, &format!("{run} | grep -E 'receiver|error' | tail -n 1"))?, "Bytes")
}

/// Reads and writes together: requests and MiB each second.
pub fn fio(machine: &mut Machine, vm: &str, disk: &str, job: &str) -> Result<(f64, f64)> {
    let run =
        format!("fio --name=job --filename={disk} --size={DISK_MIB}m --output-format=terse {job}");
    let output = machine.run(vm, &format!("set -o pipefail; {run} | cut -d ';' -f 7,8,48,49"))?;
    let fields: Vec<f64> =
        output.trim().split(';').filter_map(|field| field.parse().ok()).collect();
    let [read_kib, reads, written_kib, writes] = fields[..] else {
        anyhow::bail!("fio said {output:?}")
    };
    Ok((reads + writes, (read_kib + written_kib) / 1024.0))
}

/// Writes the disk once, as a first write costs more than later ones.
pub fn fill(machine: &mut Machine, vm: &str, disk: &str) -> Result<()> {
    fio(machine, vm, disk, "--rw=write --bs=1m --direct=1 --end_fsync=1").map(drop)
}

pub fn posixaio_job(block: &str) -> String {
    format!("--ioengine=posixaio --rw=randwrite --bs={block} --size=64m --end_fsync=1")
}
