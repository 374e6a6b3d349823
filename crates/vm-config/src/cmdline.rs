//! The command line that a guest's kernel is given.

use alloc::format;
use alloc::string::String;

/// These make Linux end a panic with a warm reset, which its VMM counts as a crash.
const PANIC_WORDS: &str = "panic=-1 reboot=panic_warm";

/// Linux obeys the last word on a subject, so the user's own win.
pub fn with_panic_words(cmdline: &str) -> String {
    format!("{PANIC_WORDS} {cmdline}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_users_words_come_last() {
        assert_eq!(with_panic_words("panic=0"), "panic=-1 reboot=panic_warm panic=0");
    }
}
