//! What a core's thread does while the core waits: it spins, then yields, then sleeps until
//! another core has made progress.

use std::cell::Cell;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Condvar, Mutex};
use std::time::Duration;

const SPINS_FOR_EACH_YIELD: u32 = 256;
/// Yielding is not enough on a busy host, where it gives the time to other programs.
const SPINS_BEFORE_SLEEP: u32 = 2048;
/// A loop has looked at all that it waits for within this many spins.
const SPINS_FOR_A_LOOK: u32 = 8;
/// In case a core waits for something that we do not see.
const LONGEST_SLEEP: Duration = Duration::from_millis(2);

/// Counts the times that a core may have ended another's wait.
static PROGRESS: AtomicU64 = AtomicU64::new(0);
static SLEEPERS: AtomicU32 = AtomicU32::new(0);
static LOCK: Mutex<()> = Mutex::new(());
static HAS_PROGRESSED: Condvar = Condvar::new();

thread_local! {
    static SPINS: Cell<u32> = const { Cell::new(0) };
    static PROGRESS_BEFORE_LOOK: Cell<u64> = const { Cell::new(0) };
    static HAS_STORED: Cell<bool> = const { Cell::new(false) };
    /// One bit for each core that this thread has run.
    static CORES: Cell<u64> = const { Cell::new(0) };
}

pub fn spin(core: u32) {
    CORES.set(CORES.get() | 1u64.wrapping_shl(core));
    // With `-icount` the cores take turns on one thread, and nobody could wake it.
    if CORES.get().count_ones() > 1 {
        return;
    }
    if HAS_STORED.take() {
        announce_progress();
    }
    let spins = SPINS.get() + 1;
    SPINS.set(spins);
    if spins == SPINS_BEFORE_SLEEP - SPINS_FOR_A_LOOK {
        PROGRESS_BEFORE_LOOK.set(PROGRESS.load(SeqCst));
    } else if spins == SPINS_BEFORE_SLEEP {
        sleep_while_progress_is(PROGRESS_BEFORE_LOOK.get());
        SPINS.set(SPINS_BEFORE_SLEEP - 2 * SPINS_FOR_A_LOOK);
    } else if spins.is_multiple_of(SPINS_FOR_EACH_YIELD) {
        std::thread::yield_now();
    }
}

/// The store has yet to happen, so it is announced when this core next waits or leaves.
pub fn note_store() {
    HAS_STORED.set(true);
}

pub fn leave_kernel() {
    SPINS.set(0);
    HAS_STORED.set(false);
    announce_progress();
}

fn announce_progress() {
    PROGRESS.fetch_add(1, SeqCst);
    if SLEEPERS.load(SeqCst) != 0 {
        // A sleeper holds the lock from its last look at the count until it is asleep.
        drop(LOCK.lock());
        HAS_PROGRESSED.notify_all();
    }
}

fn sleep_while_progress_is(seen: u64) {
    SLEEPERS.fetch_add(1, SeqCst);
    let is_unchanged = |_: &mut ()| PROGRESS.load(SeqCst) == seen;
    drop(HAS_PROGRESSED.wait_timeout_while(LOCK.lock().unwrap(), LONGEST_SLEEP, is_unchanged));
    SLEEPERS.fetch_sub(1, SeqCst);
}
