//! What the life cycle needs from the program that runs a VM's vCPUs.

use core::fmt::Display;

use super::Life;
use crate::devices::Devices;
use crate::{Clock, Signals};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scrub {
    /// Zeroes memory for the next occupant of a slot.
    Wipe,
    /// Writes memory back from the caches.
    Clean,
}

pub trait Host<'a> {
    type Kernel: Clock + Signals;
    type BootError: Display;

    fn life(&mut self) -> &mut Life;
    fn devices(&mut self) -> (&mut Devices<'a>, &mut Self::Kernel);
    /// Resets the devices, loads the guest and starts its first vCPU.
    fn start_guest(&mut self) -> Result<(), Self::BootError>;
    /// Once this returns, no vCPU and no real device uses the guest's memory.
    fn halt_guest(&mut self);
    fn press_power_button(&mut self);
    /// True while the host itself keeps a vCPU from running.
    fn is_holding_guest(&self) -> bool;
    /// Works on a piece of the guest's memory. False past its end, or if there is nothing to do.
    fn scrub(&mut self, work: Scrub, offset: u64, len: u64) -> bool;
    /// The VM is off, and stays so until it is told otherwise.
    fn stay_off(&mut self) {}
}
