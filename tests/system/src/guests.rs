//! Guests that bring their own kernel, and reaching guests from the host.

use std::fs::{self, File};
use std::process::Command;

use anyhow::{Context, Result};
use system_plan::Software;
use trestle::build::linux::Linux;
use trestle::build::sources;
use trestle::debian_guest::BootFiles;
use trestle::host::process::{Background, CommandOutcome, command};
use trestle::host::tools;

use crate::command_line::{assert_ended, text};
use crate::{Lab, Test, case, script};

pub fn tests() -> Vec<Test> {
    vec![
        case!(Sel4, debian_boots_to_a_login_and_takes_ssh).long(),
        case!(Sel4, u_boot_loads_debian_from_its_disk).long(),
        case!(Sel4, u_boot_reads_its_disk),
        case!(Sel4, a_kernel_that_cannot_use_a_window_is_told_so),
        case!(Sel4, a_separately_built_kernel_does_io_through_its_window).long(),
        case!(Core, exec_uses_the_shell_of_a_guest_with_its_own_kernel),
        case!(Sel4, a_guest_with_its_own_kernel_is_shut_down_cleanly),
        case!(Core, ssh_reaches_a_guest_through_a_forwarded_port),
        case!(Sel4, gdb_stops_in_one_vms_vmm),
    ]
}

fn use_example(lab: &Lab, name: &str) -> Result<()> {
    Ok(fs::write(lab.path("system.toml"), Lab::example(name)?)?)
}

fn run_qemu(lab: &Lab, commands: &[&str]) -> Result<Command> {
    let mut tool = lab.run_qemu(commands)?;
    tool.args(["--timeout", "900"]);
    Ok(tool)
}

/// Starts `tool`, and waits for it to write `sign`. Its output goes to the console log.
fn start_until(lab: &Lab, tool: &mut Command, sign: &str) -> Result<Background> {
    let log = File::create(lab.path("console"))?;
    let run = Background(tool.stdout(log.try_clone()?).stderr(log).spawn()?);
    lab.wait_for(|| {
        [sign, "error: ", "has stopped"].iter().any(|end| lab.console().contains(end))
    })?;
    assert!(lab.console().contains(sign));
    Ok(run)
}

/// Returns the public key, which is also the file `key.pub`.
fn make_ssh_key(lab: &Lab) -> Result<String> {
    tools::install(&lab.builder.cache, &[&[("ssh", "openssh-client")]])?;
    command("ssh-keygen").args(["-t", "ed25519", "-N", "", "-f"]).arg(lab.path("key")).read()?;
    Ok(fs::read_to_string(lab.path("key.pub"))?)
}

/// Runs `script` through the port that the run says it forwards to `target`.
fn ssh(lab: &Lab, target: &str, script: &str) -> Result<String> {
    let (console, end) = (lab.console(), format!(" to {target}"));
    let port = console
        .lines()
        .find_map(|line| line.strip_prefix("trestle: forwarding 127.0.0.1:")?.strip_suffix(&end));
    let mut ssh = command("ssh");
    ssh.current_dir(lab.path("")).args(["-F", "none", "-i", "key"]);
    for option in [
        "BatchMode=yes",
        "ConnectTimeout=120",
        "IdentityAgent=none",
        "StrictHostKeyChecking=no",
        "UserKnownHostsFile=/dev/null",
    ] {
        ssh.args(["-o", option]);
    }
    ssh.args(["-p", port.context("no port is forwarded")?, "root@127.0.0.1", script]).read()
}

/// A command that ends once a client has made the file `/tmp/done`.
const AWAIT_CLIENT: &str =
    "echo listening >/dev/console; until test -e /tmp/done; do sleep 1; done";

fn debian_boots_to_a_login_and_takes_ssh(lab: &Lab) -> Result<()> {
    use_example(lab, "debian")?;
    lab.tool("debian-guest")?.read()?;
    assert!(!lab.tool("debian-guest")?.output()?.status.success(), "it overwrote the disk");
    let script = format!("debian:{}{AWAIT_CLIENT}", script!("admit-ssh-key", make_ssh_key(lab)?));
    let mut tool = run_qemu(lab, &[&script])?;
    let mut run = start_until(lab, tool.args(["--forward", "debian:22"]), "debian| listening")?;
    let facts = "cat /tmp/audit /proc/1/comm; findmnt -no SOURCE /; uname -r; touch /tmp/done";
    let facts = ssh(lab, "debian:22", facts)?;
    assert!(facts.starts_with("systemd\n/dev/vda1\n6.12.") && facts.contains("+deb13"), "{facts}");
    assert!(run.0.wait()?.success());
    let console = lab.console();
    assert!(console.contains("debian login: root") && console.contains("debian: powered off"));
    Ok(())
}

fn u_boot_loads_debian_from_its_disk(lab: &Lab) -> Result<()> {
    // The second vCPU starts from a page that U-Boot has to leave alone.
    let system = Lab::example("u-boot")?.replace("[vm.debian]", "[vm.debian]\ncores = [0, 0]");
    lab.tool("debian-guest")?.read()?;
    let mut machine = lab.boot(&system)?;
    let facts = machine.run("debian", "cat /proc/1/comm; nproc; findmnt -no SOURCE /")?;
    assert_eq!(facts, "systemd\n2\n/dev/vda1\n");
    machine.run("debian", "touch /root/kept /run/lost; reboot")?;
    assert_eq!(machine.run("debian", "ls /root; test ! -e /run/lost")?, "kept\n");
    assert!(machine.run("debian", "sync; echo c >/proc/sysrq-trigger").is_err());
    lab.step_until(&mut machine, "debian: booting", 3)?;
    assert_eq!(machine.run("debian", "ls /root")?, "kept\n");
    assert_eq!(lab.count("debian: crashed"), 1);
    machine.shut_down()?;
    let console = lab.console();
    assert!(
        console.contains("Retrieving file: /boot/vmlinuz")
            && console.contains("debian: powered off")
    );
    Ok(())
}

fn u_boot_reads_its_disk(lab: &Lab) -> Result<()> {
    fs::create_dir(lab.path("debian"))?;
    fs::copy(BootFiles::get(&lab.builder.cache)?.u_boot(), lab.path("debian/u-boot.bin"))?;
    fs::write(lab.path("debian/debian.img"), "from the disk...".repeat(1 << 16))?;
    let mut machine = lab.boot(Lab::example("u-boot")?)?;
    for (shown, typed) in [
        ("Net:", " virtio read 41000000 9 1; md.b 41000000 10; poweroff\r"),
        ("from the disk...", ""),
        ("debian: powered off", ""),
    ] {
        while !lab.console().contains(shown) {
            machine.step()?;
        }
        machine.type_on_console("debian", typed.as_bytes())?;
    }
    machine.shut_down()
}

fn a_kernel_that_cannot_use_a_window_is_told_so(lab: &Lab) -> Result<()> {
    let debian = BootFiles::get(&lab.builder.cache)?;
    use_example(lab, "own-kernel")?;
    fs::copy(debian.initrd(), lab.path("initrd.img"))?;
    let refusal = |kernel: &[u8]| {
        fs::write(lab.path("Image"), kernel)?;
        let output = run_qemu(lab, &["guest:true"])?.output()?;
        assert_ended(&output, 1, "");
        let errors = text(&output.stderr);
        assert!(errors.contains("set shared_memory = \"all\""), "{errors}");
        anyhow::Ok(errors)
    };
    let kernel = fs::read(debian.kernel())?;
    assert!(refusal(&fs::read(debian.u_boot())?)?.contains("U-Boot cannot use a window"));
    assert!(refusal(&kernel)?.contains("lacks CONFIG_DMA_RESTRICTED_POOL"));
    // One that looks able to is found out when its driver starts.
    let disguised = [kernel.as_slice(), b"restricted-dma-pool"].concat();
    assert!(refusal(&disguised)?.contains("error: guest cannot use its window"));
    Ok(())
}

/// What makes an initrd with only BusyBox usable, as process 1.
pub const BARE_SHELL: &str = "/bin/busybox --install -s /bin; mkdir /proc; mount -t proc proc /proc; mount -t devtmpfs dev /dev; exec sh";

fn a_separately_built_kernel_does_io_through_its_window(lab: &Lab) -> Result<()> {
    let fragments = ["images/examples/own-kernel.config", "images/linux/window.config"];
    let config = fragments.into_iter().flat_map(sources::under).map(|(_, config)| text(config));
    let linux = Linux::with_config(&lab.builder.cache, "small", &config.collect::<String>())?;
    fs::copy(linux.image, lab.path("Image"))?;
    // This initrd has BusyBox. Its shell becomes process 1, so there is no init to power off.
    fs::copy(BootFiles::get(&lab.builder.cache)?.initrd(), lab.path("initrd.img"))?;
    let start = &format!("quiet rdinit=/bin/sh -- -c \\\"{BARE_SHELL}\\\"");
    fs::write(lab.path("system.toml"), Lab::example("own-kernel")?.replace("quiet", start))?;
    let script = format!("guest:{}", script!("use-own-window"));
    let output = run_qemu(lab, &[&script])?.output()?;
    assert_ended(&output, 0, "assigned reserved memory node own-window\n");
    assert!(text(&output.stderr).contains("guest: powered off"));
    Ok(())
}

/// Sets up the example `own-kernel`, with BusyBox, a shell on the console and no agent.
fn bring_own_guest(lab: &Lab) -> Result<()> {
    let mut software = Software::bare("own");
    software.init.shell = true;
    let initrd = lab.builder.initramfs(&software, &mut lab.builder.output()?)?;
    fs::write(lab.path("initrd.img"), initrd)?;
    fs::copy(&lab.builder.linux.image, lab.path("Image"))?;
    use_example(lab, "own-kernel")
}

fn exec_uses_the_shell_of_a_guest_with_its_own_kernel(lab: &Lab) -> Result<()> {
    bring_own_guest(lab)?;
    let long = "it's 100% \\ !".repeat(300);
    let commands = [
        "guest:touch old; printf 'a\\0\\r\\n'; echo '<0>noise' >/dev/kmsg; echo oops >&2",
        &format!("guest:cat <<'END'\n{long}\nEND"),
        "guest:reboot",
        "guest:ls; exit 7",
        "guest:echo no",
    ];
    let output = run_qemu(lab, &commands)?.output()?;
    assert_ended(&output, 7, &format!("a\0\r\n{long}\n"));
    let errors = text(&output.stderr);
    assert!(
        ["oops\n", "noise\n", "guest: powered off"].iter().all(|line| errors.contains(line)),
        "{errors}"
    );
    Ok(())
}

fn a_guest_with_its_own_kernel_is_shut_down_cleanly(lab: &Lab) -> Result<()> {
    bring_own_guest(lab)?;
    let busy = "guest:exec 3>/dev/vda; echo kept >&3; echo busy >/dev/console; sleep 600";
    let mut run = start_until(lab, &mut run_qemu(lab, &[busy])?, "guest| busy")?;
    nix::sys::signal::kill(
        nix::unistd::Pid::from_raw(run.0.id().cast_signed()),
        nix::sys::signal::SIGINT,
    )?;
    assert_eq!(run.0.wait()?.code(), Some(130));
    assert!(lab.console().contains("guest: powered off"));
    let output = run_qemu(lab, &["guest:head -n 1 /dev/vda", "guest:echo c >/proc/sysrq-trigger"])?
        .output()?;
    assert_ended(&output, 1, "kept\n");
    assert!(text(&output.stderr).contains("error: guest crashed"));
    Ok(())
}

fn ssh_reaches_a_guest_through_a_forwarded_port(lab: &Lab) -> Result<()> {
    make_ssh_key(lab)?;
    let system = Lab::example("ssh")?;
    // The service VM runs a server too, so that a port that led to the wrong VM would show.
    let server =
        system.lines().filter(|line| line.starts_with("packages") || line.starts_with("files"));
    let service = format!("[service.io]\n{}", server.collect::<Vec<_>>().join("\n"));
    fs::write(lab.path("system.toml"), system.replace("[service.io]", &service))?;
    let serve = "mkdir /etc/dropbear; dropbear -R -s";
    let mut tool =
        run_qemu(lab, &[&format!("io:{serve}"), &format!("guest:{serve}; {AWAIT_CLIENT}")])?;
    tool.args(["--forward", "guest:22", "--forward", "io:22"]);
    let mut run = start_until(lab, &mut tool, "listening")?;
    assert_eq!(ssh(lab, "io:22", "hostname")?, "io\n");
    assert_eq!(ssh(lab, "guest:22", "hostname; touch /tmp/done")?, "guest\n");
    assert!(run.0.wait()?.success());

    let taken = std::net::TcpListener::bind("127.0.0.1:0")?;
    let forward = format!("{}:guest:22", taken.local_addr()?.port());
    let refused = run_qemu(lab, &[])?.args(["--forward", &forward]).output()?;
    assert_ended(&refused, 1, "");
    assert!(text(&refused.stderr).contains("cannot listen on port"));
    Ok(())
}

fn gdb_stops_in_one_vms_vmm(lab: &Lab) -> Result<()> {
    tools::install(&lab.builder.cache, &[&[("gdb-multiarch", "gdb-multiarch")]])?;
    let mut tool = run_qemu(lab, &["guest:true"])?;
    let mut run = start_until(lab, tool.args(["--gdb", "0"]), "break-vmm-guest")?;
    let console = lab.console();
    let printed = console.lines().find_map(|line| line.strip_prefix("trestle: waiting for: "));
    // The service VM's VMM passes this place first.
    let session = format!(
        "exec timeout 300 {} -nx -batch -ex 'break-vmm-guest microkit_main' -ex continue \
         -ex 'x/s $running_vmm' -ex backtrace -ex delete -ex detach",
        printed.context("no command was printed")?
    );
    let shown = command("sh").args(["-c", &session]).read()?;
    let expected = ["vmm_pd::microkit_main () at", "\"vmm-guest\"", "vmm-pd.rs:"];
    assert!(expected.iter().all(|part| shown.contains(part)), "{shown}");
    assert!(run.0.wait()?.success());
    Ok(())
}
