//! Running commands in a guest that has no agent, by typing at the shell on its console.
//!
//! The kernel and any daemon may write to a console at any moment. So a command's output travels as
//! octal digits, moved to byte values that are in no text, and all other bytes are the console's.

use std::collections::VecDeque;
use std::fmt::Write;
use std::sync::LazyLock;
use std::time::Duration;

use console_wire::agent::Reply;

/// Each of these two starts a run of eight digits. [`WRAPPER`] has the same values.
const OUTPUT_ZERO: u8 = 0o370;
const ERRORS_ZERO: u8 = 0o020;
const STATUS_FOLLOWS: u8 = 0o365;
const LINE_TAKEN: u8 = 0o366;
const SHELL_IS_THERE: u8 = 0o367;

const WRAPPER: &str = include_str!("wrapper.sh");
static PROBE: LazyLock<String> = LazyLock::new(|| typed(include_str!("probe.sh")));
pub static POWER_OFF: LazyLock<String> = LazyLock::new(|| typed(include_str!("power_off.sh")));

/// BusyBox's line editor takes 1,024 bytes.
const LINE_BYTES: usize = 800;
const TAIL_BYTES: usize = 256;
const SHELL_PROMPTS: [&str; 2] = ["# ", "$ "];
const LOGIN_PROMPT: &str = "login: ";
/// BusyBox's init asks for this before it starts a shell.
const ENTER_PROMPT: &str = "activate this console. ";

/// Text that merely looks like a prompt has more behind it within this time.
pub const QUIET: Duration = Duration::from_millis(300);
/// A prompt that other output has buried is asked for again after this many times [`QUIET`].
const QUIET_SPELLS_BEFORE_ENTER: u32 = 6;

/// What the console's bytes came to.
#[derive(Debug, Default)]
pub struct Heard {
    pub text: Vec<u8>,
    pub replies: Vec<Reply>,
    pub to_type: String,
    pub has_panicked: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub struct NeedsPassword;

#[derive(Default)]
pub struct ConsoleShell {
    /// The console's latest text, since we last answered a prompt.
    tail: VecDeque<u8>,
    has_ever_prompted: bool,
    has_unanswered_prompt: bool,
    quiet_spells: u32,
    is_probing: bool,
    /// The text that was shown ends in an unfinished line.
    is_mid_line: bool,
    command: Option<Running>,
}

#[derive(Default)]
struct Running {
    lines: VecDeque<String>,
    has_begun: bool,
    output: Digits,
    errors: Digits,
    is_status_next: bool,
}

#[derive(Default)]
struct Digits {
    value: u8,
    count: u8,
}

impl Digits {
    fn push(&mut self, digit: u8) -> Option<u8> {
        (self.value, self.count) = (self.value << 3 | digit, (self.count + 1) % 3);
        (self.count == 0).then_some(self.value)
    }
}

/// A script without its comments and indentation, which would only take time to type.
fn code(script: &str) -> Vec<&str> {
    script.lines().map(str::trim).filter(|line| !line.starts_with('#')).collect()
}

/// The keys that run `script` as one line. The first space keeps it out of the shell's history.
fn typed(script: &str) -> String {
    format!(" {}\r", code(script).join(" "))
}

/// `text` as one word of a shell's.
pub fn quoted(text: &[u8]) -> Vec<u8> {
    let parts: Vec<&[u8]> = text.split(|&byte| byte == b'\'').collect();
    [b"'", parts.join(&b"'\\''"[..]).as_slice(), b"'"].concat()
}

impl ConsoleShell {
    pub fn has_ever_prompted(&self) -> bool {
        self.has_ever_prompted
    }

    /// Whether the shell has taken the whole of the last command.
    pub fn has_begun(&self) -> bool {
        self.command.as_ref().is_some_and(|command| command.has_begun)
    }

    pub fn hear(&mut self, bytes: &[u8]) -> Heard {
        let (mut heard, mut output, mut errors) = (Heard::default(), Vec::new(), Vec::new());
        let mut last = None;
        self.quiet_spells = 0;
        for &byte in bytes {
            let digit = byte % 8;
            match (&mut self.command, byte) {
                (None, SHELL_IS_THERE) if self.is_probing => last = Some(Reply::Ready),
                (Some(_), SHELL_IS_THERE) => {}
                (Some(command), LINE_TAKEN) => match command.lines.pop_front() {
                    Some(line) => heard.to_type += &line,
                    None => {
                        command.has_begun = true;
                        // The rest of a prompt may have been dropped with the echo.
                        heard.text.extend(std::mem::take(&mut self.is_mid_line).then_some(b'\n'));
                    }
                },
                (Some(command), STATUS_FOLLOWS) => command.is_status_next = true,
                (Some(command), _) if byte - digit == ERRORS_ZERO => {
                    errors.extend(command.errors.push(digit));
                }
                (Some(command), OUTPUT_ZERO..) if !command.is_status_next => {
                    output.extend(command.output.push(digit));
                }
                (Some(command), OUTPUT_ZERO..) => {
                    if let Some(status) = command.output.push(digit) {
                        last = Some(Reply::Exited(status));
                        (self.command, self.is_probing) = (None, false);
                    }
                }
                (command, _) => {
                    // The echo of our own typing is not worth showing.
                    let is_echo = command.as_ref().is_some_and(|command| !command.has_begun);
                    if !is_echo {
                        heard.text.push(byte);
                        self.is_mid_line = byte != b'\n';
                    }
                    heard.has_panicked |= self.note(byte) && !is_echo;
                }
            }
        }
        heard.replies.extend((!output.is_empty()).then_some(Reply::Output(output)));
        heard.replies.extend((!errors.is_empty()).then_some(Reply::Errors(errors)));
        heard.replies.extend(last);
        heard
    }

    /// Returns whether `byte` completes Linux's report of a panic.
    fn note(&mut self, byte: u8) -> bool {
        self.tail.push_back(byte);
        self.tail.drain(..self.tail.len().saturating_sub(TAIL_BYTES));
        let ends_with =
            |text: &str| self.tail.iter().rev().take(text.len()).copied().eq(text.bytes().rev());
        if SHELL_PROMPTS.into_iter().chain([LOGIN_PROMPT, ENTER_PROMPT]).any(ends_with) {
            (self.has_ever_prompted, self.has_unanswered_prompt) = (true, true);
        }
        ends_with("Kernel panic - not syncing")
    }

    /// What to type to get nearer to a shell, once the console has been silent for [`QUIET`].
    /// Before a prompt that is nothing, as a key would stop a boot loader.
    pub fn answer_prompt(&mut self) -> Result<&'static str, NeedsPassword> {
        self.quiet_spells += 1;
        let tail = strip_ansi_escapes::strip(self.tail.make_contiguous());
        let ends_with = |text: &str| tail.ends_with(text.as_bytes());
        let is_buried =
            self.has_unanswered_prompt && self.quiet_spells >= QUIET_SPELLS_BEFORE_ENTER;
        let answer = if SHELL_PROMPTS.into_iter().any(ends_with) {
            self.is_probing = true;
            PROBE.as_str()
        } else if ends_with(LOGIN_PROMPT) {
            "root\r"
        } else if ends_with("Password: ") {
            return Err(NeedsPassword);
        } else if ends_with(ENTER_PROMPT) || is_buried {
            "\r"
        } else {
            return Ok("");
        };
        self.tail.clear();
        self.has_unanswered_prompt = false;
        Ok(answer)
    }

    /// Returns the first line to type. [`Self::hear`] gives each of the others when it is due.
    pub fn run(&mut self, script: &[u8]) -> String {
        let (mut pieces, wrapper) = (vec![String::new()], code(WRAPPER).join("\n"));
        for byte in [b"set -- ", quoted(script).as_slice(), b"\n", wrapper.as_bytes()].concat() {
            let piece = pieces.last_mut().expect("it starts with one");
            match byte {
                b' '..=b'~' if !b"'\\%!".contains(&byte) => piece.push(byte.into()),
                _ => _ = write!(piece, "\\{byte:03o}"),
            }
            if piece.len() >= LINE_BYTES {
                pieces.push(String::new());
            }
        }
        // Each line waits for the last to be taken, as a terminal holds little.
        let appends =
            pieces.iter().map(|piece| format!("trestle=$trestle'{piece}'; printf '\\366'"));
        let start = "printf '\\366'; sh -c \"$(printf \"$trestle\")\"".to_owned();
        let lines = appends.chain([start]).map(|line| format!(" {line}\r")).collect();
        self.command = Some(Running { lines, ..Running::default() });
        " trestle=; printf '\\366'\r".into()
    }

    /// Returns the keys that end whatever is in the foreground, and bring a new prompt.
    pub fn interrupt(&mut self) -> &'static str {
        *self = Self { has_ever_prompted: true, has_unanswered_prompt: true, ..Self::default() };
        "\x03"
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::process::Stdio;

    use super::*;
    use crate::host::process::{CommandOutcome, command};

    /// Runs `script` in this machine's shell, with noise after every byte that comes back.
    fn run(script: &[u8]) -> (Vec<u8>, Vec<u8>, u8) {
        let mut sh = command("sh").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let (mut keys, mut screen) = (sh.stdin.take().unwrap(), sh.stdout.take().unwrap());
        let mut shell = ConsoleShell::default();
        let (mut to_type, mut output, mut errors) = (shell.run(script), Vec::new(), Vec::new());
        loop {
            assert!(to_type.len() < 1024);
            keys.write_all(to_type.replace('\r', "\n").as_bytes()).unwrap();
            let mut byte = [0];
            screen.read_exact(&mut byte).unwrap();
            let heard = shell.hear(&[&byte, "[ 1.0] 07…\r\n".as_bytes()].concat());
            to_type = heard.to_type;
            for reply in heard.replies {
                match reply {
                    Reply::Output(bytes) => output.extend(bytes),
                    Reply::Errors(bytes) => errors.extend(bytes),
                    Reply::Exited(status) => {
                        drop(keys);
                        sh.wait().unwrap();
                        return (output, errors, status);
                    }
                    other => panic!("{other:?}"),
                }
            }
        }
    }

    #[test]
    fn output_errors_and_status_come_apart_from_the_consoles_noise() {
        let script = b"printf 'a\\0\\377\\r\\n%s' \"it's $((6 * 7))!\"\necho oops >&2; exit 200";
        assert_eq!(run(script), (b"a\0\xff\r\nit's 42!".into(), b"oops\n".into(), 200));
    }

    #[test]
    fn the_scripts_that_are_typed_parse_as_one_line() {
        for line in [&PROBE, &POWER_OFF] {
            command("sh").args(["-n", "-c", line.trim_end()]).read().unwrap();
        }
    }

    #[test]
    fn a_long_command_arrives_whole() {
        let text = "é%\\\t".repeat(2000);
        assert_eq!(run(format!("printf %s '{text}'").as_bytes()).0, text.as_bytes());
    }

    #[test]
    fn what_a_command_writes_to_the_console_starts_its_own_line() {
        for before in ["own", "own\n"] {
            let mut shell = ConsoleShell::default();
            let mut text = shell.hear(before.as_bytes()).text;
            shell.run(b"true");
            while !shell.has_begun() {
                text.extend(shell.hear(&[b'#', LINE_TAKEN]).text);
            }
            text.extend(shell.hear(b"busy").text);
            assert_eq!(text, b"own\nbusy");
        }
    }

    #[test]
    fn only_prompts_are_answered() {
        let answers = |text: &str| {
            let mut shell = ConsoleShell::default();
            shell.hear(text.as_bytes());
            (0..20).map(|_| shell.answer_prompt()).collect::<Result<String, _>>()
        };
        assert_eq!(answers("Hit any key to stop autoboot:  2 "), Ok("".into()));
        assert_eq!(answers("debian login: "), Ok("root\r".into()));
        assert_eq!(answers("debian login: [ 9.1] late news\r\n"), Ok("\r".into()));
        assert_eq!(answers("~ # \x1b[6n"), Ok(PROBE.clone()));
        assert_eq!(answers("Password: "), Err(NeedsPassword));
    }
}
