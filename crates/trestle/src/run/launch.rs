//! Building a system for a hypervisor, and starting it on QEMU.

use std::process::Command;

use anyhow::Result;
use system_plan::{Access, Hypervisor, Plan};

use super::qemu::{self, Peripherals};
use super::state::State;
use super::{Machine, Member, Screen, Wiring, data_disk};
use crate::build::{Builder, Output};
use crate::host::sdk::Sdk;

/// What a system runs on.
#[derive(Clone, Debug)]
pub enum Platform {
    Sel4(Sdk),
}

impl Platform {
    pub fn hypervisor(&self) -> Hypervisor {
        match self {
            Self::Sel4(_) => Hypervisor::Sel4,
        }
    }
}

/// A system that is built and ready to start.
pub struct Launch {
    pub qemu: Command,
    pub output: Output,
    pub wiring: Wiring,
    pub members: Vec<Member>,
}

impl State {
    pub fn disk(&self, plan: &Plan) -> std::path::PathBuf {
        self.path(&format!("{}.img", plan.board.name))
    }

    /// Makes the board's disk ready for `plan`.
    pub fn peripherals(&self, plan: &Plan, reimport: bool) -> Result<Peripherals> {
        data_disk::prepare(&self.disk(plan), &plan.disks().collect::<Vec<_>>(), reimport)?;
        Ok(Peripherals::new(&self.disk(plan), self.board_mac()?))
    }
}

pub fn members(plan: &Plan, access: Access) -> Vec<Member> {
    let member = |(index, name)| match plan.system.vms.get(index) {
        Some(vm) => {
            let has_agent = plan.vm_config(index, access).has_agent;
            Member { name, is_vm: true, is_service: vm.is_service, has_agent }
        }
        None => Member { name, ..Member::default() },
    };
    plan.port_names().into_iter().enumerate().map(member).collect()
}

impl Launch {
    pub fn new(
        builder: &Builder,
        platform: &Platform,
        plan: &Plan,
        peripherals: &Peripherals,
    ) -> Result<Self> {
        let Platform::Sel4(sdk) = platform;
        let output = builder.sel4_image(sdk, plan, Access::Open)?;
        // The SMP kernel starts every core that the board has.
        let mut qemu = qemu::virt(peripherals, if plan.is_smp() { plan.board.cores } else { 1 });
        qemu::load_sel4(&mut qemu, &output.path(Output::SEL4_IMAGE), plan.board.load_address);
        let mut wiring = Wiring::default();
        wiring.serial(&mut qemu, None)?;
        Ok(Self { qemu, output, wiring, members: members(plan, Access::Open) })
    }

    pub fn start(self, screen: Screen) -> Result<Machine> {
        Machine::start(self.qemu, self.output, self.wiring, self.members, screen)
    }
}
