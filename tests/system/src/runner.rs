//! Choosing the tests, running them on each hypervisor, and counting the results.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Result, ensure};
use libtest_mimic::Trial;
use system_plan::Hypervisor;
use trestle::build::Builder;
use trestle::host::cache::Cache;
use trestle::host::sdk::Sdk;
use trestle::run::Platform;

use crate::{Lab, Test, Tier};

pub struct Choice {
    /// If there are any, a test's name has to contain one of them.
    pub filters: Vec<String>,
    pub includes_long: bool,
}

#[derive(Default)]
struct Tally {
    passed: AtomicUsize,
    failed: AtomicUsize,
}

/// True if none failed. Without an SDK the seL4 tests are skipped, with the reason.
pub fn run(cache: Cache, sdk: Result<Sdk>, choice: &Choice) -> Result<bool> {
    let (is_all, has_sdk) = (choice.filters.is_empty(), sdk.is_ok());
    let builder = Arc::new(Builder::new(cache)?);
    let platforms =
        [(Hypervisor::Sel4, sdk.map(Platform::Sel4)), (Hypervisor::Kvm, Ok(Platform::Kvm))];
    let (mut trials, mut tallies) = (Vec::new(), Vec::new());
    for (hypervisor, platform) in &platforms {
        let tally = Arc::new(Tally::default());
        let wanted = crate::tests().into_iter().filter(|test| test.tier.runs_on(*hypervisor));
        let is_repeat =
            |test: &Test| has_sdk && *hypervisor == Hypervisor::Kvm && test.tier == Tier::Core;
        let is_default = |test: &Test| !test.is_long && !is_repeat(test);
        let wanted = wanted.filter(|test| is_default(test) || choice.includes_long || !is_all);
        let named = wanted.map(|test| (format!("{hypervisor}::{}", test.name), test));
        let chosen: Vec<_> = named
            .filter(|(name, _)| is_all || choice.filters.iter().any(|text| name.contains(text)))
            .collect();
        tallies.push((tally.clone(), chosen.len()));
        for (name, test) in chosen {
            let is_possible = (test.requirement)()
                .inspect_err(|reason| println!("{name} is skipped, because {reason:#}"))
                .is_ok();
            let (builder, tally, usable) =
                (builder.clone(), tally.clone(), platform.as_ref().ok().cloned());
            let trial = Trial::test(name, move || {
                tally.failed.fetch_add(1, Ordering::Relaxed);
                let outcome = Lab::run(builder, usable.expect("otherwise it is ignored"), &test);
                // At once, as the run may be cut off before its summary.
                outcome.map_err(|report| {
                    println!("---- {} ----\n{report}", test.name);
                    "see above"
                })?;
                tally.failed.fetch_sub(1, Ordering::Relaxed);
                tally.passed.fetch_add(1, Ordering::Relaxed);
                Ok(())
            });
            trials.push(trial.with_ignored_flag(platform.is_err() || !is_possible));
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
    Ok(!conclusion.has_failed())
}
