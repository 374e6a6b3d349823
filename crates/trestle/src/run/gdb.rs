//! Debugging the protection domains through QEMU's gdb stub.

use std::fmt::Write;
use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use system_plan::Layout;
use system_plan::emit::microkit::PROGRAMS;

use super::console_shell::quoted;
use crate::host::files;
use crate::status::say;

const VMM: &str = "vmm-pd";

/// Returns `port`, or a free one if that is zero.
pub fn check_port(port: u16) -> Result<u16> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port));
    Ok(listener
        .with_context(|| format!("--gdb: cannot listen on port {port}"))?
        .local_addr()?
        .port())
}

/// Makes QEMU wait for gdb, writes gdb's commands to `script`, and says how to run it.
pub fn attach(
    qemu: &mut Command,
    port: u16,
    layout: &Layout,
    programs: &Path,
    script: &Path,
) -> Result<()> {
    qemu.args(["-S", "-gdb", &format!("tcp:127.0.0.1:{port}")]);
    files::write(script, commands(port, layout, programs)?)?;
    let script = quoted(script.as_os_str().as_encoded_bytes());
    say(format_args!("waiting for: gdb-multiarch -x {}", String::from_utf8_lossy(&script)));
    let example = layout.name(layout.first_guest());
    say(format_args!("there, `break-vmm-{example} LOCATION` stops only in that VM's VMM"));
    Ok(())
}

fn commands(port: u16, layout: &Layout, programs: &Path) -> Result<String> {
    let elf = |program| {
        let path = programs.join(program).display().to_string();
        format!("\"{}\"", path.replace('\\', "\\\\").replace('"', "\\\""))
    };
    // All VMMs run one program, and differ in the name that Microkit patches into it.
    let mut text = format!("set confirm off\nfile {}\nset language c\n", elf(VMM));
    text += "set $running_vmm = (char *) &microkit_name\nset $vmm_start = (char *) &PROGRAM_BASE\n";
    // Other programs have functions of the same names, and cannot read that address.
    let is_in_vmm = "$pc >= $vmm_start && $pc < $running_vmm";
    for (index, name) in (0..layout.vms.len()).map(|vm| layout.name(vm)).enumerate() {
        writeln!(text, "set $vmm_{index} = \"vmm-{name}\"\ndefine break-vmm-{name}")?;
        writeln!(text, "  break $arg0 if {is_in_vmm} && $_streq($running_vmm, $vmm_{index})\nend")?;
    }
    for program in PROGRAMS.into_iter().filter(|&program| program != VMM) {
        writeln!(text, "add-symbol-file {}", elf(program))?;
    }
    Ok(text + &format!("set language auto\nset confirm on\ntarget remote 127.0.0.1:{port}\n"))
}
