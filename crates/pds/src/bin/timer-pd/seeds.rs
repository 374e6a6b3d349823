//! Seeds for the VMs' random number generators. None of them tells anything about another.

use pds::mapped;
use sha2::{Digest, Sha256};
use vm_config::pd::Entropy;

pub struct Seeds {
    keyed: Sha256,
    count: u64,
}

impl Seeds {
    pub fn new(source: Entropy) -> Option<Self> {
        let keyed = match source {
            Entropy::FirmwareFact { address } => {
                Sha256::new_with_prefix(mapped::firmware_fact(address)?)
            }
            Entropy::DeviceTree { address, size } => {
                let tree = fdt::Fdt::new(mapped::firmware_data(address, size)).ok()?;
                Sha256::new_with_prefix(tree.find_node("/chosen")?.property("rng-seed")?.value)
            }
        };
        Some(Self { keyed, count: 0 })
    }

    pub fn next(&mut self) -> [u64; 4] {
        self.count += 1;
        let digest: [u8; 32] =
            self.keyed.clone().chain_update(self.count.to_le_bytes()).finalize().into();
        core::array::from_fn(|index| u64::from_le_bytes(digest.as_chunks().0[index]))
    }
}
