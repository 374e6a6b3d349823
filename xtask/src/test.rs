//! `cargo xtask test`: the host tests, then the system tests.

use anyhow::{Result, ensure};
use trestle::host::cache::Cache;
use trestle::host::process::{CommandOutcome, command};
use trestle::host::sdk::Sdk;
use trestle::host::tools::{self, Tool};

const TEST_TOOLS: &[Tool] = &[
    tools::BZIP2,
    tools::ZSTD,
    ("ip", "iproute2"),
    ("losetup", "mount"),
    ("strace", "strace"),
    ("qemu-img", "qemu-utils"),
    ("qemu-storage-daemon", "qemu-system-common"),
];

#[derive(clap::Args)]
pub struct Arguments {
    /// Fail if the seL4 tests cannot run
    #[arg(long)]
    require_sel4: bool,
    /// Add the slow system tests, and repeat on KVM those that run on both hypervisors
    #[arg(long)]
    long: bool,
    /// Run only the system tests whose names contain one of these
    filters: Vec<String>,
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
        if self.filters.is_empty() {
            run_host_tests()?;
        }
        let choice = system_tests::Choice { filters: self.filters, includes_long: self.long };
        let have_passed = system_tests::run(cache, sdk, &choice)?;
        Ok((!have_passed).into())
    }
}

fn run_host_tests() -> Result<()> {
    let mut cargo = crate::cargo();
    cargo.args(["test", "--workspace", "--all-targets", "--locked"]);
    // The ignored tests make taps and loop devices in namespaces, which not every machine allows.
    let probe = "ip tuntap add mode tap && losetup --find";
    let probe = command("unshare").args(["--net", "--mount", "sh", "-c", probe]).read();
    cargo.args(["--", "--include-ignored"].iter().filter(|_| probe.is_ok()));
    ensure!(cargo.status()?.success(), "host tests failed");
    Ok(())
}
