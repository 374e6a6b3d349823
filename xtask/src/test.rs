//! `cargo xtask test`: the host tests, then the system tests.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Result, ensure};
use libtest_mimic::Trial;
use system_plan::Hypervisor;
use trestle::build::Builder;
use trestle::host::cache::Cache;
use trestle::host::process::{CommandOutcome, command};
use trestle::host::sdk::Sdk;
use trestle::host::tools::{self, Tool};
use trestle::run::Platform;

use crate::system::{self, Lab};

const TEST_TOOLS: &[Tool] = &[
    ("ip", "iproute2"),
    ("qemu-img", "qemu-utils"),
    ("qemu-storage-daemon", "qemu-system-common"),
];

#[derive(clap::Args)]
pub struct Arguments {
    /// Fail if the seL4 tests cannot run
    #[arg(long)]
    require_sel4: bool,
    /// Add the system tests that take minutes each
    #[arg(long)]
    long: bool,
    /// Run only the system tests whose names contain one of these
    filters: Vec<String>,
}

#[derive(Default)]
struct Tally {
    passed: AtomicUsize,
    failed: AtomicUsize,
}

impl Arguments {
    pub fn run(self) -> Result<u8> {
        let cache = Cache::open()?;
        let needed = [tools::BUILD_TOOLS, tools::DOWNLOAD_TOOLS, tools::RUN_TOOLS, TEST_TOOLS];
        tools::install(&cache, &needed)?;
        let sdk = match Sdk::get(&cache) {
            Err(error) if self.require_sel4 => return Err(error),
            sdk => sdk,
        };
        let is_all = self.filters.is_empty();
        if is_all {
            let mut cargo = crate::cargo();
            cargo.args(["test", "--workspace", "--all-targets", "--locked"]);
            // The ignored tests make a tap in a network namespace, which not every machine allows.
            let probe =
                command("unshare").args(["--net", "ip", "tuntap", "add", "mode", "tap"]).read();
            cargo.args(["--", "--include-ignored"].iter().filter(|_| probe.is_ok()));
            ensure!(cargo.status()?.success(), "host tests failed");
        }

        let builder = Arc::new(Builder::new(cache)?);
        let platforms =
            [(Hypervisor::Sel4, sdk.map(Platform::Sel4)), (Hypervisor::Kvm, Ok(Platform::Kvm))];
        let (mut trials, mut tallies) = (Vec::new(), Vec::new());
        for (hypervisor, platform) in &platforms {
            let tally = Arc::new(Tally::default());
            let wanted = system::tests().into_iter().filter(|test| test.tier.runs_on(*hypervisor));
            let wanted = wanted.filter(|test| !test.is_long || self.long || !is_all);
            let named = wanted.map(|test| (format!("{hypervisor}::{}", test.name), test));
            let chosen: Vec<_> = named
                .filter(|(name, _)| is_all || self.filters.iter().any(|text| name.contains(text)))
                .collect();
            tallies.push((tally.clone(), chosen.len()));
            for (name, test) in chosen {
                let (builder, tally, usable) =
                    (builder.clone(), tally.clone(), platform.as_ref().ok().cloned());
                let trial = Trial::test(name, move || {
                    tally.failed.fetch_add(1, Ordering::Relaxed);
                    Lab::run(builder, usable.expect("otherwise it is ignored"), &test)?;
                    tally.failed.fetch_sub(1, Ordering::Relaxed);
                    tally.passed.fetch_add(1, Ordering::Relaxed);
                    Ok(())
                });
                trials.push(trial.with_ignored_flag(platform.is_err()));
            }
        }
        ensure!(!trials.is_empty(), "no system test has such a name");
        let conclusion = libtest_mimic::run(&Default::default(), trials);

        for (hypervisor, platform) in &platforms {
            if let Err(reason) = platform {
                println!("The {hypervisor} tests were skipped, because {reason:#}\n");
            }
        }
        for ((hypervisor, _), (tally, total)) in platforms.iter().zip(tallies) {
            let [passed, failed] =
                [&tally.passed, &tally.failed].map(|count| count.load(Ordering::Relaxed));
            println!(
                "{hypervisor}: {passed} passed, {failed} failed, {} skipped",
                total - passed - failed
            );
        }
        Ok(conclusion.has_failed().into())
    }
}
