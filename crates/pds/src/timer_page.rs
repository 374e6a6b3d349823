//! The page that one VMM shares with the timer PD.
//!
//! Nothing passes between them as a message: with Microkit 2.3.0, whoever may call a PD may also
//! receive the calls of others.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU8, AtomicU64};

use blake2::{Blake2b512, Digest};
use zerocopy::FromBytes;

const SEED_BYTES: usize = 32;
const NOT_YET: u8 = 0;
const NO_ENTROPY: u8 = 1;
const KEYED: u8 = 2;

#[derive(FromBytes)]
#[repr(C)]
pub struct TimerPage {
    /// The VMM stores a value of the system counter and signals. It is signalled at that time.
    pub deadline: AtomicU64,
    state: AtomicU8,
    key: [AtomicU8; SEED_BYTES],
}

impl TimerPage {
    /// The timer PD does this once. No VM's key tells anything about another's.
    pub fn give_key(&self, entropy: Option<&[u8]>, vm: usize) {
        if let Some(entropy) = entropy {
            let hash = Blake2b512::new_with_prefix(entropy).chain_update(vm.to_le_bytes());
            self.store_key(&hash.finalize());
        }
        self.state.store(if entropy.is_some() { KEYED } else { NO_ENTROPY }, Release);
    }

    /// Each seed replaces the key, so none repeats, even after the VMM has been restarted.
    pub fn next_seed(&self) -> Option<[u8; SEED_BYTES]> {
        // A VMM on another core may start before the timer PD.
        while self.state.load(Acquire) == NOT_YET {
            core::hint::spin_loop();
        }
        let hash = Blake2b512::digest(self.key.each_ref().map(|byte| byte.load(Relaxed)));
        let (key, seed) = hash.split_at(SEED_BYTES);
        self.store_key(key);
        seed.try_into().ok().filter(|_| self.state.load(Relaxed) == KEYED)
    }

    fn store_key(&self, key: &[u8]) {
        self.key.iter().zip(key).for_each(|(to, &byte)| to.store(byte, Relaxed));
    }
}
