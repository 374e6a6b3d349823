//! The user's terminal, attached to one VM's console at a time.

use std::io::{IsTerminal, stdin};

use anyhow::Result;
use console_wire::SWITCH_KEY;
use nix::sys::termios::{SetArg, Termios, cfmakeraw, tcgetattr, tcsetattr};

use super::Machine;

const HELP: &str = "Ctrl-] n attaches the next VM, and Ctrl-] q shuts down";

struct RawMode(Termios);

impl RawMode {
    fn enter() -> Result<Self> {
        let original = tcgetattr(stdin())?;
        let mut raw = original.clone();
        cfmakeraw(&mut raw);
        tcsetattr(stdin(), SetArg::TCSANOW, &raw)?;
        Ok(Self(original))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        _ = tcsetattr(stdin(), SetArg::TCSANOW, &self.0);
    }
}

/// Returns when the user quits, the terminal closes, or every guest has powered off.
pub fn attach_terminal(machine: &mut Machine, first: usize) -> Result<()> {
    let vms: Vec<_> = machine.members().filter(|member| member.is_vm).cloned().collect();
    let raw = stdin().is_terminal().then(RawMode::enter).transpose()?;
    machine.follows_terminal = raw.is_some();
    machine.take_input_from(stdin());
    let attach = |machine: &mut Machine, index: usize| {
        machine.screen.attach(None);
        machine.screen.line(&format!("trestle: attached to {}; {HELP}\r", vms[index].name));
        machine.screen.attach(Some(&vms[index].name));
    };
    let (mut attached, mut switch_key_down) = (first, false);
    attach(machine, attached);
    while !machine.has_ended() {
        machine.step()?;
        machine.check_window(&vms[attached].name)?;
        let Some(keys) = machine.input.pop_front() else { continue };
        // A pipe may end long before the guest has read it.
        if keys.is_empty() && raw.is_some() {
            break;
        }
        for key in keys {
            match (std::mem::take(&mut switch_key_down), key) {
                (false, SWITCH_KEY) => switch_key_down = true,
                (true, b'q') => return Ok(()),
                (true, b'n') => {
                    attached = (attached + 1) % vms.len();
                    attach(machine, attached);
                }
                _ => machine.type_on_console(&vms[attached].name, &[key])?,
            }
        }
    }
    Ok(())
}
