//! Runs on a machine whose own disk is full, or fails.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Command, Output, Stdio};

use anyhow::{Context, Result, bail};
use nix::sys::termios::tcgetattr;
use trestle::run::qemu::option_value;
use trestle::run::state::State;
use trestle::run::{DiskFault, Launch};
use trestle::storage::Reimport;

use crate::command_line::{assert_ended, text};
use crate::small_disk::SmallDisk;
use crate::{Lab, Test, case, records};

const SYSTEM: &str = "[service.io]\nmemory = '192M'\npassthrough = ['storage']
                      [vm.guest]\nmemory = '128M'
                      device = [{ type = 'block', image = 'records.img', size = '512M' }]";
const DISK: &str = "/dev/vda";
/// More than the small disk has room for.
const RECORDS: u32 = 100_000;

pub fn tests() -> Vec<Test> {
    let on_small_disk = [
        case!(Core, a_full_host_disk_ends_the_run_and_keeps_what_was_flushed, "qemu-virt"),
        case!(Sel4, a_full_host_disk_ends_the_run_and_keeps_what_was_flushed, "rpi4").long(),
        case!(Core, a_full_host_disk_fails_the_shutdown),
        case!(Sel4, a_full_host_disk_ends_the_console_and_restores_the_terminal),
        case!(Core, a_run_that_starts_on_a_full_host_disk_names_it_and_spoils_nothing),
    ];
    let on_small_disk = on_small_disk.map(|test| test.requiring(SmallDisk::check_allowed));
    let others = ["read", "write"]
        .map(|operation| case!(Sel4, a_host_disk_error_ends_the_run_with_its_cause, operation));
    on_small_disk.into_iter().chain(others).collect()
}

/// A lab whose state folder is on a small disk.
struct Host<'a> {
    lab: &'a Lab,
    disk: SmallDisk,
    board: &'a str,
}

impl<'a> Host<'a> {
    fn new(lab: &'a Lab, board: &'a str) -> Result<Self> {
        fs::write(lab.path("system.toml"), SYSTEM)?;
        Ok(Self { lab, disk: SmallDisk::mount(&lab.path("small"))?, board })
    }

    fn run_qemu(&self, command: Option<&str>) -> Result<Command> {
        let mut tool = self.lab.run_qemu(&[])?;
        tool.args(command.iter().flat_map(|it| ["--exec".into(), format!("guest:{it}")]));
        tool.args(["--timeout", "600", "--board", self.board]);
        tool.arg("--system").arg(self.lab.path("system.toml"));
        tool.arg("--state-dir").arg(self.disk.folder.join("state"));
        tool.stdout(Stdio::piped()).stderr(File::create(self.lab.path("console"))?);
        self.disk.enter(&mut tool).map(|()| tool)
    }

    fn output(&self, command: &str) -> Result<Output> {
        Ok(self.run_qemu(Some(command))?.stderr(Stdio::piped()).output()?)
    }

    #[track_caller]
    fn assert_ended_as_full(&self, status: std::process::ExitStatus) {
        let state = self.disk.folder.join("state");
        let message = format!("error: this machine's disk that holds {} is full", state.display());
        assert_eq!((status.code(), self.lab.count(&message)), (Some(1), 1));
    }

    fn check_records_with_room(&self, last: u32) -> Result<()> {
        self.disk.make_room()?;
        let and_one_more = records::write(DISK, last + 1..=last + 1);
        let output = self.output(&(records::check(DISK, last) + &and_one_more))?;
        assert_ended(&output, 0, &format!("{}\n", last + 1));
        Ok(())
    }
}

fn a_full_host_disk_ends_the_run_and_keeps_what_was_flushed(lab: &Lab, board: &str) -> Result<()> {
    let host = Host::new(lab, board)?;
    let mut run = host.run_qemu(Some(&records::write(DISK, 1..=RECORDS)))?.spawn()?;
    let mut flushed = 0;
    for line in BufReader::new(run.stdout.take().context("no pipe")?).lines() {
        flushed = line?.parse()?;
        if flushed == 3 {
            host.disk.fill()?;
        }
    }
    host.assert_ended_as_full(run.wait()?);
    // This finds a journal to replay, and no room to do it in.
    let too_early = host.output("true")?;
    assert_ended(&too_early, 1, "");
    assert!(text(&too_early.stderr).contains(" is full"), "{}", text(&too_early.stderr));
    host.check_records_with_room(flushed)
}

fn a_full_host_disk_fails_the_shutdown(lab: &Lab) -> Result<()> {
    let host = Host::new(lab, "qemu-virt")?;
    let mut run = host.run_qemu(None)?.stdin(Stdio::piped()).spawn()?;
    let mut script = run.stdin.take().context("no pipe")?;
    // While the disk is open, what is written to it stays in the guest's memory.
    let unflushed = format!("sleep 600 <{DISK} >/dev/null 2>&1 &");
    let write = format!("dd if=/dev/urandom of={DISK} bs=1M seek=1 count=1 && echo cached");
    writeln!(script, "{unflushed}\n{}{write}", records::write(DISK, 1..=3))?;
    let mut printed = run.stdout.take().context("no pipe")?;
    read_until(&mut printed, "cached\n")?;
    host.disk.fill()?;
    drop(script);
    host.assert_ended_as_full(run.wait()?);
    host.check_records_with_room(3)
}

fn a_full_host_disk_ends_the_console_and_restores_the_terminal(lab: &Lab) -> Result<()> {
    let (host, terminal) = (Host::new(lab, "qemu-virt")?, nix::pty::openpty(None, None)?);
    let settings = tcgetattr(&terminal.master)?;
    let mut tool = host.run_qemu(None)?;
    let mut run = tool.stdin(terminal.slave.try_clone()?).stdout(terminal.slave).spawn()?;
    drop(tool);
    let mut terminal = File::from(terminal.master);
    read_until(&mut terminal, "guest:~# ")?;
    host.disk.fill()?;
    write!(terminal, "dd if=/dev/urandom of={DISK} bs=1M count=1 conv=fsync\r")?;
    host.assert_ended_as_full(run.wait()?);
    assert_eq!(tcgetattr(&terminal)?, settings);
    Ok(())
}

fn read_until(source: &mut impl Read, end: &str) -> Result<()> {
    let (mut shown, mut byte) = (Vec::new(), [0]);
    while !shown.ends_with(end.as_bytes()) {
        source.read_exact(&mut byte).with_context(|| format!("no {end:?} in {}", text(&shown)))?;
        shown.extend(byte);
    }
    Ok(())
}

fn a_run_that_starts_on_a_full_host_disk_names_it_and_spoils_nothing(lab: &Lab) -> Result<()> {
    let host = Host::new(lab, "qemu-virt")?;
    let assert_refused = |output: Output, file: &str| {
        assert_ended(&output, 1, "");
        let errors = text(&output.stderr);
        let complaint = errors.split("error: ").nth(1).unwrap_or_default();
        let place = host.disk.folder.join(file).display().to_string();
        assert!(complaint.contains(&place) && complaint.contains("No space left"), "{errors}");
    };
    host.disk.fill()?;
    assert_refused(host.output("true")?, "state/board-mac.json");
    host.disk.make_room()?;
    assert_ended(&host.output(&records::write(DISK, 1..=1))?, 0, "1\n");

    let versions = fs::read(host.disk.path("state/versions.txt"))?;
    host.disk.fill()?;
    assert_refused(host.output("true")?, "state/");
    assert_eq!(fs::read(host.disk.path("state/versions.txt"))?, versions);

    // The build's output goes to the folder for temporary files.
    let mut tool = lab.run_qemu(&["guest:true"])?;
    tool.arg("--system").arg(lab.path("system.toml")).env("TMPDIR", &host.disk.folder);
    host.disk.enter(&mut tool)?;
    assert_refused(tool.output()?, "");
    host.check_records_with_room(1)
}

fn a_host_disk_error_ends_the_run_with_its_cause(lab: &Lab, operation: &str) -> Result<()> {
    let layout = lab.layout(SYSTEM)?;
    let state = State::lock(&lab.path("state"))?;
    let mut peripherals = state.peripherals(&layout, &Reimport::Nothing)?;
    let failing = format!(
        "file.driver=blkdebug,file.inject-error.0.event={operation}_aio,file.inject-error.0.errno={}",
        nix::libc::EIO
    );
    let file = option_value(&peripherals.disk);
    peripherals.drive = format!("{failing},file.image.driver=file,file.image.filename={file}");
    let mut machine =
        lab.start(Launch::new(&lab.builder, &lab.platform, &layout, &peripherals)?)?;
    let Err(error) = machine.wait_until_up("guest") else { bail!("the guest has started") };
    let cause = format!("cannot {operation} {}: Input/output error", peripherals.disk.display());
    assert!(error.to_string().contains(&cause), "{error:#}");
    assert!(machine.shut_down().is_err_and(|error| error.is::<DiskFault>()));
    Ok(())
}
