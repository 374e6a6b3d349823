//! Running the benchmark programs, and reading their figures.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde_json::Value;
use trestle::run::qemu::Peripherals;

use super::namespace::HOST;
use super::rig::{DISK_MIB, Rig};
use super::subject::{PROBE, Subject};

const MIB: f64 = (1 << 20) as f64;
/// Where QEMU's `virt` machine has its PL061.
const GPIO: u64 = 0x0903_0000;

/// The number that follows `label` in `text`.
fn after(text: &str, label: &str) -> Result<f64> {
    let word = text.split_once(label).and_then(|(_, rest)| rest.split_whitespace().next());
    let number = word.and_then(|word| word.trim_end_matches(char::is_alphabetic).parse().ok());
    number.with_context(|| format!("no figure after {label:?} in:\n{text}"))
}

/// A kind of request that can be made a given number of times.
#[derive(Clone, Copy)]
pub enum Requests {
    Reads { depth: u32 },
    RoundTrips,
}

impl Rig<'_> {
    /// Mbit/s, as the receiver counted them.
    pub fn iperf3(&mut self, options: &str) -> Result<f64> {
        let run = format!("iperf3 -c {HOST} -f m -i 0 -t {} {options}", self.bench.seconds);
        let output = self.run(&format!("{run} | grep receiver | tail -n 1"))?;
        after(&output, "Bytes")
    }

    fn netperf(&mut self, length: &str) -> Result<f64> {
        Ok(self
            .run(&format!("netperf -H {HOST} -t TCP_RR -P 0 -v 0 -l {length}"))?
            .trim()
            .parse()?)
    }

    pub fn round_trips(&mut self) -> Result<f64> {
        self.netperf(&self.bench.seconds.to_string())
    }

    /// Reads and writes together: requests and MiB each second.
    fn fio(&mut self, options: &str) -> Result<(f64, f64)> {
        let size = if self.subject == Subject::TrestleSparse {
            "100g".into()
        } else {
            format!("{DISK_MIB}m")
        };
        let fio = format!(
            "fio --name=job --filename={} --size={size} --output-format=terse",
            self.subject.disk()
        );
        if !std::mem::replace(&mut self.is_disk_filled, true) {
            self.run(&format!("{fio} --rw=write --bs=1m --direct=1 --end_fsync=1"))?;
        }
        let output = self.run(&format!("{fio} {options} | cut -d ';' -f 7,8,48,49"))?;
        let fields: Value = serde_json::from_str(&format!("[{}]", output.replace(';', ",")))?;
        let sum = |first: usize| Some(fields[first].as_f64()? + fields[first + 2].as_f64()?);
        let (kib, iops) = sum(0).zip(sum(1)).with_context(|| format!("fio said {output:?}"))?;
        Ok((iops, kib * 1024.0 / MIB))
    }

    pub fn direct(&mut self, pattern: &str, block: &str, depth: u32) -> Result<(f64, f64)> {
        let time = format!("--time_based --runtime={}", self.bench.seconds);
        self.fio(&format!("--direct=1 --ioengine=libaio --norandommap --rw={pattern} --bs={block} --iodepth={depth} {time}"))
    }

    /// The job in TII's paper, in MiB/s.
    pub fn posixaio(&mut self, block: &str) -> Result<f64> {
        Ok(self
            .fio(&format!(
                "--ioengine=posixaio --rw=randwrite --bs={block} --size=64m --end_fsync=1"
            ))?
            .1)
    }

    pub fn sysbench(&mut self, test: &str) -> Result<f64> {
        let output =
            self.run(&format!("sysbench {test} --time={} run", self.bench.seconds.min(2)))?;
        Ok(after(&output, "total number of events:")? / after(&output, "total time:")?)
    }

    pub fn cyclictest(&mut self) -> Result<f64> {
        after(
            &self.run(&format!("cyclictest -q -m -p 90 -i 1000 -D {}", self.bench.seconds))?,
            "Avg:",
        )
    }

    /// Per cent of a host core.
    pub fn idle(&mut self) -> Result<f64> {
        // Linux has work left for a few seconds after it boots.
        std::thread::sleep(Duration::from_secs(6));
        let (before, begun) = (self.host_time()?, Instant::now());
        std::thread::sleep(Duration::from_secs(self.bench.seconds.into()));
        Ok(100.0 * (self.host_time()? - before) / begun.elapsed().as_secs_f64())
    }

    pub fn interrupt_latency(&mut self) -> Result<f64> {
        Ok(self.run(&format!("{PROBE} {GPIO}"))?.trim().parse()?)
    }

    /// KiB/s.
    pub fn console(&mut self) -> Result<f64> {
        let begun = Instant::now();
        self.run("yes 0123456789012345678901234567890 | head -c 65536 >/dev/ttyAMA0")?;
        Ok(64.0 / begun.elapsed().as_secs_f64())
    }

    /// Seconds to build the image again after a change to the guest's command line.
    pub fn rebuild(&mut self) -> Result<f64> {
        let mut plan = self.plan.clone().context("only Trestle has a system file")?;
        plan.system.vms[1].cmdline = Some("changed".into());
        let begun = Instant::now();
        self.bench.launch(&plan, &Peripherals::new(self.folder.path(), String::new()))?;
        Ok(begun.elapsed().as_secs_f64())
    }

    /// How far `meter` moves for each request. Two runs of different lengths cancel the start-up.
    pub fn per_request(
        &mut self,
        requests: Requests,
        meter: fn(&mut Self) -> Result<f64>,
    ) -> Result<f64> {
        let mut cost = |count: u32| -> Result<f64> {
            let before = meter(self)?;
            match requests {
                Requests::RoundTrips => self.netperf(&format!("-{count}"))?,
                Requests::Reads { depth } => {
                    let job = "--direct=1 --ioengine=libaio --rw=randread --bs=4k";
                    self.fio(&format!("{job} --iodepth={depth} --number_ios={count}"))?.0
                }
            };
            Ok(meter(self)? - before)
        };
        cost(100)?;
        let few = cost(100)?;
        Ok((cost(4100)? - few) / 4000.0)
    }
}
