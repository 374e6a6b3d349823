//! `exec` and `cp`, on a system that is running.

use std::fs::{self, File};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Stdio;

use anyhow::Result;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use trestle::host::process::{Background, CommandOutcome, command};

use crate::applications::system;
use crate::command_line::text;
use crate::{Lab, Test, case};

pub fn tests() -> Vec<Test> {
    vec![case!(Core, exec_and_cp_reach_a_running_system)]
}

fn exec_and_cp_reach_a_running_system(lab: &Lab) -> Result<()> {
    fs::write(
        lab.path("system.toml"),
        system("[vm.wired]\nmemory = '96M'\ndevice = [{ type = 'net' }]"),
    )?;
    let refusal = |name, arguments: &[&str]| {
        anyhow::Ok(text(&lab.tool(name)?.args(arguments).output()?.stderr))
    };
    assert!(refusal("exec", &["guest", "true"])?.contains("no run holds .trestle"));
    let mut run = lab.run_qemu(&["guest:mkfifo pipe; cat pipe"])?;
    run.arg("--keep-running").stdout(File::create(lab.path("output"))?);
    let mut run = Background(run.stderr(File::create(lab.path("console"))?).spawn()?);
    lab.wait_for(|| lab.count("booting") > 0)?;
    let exec = |words: &[&str]| lab.tool("exec")?.args(words).read();

    // The run's own command is still waiting for this one.
    exec(&["guest", "until [ -p pipe ]; do :; done; echo beside >pipe"])?;
    assert_eq!(exec(&["io", "printf", "%s|", "a b", "-c", "$HOME"])?, "a b|-c|$HOME|");
    let noise = Vec::from_iter(std::iter::repeat_with(|| fastrand::u8(..)).take(10_000));
    fs::write(lab.path("noise"), &noise)?;
    let mut echo = lab.tool("exec")?;
    let echoed = echo
        .args(["guest", "cat; echo said >&2; exit 7"])
        .stdin(File::open(lab.path("noise"))?)
        .output()?;
    assert!(
        (echoed.status.code(), &echoed.stdout, text(&echoed.stderr))
            == (Some(7), &noise, "said\n".into())
    );
    assert!(
        refusal("exec", &["gest", "true"])?.contains("no VM named `gest`, only io, guest, wired")
    );

    let mut sleeper = lab.tool("exec")?;
    let sleeper =
        Background(sleeper.args(["guest", "sleep", "999"]).stdin(Stdio::piped()).spawn()?);
    exec(&["guest", "until pidof sleep; do :; done"])?;
    drop(sleeper);
    exec(&["guest", "while pidof sleep >/dev/null; do :; done"])?;

    copy_there_and_back(lab)?;
    assert!(refusal("cp", &["guest:absent", "."])?.contains("No such file"));
    assert!(
        refusal("exec", &["guest", "reboot; sleep 99"])?
            .contains("gone down before the command ended")
    );
    assert_eq!(exec(&["guest", "hostname"])?, "guest\n");
    kill(Pid::from_raw(run.0.id().cast_signed()), Signal::SIGTERM)?;
    run.0.wait()?;
    assert_eq!(
        (fs::read_to_string(lab.path("output"))?, lab.count("guest: powered off")),
        ("beside\n".into(), 1)
    );
    Ok(())
}

fn copy_there_and_back(lab: &Lab) -> Result<()> {
    fs::create_dir_all(lab.path("app/-odd $name"))?;
    fs::write(lab.path("app/-odd $name/file"), "old")?;
    symlink("/nowhere", lab.path("app/link"))?;
    fs::set_permissions(lab.path("noise"), fs::Permissions::from_mode(0o700))?;
    let copy = |from, to| lab.tool("cp")?.args([from, to]).read();
    copy("app", "guest:/tmp")?;
    fs::write(lab.path("app/-odd $name/file"), "new")?;
    // The folder is now on another file system than its parent.
    lab.tool("exec")?.args(["guest", "mount -t tmpfs -o mode=750,uid=7 tmpfs /tmp/app"]).read()?;
    copy("app/.", "guest:/tmp/app/")?;
    copy("app", "guest:/tmp")?;
    assert_eq!(lab.tool("exec")?.args(["guest", "stat -c %u:%a /tmp/app"]).read()?, "7:750\n");
    copy("noise", "guest:/tmp/app/data")?;
    // Only these two have a network.
    copy("guest:/tmp/app", "io:moved")?;
    copy("io:/root/moved", "wired:")?;
    copy("wired:moved", "back")?;
    fs::rename(lab.path("noise"), lab.path("app/data"))?;
    command("diff")
        .current_dir(lab.path(""))
        .args(["-r", "--no-dereference", "app", "back"])
        .read()?;
    assert_eq!(lab.path("back/data").metadata()?.permissions().mode() & 0o777, 0o700);
    assert_eq!(lab.tool("exec")?.args(["guest", "ls", "-A", "/tmp"]).read()?, "app\n");
    Ok(())
}
