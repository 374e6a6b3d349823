//! A guest's console, beside the one on the serial line.

use std::io::{Read, Write, stdin, stdout};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use anyhow::Result;
use nix::sys::termios::{SetArg, cfmakeraw, tcgetattr, tcsetattr};
use vm_control::Verb;

use crate::guest::Guest;

/// Ctrl-\. Ctrl-] belongs to the serial line.
const DETACH_KEY: u8 = 0x1c;
const POLL: Duration = Duration::from_millis(20);
/// After the end of input, the guest may finish its answer until it has been silent this long.
const QUIET_POLLS: u32 = 50;

/// What a manager has, if it is not the caretaker.
pub fn history(guest: &Guest, of_vmm: bool) -> Result<Vec<u8>> {
    let desk = guest.desk()?;
    Ok(if of_vmm { &desk.log } else { &desk.console }.read(&mut 0).collect())
}

/// Without control characters, so that a guest cannot command the reader's terminal.
pub fn harmless(bytes: &[u8]) -> String {
    // The library drops tabs too.
    let pieces = bytes.split(|&byte| byte == b'\t').map(strip_ansi_escapes::strip);
    String::from_utf8_lossy(&Vec::from_iter(pieces).join(&b'\t'))
        .replace(|c: char| c.is_control() && !"\n\t".contains(c), "")
}

pub fn attach(guest: &Guest) -> Result<()> {
    let Ok(original) = tcgetattr(stdin()) else { return relay(guest) };
    eprintln!("trestlectl: attached to {}; Ctrl-\\ detaches", guest.0.name);
    let mut raw = original.clone();
    cfmakeraw(&mut raw);
    tcsetattr(stdin(), SetArg::TCSANOW, &raw)?;
    relay(guest).and(tcsetattr(stdin(), SetArg::TCSANOW, &original).map_err(Into::into))
}

fn relay(guest: &Guest) -> Result<()> {
    let (desk, (sender, keys), mut position, mut quiet) = (guest.desk()?, channel(), 0, 0);
    std::thread::spawn(move || {
        stdin().lock().bytes().map_while(Result::ok).try_for_each(|key| sender.send(key))
    });
    desk.console.read(&mut position).for_each(drop);
    while quiet < QUIET_POLLS {
        match keys.recv_timeout(POLL) {
            Ok(first) => {
                for key in [first].into_iter().chain(keys.try_iter()) {
                    if key == DETACH_KEY {
                        return Ok(());
                    }
                    while !desk.typed.push(key) {
                        guest.tell(Verb::Report)?;
                        std::thread::sleep(POLL);
                    }
                }
                // Any order makes the VMM look at its UART.
                guest.tell(Verb::Report)?;
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => {
                quiet += 1;
                std::thread::sleep(POLL);
            }
        }
        let shown: Vec<u8> = desk.console.read(&mut position).collect();
        if !shown.is_empty() {
            quiet = 0;
            stdout().write_all(&shown).and_then(|()| stdout().flush())?;
        }
    }
    Ok(())
}
