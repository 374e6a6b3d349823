//! The workloads, on a subject that is up.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use trestle::run::qemu::Peripherals;

use crate::namespace::HOST;
use crate::programs::{self, after};
use crate::rig::Rig;
use crate::subject::{PROBE, Subject, VM};

/// Where QEMU's `virt` machine has its PL061.
const GPIO: u64 = 0x0903_0000;

/// A kind of request that can be made a given number of times.
#[derive(Clone, Copy)]
pub enum Requests {
    Reads { depth: u32 },
    RoundTrips,
}

impl Rig<'_> {
    pub fn iperf3(&mut self, options: &str) -> Result<f64> {
        programs::iperf3(&mut self.machine, VM, HOST, self.bench.seconds, options)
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

    fn fio(&mut self, job: &str) -> Result<(f64, f64)> {
        if !std::mem::replace(&mut self.is_disk_filled, true) {
            programs::fill(&mut self.machine, VM, self.subject.disk())?;
        }
        let size = if self.subject == Subject::TrestleSparse { "--size=100g" } else { "" };
        programs::fio(&mut self.machine, VM, self.subject.disk(), &format!("{job} {size}"))
    }

    pub fn direct(&mut self, pattern: &str, block: &str, depth: u32) -> Result<(f64, f64)> {
        let time = format!("--time_based --runtime={}", self.bench.seconds);
        self.fio(&format!("--direct=1 --ioengine=libaio --norandommap --rw={pattern} --bs={block} --iodepth={depth} {time}"))
    }

    /// The job in TII's paper, in MiB/s.
    pub fn posixaio(&mut self, block: &str) -> Result<f64> {
        Ok(self.fio(&programs::posixaio_job(block))?.1)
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
        let mut layout = self.layout.clone().context("only Trestle has a system file")?;
        layout.system.vms[1].cmdline = Some("changed".into());
        let begun = Instant::now();
        self.bench.launch(&layout, &Peripherals::new(self.folder.path(), String::new()))?;
        Ok(begun.elapsed().as_secs_f64())
    }

    /// The longest that a read takes, in seconds, when the service VM runs `strike` under it.
    pub fn pause(&mut self, strike: &str) -> Result<f64> {
        self.run(
            "fio --name=pause --filename=/dev/vda --direct=1 --rw=randread --time_based \
                 --runtime=1h --thread --output-format=json >pause.json &
             read before rest </sys/block/vda/stat
             until read now rest </sys/block/vda/stat; [ $now -gt $((before + 100)) ]; do sleep 0.1; done",
        )?;
        // A service VM that goes down may not get to answer.
        let outcome = self.machine.capture("io", strike);
        ensure!(!outcome.is_ok_and(|it| it.status != 0), "`{strike}` failed");
        let report = self.run(
            "sleep 2; kill $(pidof fio); while pidof fio >/dev/null; do sleep 0.1; done
             sed -n '/^{/,$p' pause.json | tr -d ' \\n'",
        )?;
        self.machine.wait_until_up("io")?;
        let job = serde_json::from_str::<serde_json::Value>(&report)?["jobs"][0].take();
        ensure!(job["error"] == 0, "{job}");
        Ok(job["read"]["lat_ns"]["max"].as_f64().context(report)? * 1e-9)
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
