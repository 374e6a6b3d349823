//! The *keeper* decides when the board resets, and shuts the VMs down first. It runs in the timer PD.
//! The *caretaker* is the one service VM that may ask it to.

use core::fmt;
use core::sync::atomic::Ordering::Relaxed;

use crate::post::{Post, flag, status};

/// How long a VM gets to answer its power button.
pub const GRACE_SECONDS: u32 = 30;
/// After this the keeper goes on, as a VMM may be dead.
const STOP_SECONDS: u64 = GRACE_SECONDS as u64 + 15;
/// A caretaker that is not up for this long at a stretch is crashing again and again.
const STEADY_SECONDS: u64 = 20;
const DEAD_SECONDS: u64 = 120;

/// Each set of VMs has one bit for each.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct Plan {
    pub caretaker: usize,
    pub services: u64,
    /// Those that a trial waits for. Any other cannot say that it is ready, or need not start.
    pub awaited: u64,
    pub trial_seconds: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, zerocopy::TryFromBytes)]
#[repr(u8)]
pub enum Reason {
    /// The keeper never decides this. It is what stands on record while the board runs.
    Hang = 1,
    RebootRequest,
    PowerOffRequest,
    CrashOnTrial,
    NotConfirmed,
    DeadCaretaker,
}

/// The rest of a *farewell*: a word in RAM that outlasts a reset, and says why that came.
const FAREWELL_MAGIC: u32 = u32::from_le_bytes(*b"\0Bye");

impl Reason {
    pub fn farewell(self) -> u32 {
        FAREWELL_MAGIC | self as u32
    }

    /// None for what RAM has after a loss of power.
    pub fn of_farewell(word: u32) -> Option<Self> {
        zerocopy::try_transmute!(u8::try_from(word ^ FAREWELL_MAGIC).ok()?).ok()
    }

    /// Of the board's last stop, from the caretaker's [`status`].
    pub fn of_status(status: u32) -> Option<Self> {
        Self::of_farewell(FAREWELL_MAGIC | status >> status::LAST_STOP_SHIFT)
    }
}

/// What the timer PD has to do.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Outcome {
    /// The board has begun to stop.
    pub announcement: Option<Reason>,
    pub to_wake: u64,
    /// Reset the board, or switch it off.
    pub end: Option<Reason>,
}

#[derive(Clone, Copy)]
struct Stop {
    reason: Reason,
    /// The guests have had their turn.
    is_of_services: bool,
    deadline: u64,
}

pub struct Keeper {
    plan: Plan,
    /// The [`status`] of the boot.
    slot: u32,
    /// The caretaker's boot, and since when that has been up.
    caretaker_up: Option<(u32, u64)>,
    well_at: u64,
    stop: Option<Stop>,
}

fn members(posts: &[&Post], test: impl Fn(usize, u32) -> bool) -> u64 {
    let flags = posts.iter().map(|post| post.flags.load(Relaxed)).enumerate();
    flags.filter(|&(vm, flags)| test(vm, flags)).map(|(vm, _)| 1 << vm).sum()
}

impl Keeper {
    pub fn new(plan: Plan, from_boot_loader: u32, last_stop: Option<Reason>) -> Self {
        let slot = from_boot_loader & (status::SECOND_SLOT | status::ON_TRIAL)
            | last_stop.map_or(0, |reason| (reason as u32) << status::LAST_STOP_SHIFT);
        Self { plan, slot, caretaker_up: None, well_at: 0, stop: None }
    }

    /// `now` is in seconds since the keeper began.
    pub fn look(&mut self, now: u64, posts: &[&Post]) -> Outcome {
        let (caretaker, mut outcome) = (posts[self.plan.caretaker], Outcome::default());
        if caretaker.flags.load(Relaxed) & flag::CONFIRM != 0 {
            self.slot &= !status::ON_TRIAL;
        }
        let on = members(posts, |_, flags| flags & flag::OFF == 0);
        let mut begin = |reason, is_of_services| {
            let turn = if is_of_services { self.plan.services } else { !self.plan.services };
            outcome.to_wake = turn & on;
            Some(Stop { reason, is_of_services, deadline: now + STOP_SECONDS })
        };
        let services = self.plan.services;
        match self.stop {
            None => {
                let reason = reason_to_stop(&self.plan, self.slot, self.well_at, now, posts);
                self.stop = reason.and_then(|reason| begin(reason, false));
                outcome.announcement = reason;
            }
            Some(Stop { reason, is_of_services: false, deadline }) => {
                if on & !services == 0 || now >= deadline {
                    self.stop = begin(reason, true);
                }
            }
            Some(Stop { reason, deadline, .. }) => {
                outcome.end = (on & services == 0 || now >= deadline).then_some(reason);
            }
        }
        let told = posts.iter().enumerate().filter(|(vm, _)| outcome.to_wake >> vm & 1 != 0);
        told.for_each(|(_, post)| post.must_stop.store(1, Relaxed));
        self.watch_caretaker(now, caretaker);
        caretaker.status.store(self.status(posts), Relaxed);
        outcome
    }

    fn watch_caretaker(&mut self, now: u64, caretaker: &Post) {
        let (boot, is_up) =
            (caretaker.boots.load(Relaxed), caretaker.flags.load(Relaxed) & flag::UP != 0);
        let earlier = self.caretaker_up.filter(|&(known, _)| known == boot);
        self.caretaker_up = is_up.then_some(earlier.unwrap_or((boot, now)));
        if self.caretaker_up.is_some_and(|(_, since)| now - since >= STEADY_SECONDS) {
            self.well_at = now;
        }
    }

    fn status(&self, posts: &[&Post]) -> u32 {
        let unready = members(posts, |_, flags| flags & flag::READY == 0);
        let bit = |is_set: bool, bit| if is_set { bit } else { 0 };
        self.slot
            | bit(unready & self.plan.awaited == 0, status::ALL_READY)
            | bit(self.stop.is_some(), status::STOPPING)
    }
}

fn reason_to_stop(
    plan: &Plan,
    slot: u32,
    well_at: u64,
    now: u64,
    posts: &[&Post],
) -> Option<Reason> {
    let (requests, is_trial) =
        (posts[plan.caretaker].flags.load(Relaxed), slot & status::ON_TRIAL != 0);
    let has_crash = members(posts, |_, flags| flags & flag::CRASHED != 0) != 0;
    let reasons = [
        (requests & flag::POWER_OFF != 0, Reason::PowerOffRequest),
        (requests & flag::REBOOT != 0, Reason::RebootRequest),
        (is_trial && has_crash, Reason::CrashOnTrial),
        (is_trial && now >= plan.trial_seconds, Reason::NotConfirmed),
        (now - well_at >= DEAD_SECONDS, Reason::DeadCaretaker),
    ];
    reasons.into_iter().find_map(|(holds, reason)| holds.then_some(reason))
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Hang => "the board hangs, and its watchdog resets it",
            Self::RebootRequest => "the board restarts, as it was asked to",
            Self::PowerOffRequest => "the board powers off, as it was asked to",
            Self::CrashOnTrial => "the board goes back, as a VM of the new version has crashed",
            Self::NotConfirmed => "the board goes back, as the new version has not come up in time",
            Self::DeadCaretaker => "the board restarts, as the service VM with its disk stays down",
        })
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::FromZeros;

    use super::*;
    use crate::post::{SAY_REGISTER, STATUS_REGISTER};

    const PLAN: Plan = Plan { caretaker: 0, services: 0b01, awaited: 0b11, trial_seconds: 60 };

    /// The caretaker and a guest, both up.
    fn posts() -> [Post; 2] {
        let posts = <[Post; 2]>::new_zeroed();
        posts.iter().for_each(|post| post.write(SAY_REGISTER, flag::UP));
        posts
    }

    /// When and why the board begins to stop in its first ten minutes, if it does.
    fn first_stop(
        status: u32,
        mut each_second: impl FnMut(u64, &[Post; 2]),
    ) -> Option<(u64, Reason)> {
        let (mut keeper, posts) = (Keeper::new(PLAN, status, None), posts());
        (0..600).find_map(|now| {
            each_second(now, &posts);
            Some((now, keeper.look(now, &posts.each_ref()).announcement?))
        })
    }

    #[test]
    fn guests_stop_before_service_vms_and_a_deaf_one_is_not_waited_for() {
        let (mut keeper, posts) = (Keeper::new(PLAN, 0, None), posts());
        let mut look = |now| keeper.look(now, &posts.each_ref());
        posts[0].write(SAY_REGISTER, flag::REBOOT);
        assert_eq!((look(0).to_wake, look(1)), (0b10, Outcome::default()));
        assert_eq!(posts.each_ref().map(Post::take_order_to_stop), [false, true]);
        posts[1].note_off();
        assert_eq!((look(2).to_wake, look(46).end), (0b01, None));
        assert_eq!(look(47).end, Some(Reason::RebootRequest));
    }

    #[test]
    fn a_trial_ends_with_a_crash_or_its_time_unless_it_is_confirmed() {
        let crash = |now, posts: &[Post; 2]| {
            if now == 9 {
                posts[1].note_crash()
            }
        };
        assert_eq!(first_stop(status::ON_TRIAL, crash), Some((9, Reason::CrashOnTrial)));
        assert_eq!(first_stop(status::ON_TRIAL, |_, _| ()), Some((60, Reason::NotConfirmed)));
        let confirm_and_crash = |now, posts: &[Post; 2]| {
            posts[0].write(SAY_REGISTER, flag::CONFIRM);
            crash(now, posts);
        };
        assert_eq!(first_stop(status::ON_TRIAL, confirm_and_crash), None);
    }

    #[test]
    fn a_guest_can_neither_stop_the_board_nor_confirm_nor_forge_a_crash() {
        let say_all = |_, posts: &[Post; 2]| posts[1].write(SAY_REGISTER, !0);
        assert_eq!(first_stop(0, say_all), None);
        assert_eq!(first_stop(status::ON_TRIAL, say_all), Some((60, Reason::NotConfirmed)));
    }

    #[test]
    fn a_caretaker_that_keeps_crashing_is_dead_but_one_crash_is_ridden_out() {
        let crash_every = |period: u64| {
            move |now: u64, posts: &[Post; 2]| {
                if now.is_multiple_of(period) {
                    posts[0].note_crash();
                    posts[0].note_boot();
                    posts[0].write(SAY_REGISTER, flag::UP);
                }
            }
        };
        assert_eq!(first_stop(0, crash_every(10)), Some((120, Reason::DeadCaretaker)));
        assert_eq!(first_stop(0, crash_every(200)), None);
    }

    #[test]
    fn the_last_stop_reaches_the_caretaker_and_stray_words_are_none() {
        for word in [0, !0, FAREWELL_MAGIC, FAREWELL_MAGIC | 0xff, Reason::Hang as u32] {
            assert_eq!(Reason::of_farewell(word), None);
        }
        let last_stop = Reason::of_farewell(Reason::NotConfirmed.farewell());
        let posts = posts();
        Keeper::new(PLAN, !0, last_stop).look(0, &posts.each_ref());
        assert_eq!(Reason::of_status(posts[0].read(STATUS_REGISTER)), Some(Reason::NotConfirmed));
    }

    #[test]
    fn only_the_caretaker_learns_that_all_are_ready() {
        let (mut keeper, posts) = (Keeper::new(PLAN, status::SECOND_SLOT, None), posts());
        let seen = posts.each_ref().map(|post| {
            post.write(SAY_REGISTER, flag::READY);
            keeper.look(0, &posts.each_ref());
            posts.each_ref().map(|post| post.read(STATUS_REGISTER))
        });
        assert_eq!(seen, [[status::SECOND_SLOT, 0], [status::SECOND_SLOT | status::ALL_READY, 0]]);
    }
}
