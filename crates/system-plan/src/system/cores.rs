//! The cores that a VM runs on.

use std::collections::BTreeSet;
use std::fmt;

use vm_config::MAX_VCPUS;

use crate::error::Source;
use crate::{Error, Spanned};

/// The core of each vCPU.
#[derive(Clone, Debug)]
pub struct Cores(pub Spanned<Vec<u8>>);

impl Cores {
    pub(super) fn read(
        source: &Source,
        name: &Spanned<String>,
        cores: Option<Spanned<Vec<u8>>>,
    ) -> Result<Self, Error> {
        let cores = cores.unwrap_or_else(|| Spanned::new(name.span(), vec![0]));
        if (1..=MAX_VCPUS).contains(&cores.get_ref().len()) {
            return Ok(Self(cores));
        }
        let message = format!("`cores` has one entry for each vCPU, from 1 to {MAX_VCPUS} of them");
        Err(source.at(&cores, message))
    }

    pub fn of_vcpus(&self) -> &[u8] {
        self.0.get_ref()
    }

    pub fn vcpus(&self) -> usize {
        self.of_vcpus().len()
    }

    pub fn of_vmm(&self) -> u8 {
        self.of_vcpus()[0]
    }

    pub fn distinct(&self) -> BTreeSet<u8> {
        self.of_vcpus().iter().copied().collect()
    }

    pub fn are_several(&self) -> bool {
        self.distinct().len() > 1
    }

    pub fn vcpus_on(&self, core: u8) -> impl Iterator<Item = usize> {
        (0..self.vcpus()).filter(move |&vcpu| self.of_vcpus()[vcpu] == core)
    }

    /// The most vCPUs that take turns on one core.
    pub fn most_sharers(&self) -> usize {
        self.of_vcpus().iter().map(|&core| self.vcpus_on(core).count()).max().unwrap_or(1)
    }

    /// True if neither VM can run while the other does.
    pub fn take_turns_with(&self, other: &Self) -> bool {
        self.of_vcpus().iter().chain(other.of_vcpus()).all(|&core| core == self.of_vmm())
    }
}

/// A noun and the numbers that it counts: "core 1", or "cores 1, 2".
pub struct Numbered<'a, T>(pub &'a str, pub Vec<T>);

impl<T: ToString> fmt::Display for Numbered<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self(noun, numbers) = self;
        let plural = if numbers.len() == 1 { "" } else { "s" };
        write!(f, "{noun}{plural} {}", Vec::from_iter(numbers.iter().map(T::to_string)).join(", "))
    }
}
