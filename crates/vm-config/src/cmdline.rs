//! The command line that a guest's kernel is given.

use alloc::string::String;

/// These make Linux end a panic with a warm reset, which its VMM counts as a crash.
pub const PANIC_WORDS: &str = "panic=-1 reboot=panic_warm";

/// Puts those of [`PANIC_WORDS`] that `cmdline` lacks in front of it. Linux obeys the last word on
/// a subject, so the user's own win.
pub fn with_panic_words(cmdline: &str) -> String {
    let kernels_words = cmdline.split_whitespace().take_while(|&word| word != "--");
    let lacking =
        PANIC_WORDS.split(' ').filter(|&word| !kernels_words.clone().any(|it| it == word));
    lacking.flat_map(|word| [word, " "]).chain([cmdline]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_users_words_come_last() {
        assert_eq!(with_panic_words("panic=0"), "panic=-1 reboot=panic_warm panic=0");
    }

    #[test]
    fn a_word_that_the_kernel_has_is_not_repeated() {
        let complete = "quiet panic=-1 reboot=panic_warm";
        assert_eq!(with_panic_words(complete), complete);
        assert_eq!(with_panic_words("-- panic=-1"), "panic=-1 reboot=panic_warm -- panic=-1");
    }
}
