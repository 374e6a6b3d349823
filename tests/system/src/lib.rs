//! System tests. Each boots a real system on QEMU.

mod addresses;
mod applications;
mod backend_failures;
mod bundles;
mod capacity;
mod caretaker;
mod command_line;
mod containment;
mod cores;
mod daily_loop;
mod devices;
mod failures;
mod folders;
mod geometry;
mod guests;
mod host_full;
mod isolation;
mod kernel;
mod lab;
mod load;
mod management;
mod many;
mod migration;
mod model;
mod mounts;
mod network;
mod power_loss;
mod processor;
mod product;
mod protocol;
mod records;
mod recovery;
mod registers;
mod rpi4;
mod rpi4_tree;
mod runner;
mod serial_line;
mod services;
mod small_disk;
mod storage;
mod time;
mod updates;
mod volatile_disk;
mod volumes;

use anyhow::Result;
use lab::Lab;
pub use runner::{Choice, run};
use system_plan::Hypervisor;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Tier {
    /// Runs on every hypervisor. Where seL4 can run, KVM's turn needs `--long`.
    Core,
    Sel4,
    Kvm,
}

impl Tier {
    fn runs_on(self, hypervisor: Hypervisor) -> bool {
        matches!(
            (self, hypervisor),
            (Self::Core, _) | (Self::Sel4, Hypervisor::Sel4) | (Self::Kvm, Hypervisor::Kvm)
        )
    }
}

type Body = Box<dyn Fn(&Lab) -> Result<()> + Send>;

struct Test {
    name: String,
    tier: Tier,
    /// It runs only with `--long`, or when it is named.
    is_long: bool,
    /// Fails, with the reason, on a machine where the test has to be skipped.
    requirement: fn() -> Result<()>,
    body: Body,
}

impl Test {
    fn new(
        tier: Tier,
        name: impl Into<String>,
        body: impl Fn(&Lab) -> Result<()> + Send + 'static,
    ) -> Self {
        Self {
            name: name.into(),
            tier,
            is_long: false,
            requirement: || Ok(()),
            body: Box::new(body),
        }
    }

    fn requiring(self, requirement: fn() -> Result<()>) -> Self {
        Self { requirement, ..self }
    }

    fn long(self) -> Self {
        Self { is_long: true, ..self }
    }
}

/// A test that is named for its function and the arguments that follow the lab.
macro_rules! case {
    ($tier:ident, $function:ident $(, $argument:expr)*) => {
        $crate::Test::new(
            $crate::Tier::$tier,
            [stringify!($function).to_owned() $(, $argument.to_string())*].join("/"),
            move |lab| $function(lab $(, $argument)*),
        )
    };
}
use case;

/// The text of `scripts/NAME.sh` as a command for a VM, with the arguments that follow.
macro_rules! script {
    ($name:literal $(, $argument:expr)*) => {
        $crate::with_arguments(
            include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/", $name, ".sh")),
            &[$($argument.to_string()),*],
        )
    };
}
use script;

fn with_arguments(script: &str, arguments: &[String]) -> String {
    let quoted = arguments.iter().map(|word| format!(" '{}'", word.replace('\'', r"'\''")));
    format!("set --{}\n{script}", quoted.collect::<String>())
}

fn workspace() -> &'static std::path::Path {
    let package = std::path::Path::new(env!("CARGO_MANIFEST_DIR"));
    package.ancestors().nth(2).expect("it is in the workspace")
}

const SHARING: [&str; 2] = ["window", "all"];

fn tests() -> Vec<Test> {
    let areas = [
        rpi4::tests,
        rpi4_tree::tests,
        updates::tests,
        bundles::tests,
        caretaker::tests,
        applications::tests,
        services::tests,
        mounts::tests,
        kernel::tests,
        daily_loop::tests,
        storage::tests,
        volumes::tests,
        migration::tests,
        model::tests,
        folders::tests,
        geometry::tests,
        backend_failures::tests,
        network::tests,
        devices::tests,
        protocol::tests,
        guests::tests,
        many::tests,
        capacity::tests,
        processor::tests,
        cores::tests,
        isolation::tests,
        product::tests,
        recovery::tests,
        failures::tests,
        power_loss::tests,
        host_full::tests,
        containment::tests,
        registers::tests,
        addresses::tests,
        serial_line::tests,
        management::tests,
        time::tests,
        command_line::tests,
    ];
    areas.into_iter().flat_map(|tests| tests()).collect()
}
