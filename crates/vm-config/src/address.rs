//! Addresses. The board's and a guest's have a type each, so that neither can pass for the other.

use core::fmt;
use core::ops::{Add, Sub};

use serde::{Deserialize, Serialize};

macro_rules! address {
    ($(#[$meaning:meta])* $name:ident) => {
        $(#[$meaning])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub u64);

        impl Add<u64> for $name {
            type Output = Self;

            fn add(self, bytes: u64) -> Self {
                Self(self.0 + bytes)
            }
        }

        impl Sub for $name {
            type Output = u64;

            fn sub(self, lower: Self) -> u64 {
                self.0 - lower.0
            }
        }

        impl fmt::LowerHex for $name {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

address! {
    /// An address on the board, as its devices see it.
    PhysicalAddress
}

address! {
    /// What a VM takes for a physical address.
    GuestAddress
}

pub type PhysicalRange = Range<PhysicalAddress>;
pub type GuestRange = Range<GuestAddress>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Range<A> {
    pub base: A,
    pub size: u64,
}

impl<A: Copy + Ord + Add<u64, Output = A>> Range<A> {
    pub fn end(self) -> A {
        self.base + self.size
    }

    pub fn contains(self, address: A) -> bool {
        self.base <= address && address < self.end()
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.base < other.end() && other.base < self.end()
    }
}

impl PhysicalRange {
    /// For a VM that sees this where it really is, as one with a DMA device must.
    pub fn seen_in_place(self) -> GuestRange {
        Range { base: GuestAddress(self.base.0), size: self.size }
    }
}
