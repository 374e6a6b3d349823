//! A VM's share of its core. seL4 does not charge a VMM's time to its vCPUs, so a VM that keeps its
//! VMM busy is moved behind the others for a while. It loses nothing if they are idle.

const WINDOWS_PER_SECOND: u64 = 50;
/// The VMM may use one part in this many of each window.
const ALLOWED_PART: u64 = 3;

#[derive(Default)]
pub struct Share {
    window_began: u64,
    used: u64,
    pub demoted_until: Option<u64>,
}

impl Share {
    /// Counts one event. Returns whether the VM is now demoted, if that has changed.
    pub fn charge(&mut self, began: u64, now: u64, ticks_per_second: u64) -> Option<bool> {
        let (window, elapsed) = (ticks_per_second / WINDOWS_PER_SECOND, now - self.window_began);
        self.used += now - began;
        if elapsed < window {
            return None;
        }
        let is_greedy = core::mem::take(&mut self.used) * ALLOWED_PART > elapsed;
        let before = core::mem::replace(&mut self.demoted_until, is_greedy.then_some(now + window));
        self.window_began = now;
        (before.is_some() != is_greedy).then_some(is_greedy)
    }
}
