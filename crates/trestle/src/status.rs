//! What the tool says about its work. All of it goes to standard error.

use std::cell::Cell;
use std::fmt::Display;
use std::io::Write;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};

thread_local! {
    static IS_QUIET: Cell<bool> = const { Cell::new(false) };
}

/// Runs `work` with its steps shown only as a spinner that leaves no line behind.
pub fn quietly<T>(work: impl FnOnce() -> T) -> T {
    let before = IS_QUIET.replace(true);
    let result = work();
    IS_QUIET.set(before);
    result
}

pub fn say(message: impl Display) {
    if IS_QUIET.get() {
        return;
    }
    // A closed standard error is no reason to abandon a running system.
    _ = writeln!(std::io::stderr(), "trestle: {message}");
}

/// A long step. On a terminal it shows its latest line of output; elsewhere it reports now and then.
pub struct Step {
    title: String,
    spinner: ProgressBar,
    reported: Instant,
}

impl Step {
    const REPORT_EVERY: Duration = Duration::from_secs(30);

    pub fn begin(title: impl Display) -> Self {
        say(&title);
        let style = ProgressStyle::with_template("  {spinner} {elapsed} {wide_msg}");
        let spinner = ProgressBar::new_spinner().with_style(style.expect("a valid template"));
        spinner.set_message(title.to_string());
        spinner.enable_steady_tick(Duration::from_millis(200));
        Self { title: title.to_string(), spinner, reported: Instant::now() }
    }

    /// Hides the spinner, which would draw over a question.
    pub fn suspend<T>(&self, work: impl FnOnce() -> T) -> T {
        self.spinner.suspend(work)
    }

    pub fn show(&mut self, line: &str) {
        self.spinner.set_message(line.trim().to_owned());
        if self.spinner.is_hidden() && self.reported.elapsed() >= Self::REPORT_EVERY {
            self.reported = Instant::now();
            say(format_args!("{} ({} s)", self.title, self.spinner.elapsed().as_secs()));
        }
    }
}

impl Drop for Step {
    fn drop(&mut self) {
        self.spinner.finish_and_clear();
    }
}
