//! The page that one VMM shares with the timer PD.
//!
//! Nothing passes between them as a message: with Microkit 2.3.0, whoever may call a PD may also
//! receive the calls of others.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU8, AtomicU64};

use blake2::{Blake2b512, Digest};
use vm_config::FromBoard;
use vm_control::post::Post;
use zerocopy::FromBytes;

const SEED_BYTES: usize = 32;
const IS_FILLED: u8 = 1;
const HAS_KEY: u8 = 2;
const HAS_SERIAL_NUMBER: u8 = 4;

#[derive(FromBytes)]
#[repr(C)]
pub struct TimerPage {
    /// The VMM stores a value of the system counter and signals. It is signalled at that time.
    pub deadline: AtomicU64,
    pub post: Post,
    flags: AtomicU8,
    key: [AtomicU8; SEED_BYTES],
    serial_number: [AtomicU8; size_of::<u128>()],
}

impl TimerPage {
    /// The timer PD does this once. No VM's key tells anything about another's.
    pub fn fill(&self, entropy: Option<&[u8]>, serial_number: Option<&[u8]>, vm: usize) {
        let mut flags = IS_FILLED;
        if let Some(entropy) = entropy {
            let hash = Blake2b512::new_with_prefix(entropy).chain_update(vm.to_le_bytes());
            store(&self.key, &hash.finalize());
            flags |= HAS_KEY;
        }
        if let Some(number) = serial_number {
            store(&self.serial_number, &Blake2b512::digest(number));
            flags |= HAS_SERIAL_NUMBER;
        }
        self.flags.store(flags, Release);
    }

    /// Each seed replaces the key, so none repeats, even after the VMM has been restarted.
    pub fn take(&self) -> FromBoard {
        // A VMM on another core may start before the timer PD.
        while self.flags.load(Acquire) == 0 {
            core::hint::spin_loop();
        }
        let has = |flag| self.flags.load(Relaxed) & flag != 0;
        let hash = Blake2b512::digest(load(&self.key));
        let (key, seed) = hash.split_at(SEED_BYTES);
        store(&self.key, key);
        FromBoard {
            seed: seed.try_into().ok().filter(|_| has(HAS_KEY)),
            serial_number: has(HAS_SERIAL_NUMBER)
                .then(|| u128::from_be_bytes(load(&self.serial_number))),
        }
    }
}

fn load<const N: usize>(place: &[AtomicU8; N]) -> [u8; N] {
    place.each_ref().map(|byte| byte.load(Relaxed))
}

fn store(place: &[AtomicU8], bytes: &[u8]) {
    place.iter().zip(bytes).for_each(|(to, &byte)| to.store(byte, Relaxed));
}
