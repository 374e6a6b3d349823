use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, Output, Stdio};

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use trestle::host::process::{Background, CommandOutcome};
use trestle::run::qemu::{self, Peripherals};

use crate::{Lab, Test, case};

pub fn tests() -> Vec<Test> {
    vec![
        case!(Core, exec_prints_only_output_and_stops_at_a_failure),
        case!(Core, piped_input_is_a_script),
        case!(Core, a_signal_shuts_down_cleanly_and_a_second_run_is_refused),
        case!(Kvm, only_a_run_that_asks_falls_back),
        case!(Kvm, what_needs_sel4_is_refused_by_name),
        case!(Kvm, guests_come_back_when_their_host_reboots),
        case!(Core, a_guest_boots_its_own_compressed_kernel),
        case!(Sel4, bench_drives_a_board_through_its_serial_port),
        case!(Sel4, a_time_out_exits_with_124),
        case!(Sel4, killing_the_tool_ends_qemu),
        case!(Sel4, the_terminal_switches_vms_and_quits),
        case!(Sel4, a_changed_import_is_reported_and_kept_until_reimport),
        case!(Sel4, build_image_writes_an_image_its_versions_and_a_disk),
    ]
}

pub(super) fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}

#[track_caller]
pub(super) fn assert_ended(output: &Output, status: i32, printed: &str) {
    assert_eq!(
        (output.status.code(), text(&output.stdout)),
        (Some(status), printed.into()),
        "{}",
        text(&output.stderr)
    );
}

fn exec_prints_only_output_and_stops_at_a_failure(lab: &Lab) -> Result<()> {
    let commands = [
        "io:hostname",
        "guest:reboot",
        "guest:printf 'a:\\0\\r'; echo oops >&2",
        "guest:exit 7",
        "guest:echo no",
    ];
    let output = lab.run_qemu(&commands)?.output()?;
    assert_ended(&output, 7, "io\na:\0\r");
    let (errors, hypervisor) = (text(&output.stderr), lab.platform.hypervisor().to_string());
    assert!(errors.contains("oops\n"));
    assert!(
        [errors.lines().next(), errors.lines().last()]
            .iter()
            .all(|line| line.unwrap().contains(&hypervisor))
    );
    Ok(())
}

fn piped_input_is_a_script(lab: &Lab) -> Result<()> {
    let script = format!("wc -c <<END\n{}END\nhostname\nexit 3\n", "123456789\n".repeat(2000));
    fs::write(lab.path("script"), script)?;
    assert_ended(
        &lab.run_qemu(&[])?.stdin(File::open(lab.path("script"))?).output()?,
        3,
        "20000\nguest\n",
    );
    Ok(())
}

/// Starts a run that has left a write in its guest's page cache.
fn start_busy_run(lab: &Lab) -> Result<Child> {
    let busy = "guest:exec 3>/dev/vda; echo kept >&3; echo ready; sleep 600";
    let mut run = lab
        .run_qemu(&[busy])?
        .stdout(Stdio::piped())
        .stderr(File::create(lab.path("console"))?)
        .spawn()?;
    let mut line = String::new();
    BufReader::new(run.stdout.as_mut().context("no pipe")?).read_line(&mut line)?;
    assert_eq!(line, "ready\n");
    Ok(run)
}

fn a_signal_shuts_down_cleanly_and_a_second_run_is_refused(lab: &Lab) -> Result<()> {
    let mut run = start_busy_run(lab)?;
    let second = lab.run_qemu(&["guest:true"])?.output()?;
    assert_ended(&second, 1, "");
    assert!(text(&second.stderr).contains("another run is using"));
    kill(Pid::from_raw(run.id().cast_signed()), Signal::SIGINT)?;
    assert_eq!(run.wait()?.code(), Some(130));
    assert_ended(&lab.run_qemu(&["guest:head -n 1 /dev/vda"])?.output()?, 0, "kept\n");
    Ok(())
}

fn a_time_out_exits_with_124(lab: &Lab) -> Result<()> {
    assert_ended(&lab.run_qemu(&["guest:sleep 600"])?.args(["--timeout", "5"]).output()?, 124, "");
    Ok(())
}

fn killing_the_tool_ends_qemu(lab: &Lab) -> Result<()> {
    let mut run = start_busy_run(lab)?;
    let qemu = fs::read_to_string(format!("/proc/{0}/task/{0}/children", run.id()))?;
    let is_running =
        || fs::read(format!("/proc/{}/cmdline", qemu.trim())).is_ok_and(|line| !line.is_empty());
    assert!(is_running());
    run.kill()?;
    run.wait()?;
    lab.wait_for(|| !is_running())
}

fn the_terminal_switches_vms_and_quits(lab: &Lab) -> Result<()> {
    let size = nix::pty::Winsize { ws_row: 43, ws_col: 132, ws_xpixel: 0, ws_ypixel: 0 };
    let terminal = nix::pty::openpty(&size, None)?;
    let mut tool = lab.run_qemu(&[])?;
    tool.args(["--timeout", "600"]).stdin(terminal.slave.try_clone()?).stdout(terminal.slave);
    let mut run = tool.stderr(File::create(lab.path("console"))?).spawn()?;
    drop(tool);
    let mut terminal = File::from(terminal.master);
    for (expected, typed) in [
        ("guest:~# ", "sleep 600\r"),
        ("sleep 600\r\n", "\x03echo $(hostname)-$((6 * 7))\r"),
        ("guest-42", "stty size\r"),
        ("43 132", "\x1dn"),
        ("io:~# ", "echo $(hostname)-$((6 * 7))\r"),
        ("io-42", "\x1dq"),
        ("io: powered off", ""),
    ] {
        let mut shown = Vec::new();
        while !shown.ends_with(expected.as_bytes()) {
            let mut byte = [0];
            terminal
                .read_exact(&mut byte)
                .with_context(|| format!("no {expected:?} in {}", text(&shown)))?;
            shown.extend(byte);
        }
        std::thread::sleep(std::time::Duration::from_millis(500));
        terminal.write_all(typed.as_bytes())?;
    }
    assert!(run.wait()?.success());
    Ok(())
}

fn a_changed_import_is_reported_and_kept_until_reimport(lab: &Lab) -> Result<()> {
    fs::write(lab.path("system.toml"), system_plan::DEFAULT_SYSTEM)?;
    let read = || lab.run_qemu(&["guest:head -c 3 /dev/vda; blockdev --getsize64 /dev/vda"]);
    fs::write(lab.path("guest.img"), "old".repeat(512))?;
    assert_ended(&read()?.output()?, 0, "old1073741824\n");
    fs::write(lab.path("guest.img"), "new".repeat(512))?;
    let kept = read()?.output()?;
    assert_ended(&kept, 0, "old1073741824\n");
    assert!(text(&kept.stderr).contains("--reimport"));
    assert_ended(&read()?.arg("--reimport").output()?, 0, "new1073741824\n");
    Ok(())
}

fn build_image_writes_an_image_its_versions_and_a_disk(lab: &Lab) -> Result<()> {
    let build = |output: &str| {
        anyhow::Ok(lab.tool("build-image")?.args(["qemu-virt", "--output", output]).output()?)
    };
    assert_ended(&build("out")?, 0, "");
    let versions = fs::read_to_string(lab.path("out.versions"))?;
    assert!(
        ["busybox\t1:", "linux-source-6.12\t6.12.", &format!("/release\t{}", lab.sdk()?.version())]
            .iter()
            .all(|line| versions.contains(line))
    );
    assert_ended(&build("out.disk")?, 1, "");

    let _board = start_image(lab)?;
    lab.wait_for(|| lab.console().contains("\nudhcpc: lease of 10.0.2."))
}

/// Boots the image `out`.
fn start_image(lab: &Lab) -> Result<Background> {
    let mut board =
        qemu::virt(&Peripherals::new(&lab.path("out.disk"), "52:54:00:00:00:01".into()), 1);
    qemu::load_sel4(&mut board, &lab.path("out"), 0x7000_0000);
    lab.start_with_socket(board)
}

fn bench_drives_a_board_through_its_serial_port(lab: &Lab) -> Result<()> {
    let system = crate::workspace().join("images/systems/bench.toml");
    lab.tool("build-image")?
        .args(["qemu-virt", "--output", "out", "--system"])
        .arg(system)
        .read()?;
    let _board = start_image(lab)?;
    let mut bench = lab.tool("bench")?;
    bench.args([
        "--serial",
        "serial",
        "--server",
        "127.0.0.1",
        "--seen-as",
        "10.0.2.2",
        "--json",
        "json",
    ]);
    let table = bench
        .args(["--only", "tcp-tx,tcp-rx,posixaio-1m", "--boots", "1", "--seconds", "1"])
        .read()?;
    assert!(table.starts_with("Emulated"), "{table}");
    let json: serde_json::Value = serde_json::from_slice(&fs::read(lab.path("json"))?)?;
    for (row, subject) in [
        ("tcp-tx", "service"),
        ("tcp-tx", "trestle-other"),
        ("tcp-rx", "trestle"),
        ("posixaio-1m", "trestle"),
    ] {
        assert!(json["rows"][row][subject].as_f64() > Some(0.0), "{json}");
    }
    Ok(())
}

fn a_guest_boots_its_own_compressed_kernel(lab: &Lab) -> Result<()> {
    let mut software = system_plan::Software::bare("own");
    let script = "cat /proc/cmdline /sys/block/vda/size; poweroff";
    software.init.daemons.push(["sh", "-c", script].map(String::from).into());
    fs::write(lab.path("initrd"), lab.builder.initramfs(&software, &mut lab.builder.output()?)?)?;
    fs::copy(&lab.builder.linux.image, lab.path("Image"))?;
    trestle::host::process::command("gzip").arg("-1").arg(lab.path("Image")).read()?;
    let guest = "kernel = 'Image.gz'\ninitrd = 'initrd'\ncmdline = 'console=ttyAMA0 quiet a=\"<b>;\"'\n\
                 device = [{ type = 'block', image = 'own.img', size = '1M' }]";
    fs::write(lab.path("system.toml"), Lab::system("window", guest))?;
    let shown = lab.run_qemu(&[])?.args(["--timeout", "600"]).read()?;
    assert!(shown.contains("quiet a=\"<b>;\"\r\n2048\r\n"), "{shown}");
    Ok(())
}

fn only_a_run_that_asks_falls_back(lab: &Lab) -> Result<()> {
    // A cache that has everything but the SDK, which nothing serves.
    let cache = lab.path("cache/trestle");
    fs::create_dir_all(&cache)?;
    for entry in fs::read_dir(lab.builder.cache.root())? {
        let entry = entry?;
        if !entry.file_name().to_string_lossy().starts_with("microkit") {
            std::os::unix::fs::symlink(entry.path(), cache.join(entry.file_name()))?;
        }
    }
    let without_sdk = |subcommand, arguments: &[&str]| {
        let mut tool = lab.tool(subcommand)?;
        tool.args(arguments).env("XDG_CACHE_HOME", lab.path("cache")).env_remove("MICROKIT_SDK");
        anyhow::Ok(tool.env("MICROKIT_SDK_URL", "file:///nonexistent").output()?)
    };
    for refused in [without_sdk("run-qemu", &[])?, without_sdk("build-image", &["qemu-virt"])?] {
        assert_ended(&refused, 1, "");
        assert!(text(&refused.stderr).contains("save it as"));
    }
    let output = without_sdk("run-qemu", &["--fallback", "kvm", "--exec", "guest:hostname"])?;
    assert_ended(&output, 0, "guest\n");
    let errors = text(&output.stderr);
    assert!(
        errors.lines().next().is_some_and(|line| line.contains("with KVM") && line.contains("SDK")),
        "{errors}"
    );
    Ok(())
}

fn what_needs_sel4_is_refused_by_name(lab: &Lab) -> Result<()> {
    for (addition, name) in
        [("[service.two]", "a second service VM"), ("[vm.two]\ncores = [1]", "`cores`")]
    {
        fs::write(
            lab.path("system.toml"),
            format!("[service.io]\nmemory = '64M'\n{addition}\nmemory = '64M'"),
        )?;
        let output = lab.run_qemu(&[])?.output()?;
        assert_ended(&output, 1, "");
        assert!(text(&output.stderr).contains(&format!("{name} needs seL4")));
    }
    Ok(())
}

fn guests_come_back_when_their_host_reboots(lab: &Lab) -> Result<()> {
    let commands = ["guest:touch old", "io:reboot", "io:true", "guest:ls; hostname"];
    assert_ended(&lab.run_qemu(&commands)?.args(["--timeout", "600"]).output()?, 0, "guest\n");
    Ok(())
}
