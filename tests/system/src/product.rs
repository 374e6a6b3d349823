//! What a product needs: native components, networks, its own software, and builds that repeat.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::{Command, Output};

use anyhow::{Context, Result};
use ed25519_dalek::{Signer, SigningKey};
use trestle::host::process::{CommandOutcome, command};
use trestle::host::tools;
use trestle::run::Machine;

use crate::command_line::text;
use crate::network::LOOPBACK;
use crate::{Lab, Test, case, script, updates};

const SEED: [u8; 32] = *b"only the signer has these bytes.";

pub fn tests() -> Vec<Test> {
    vec![
        case!(Sel4, components_in_rust_and_c_answer_a_guest),
        case!(Sel4, networks_keep_guests_apart),
        case!(Sel4, trestlectl_takes_ssh_only_with_a_key),
        case!(Sel4, a_locked_build_repeats_without_a_network).long(),
        case!(Sel4, one_lock_file_serves_every_board).long(),
        case!(Sel4, the_gateway_signs_and_gets_out_only_through_wan).long(),
        case!(Sel4, the_gateway_is_updated_whole_and_in_part).long(),
        case!(Sel4, the_gateway_builds_twice_alike_for_the_pi).long(),
    ]
}

fn gateway_folder() -> PathBuf {
    crate::workspace().join("examples/gateway")
}

fn build_signer(lab: &Lab) -> Result<()> {
    let (objects, _lock) = lab.builder.cache.workshop("gateway-build")?;
    command(gateway_folder().join("build"))
        .arg(lab.path("built"))
        .env("CARGO_TARGET_DIR", objects)
        .read()?;
    Ok(fs::write(lab.path("signing.key"), SEED)?)
}

fn assert_signs(machine: &mut Machine, vm: &str, client: &str) -> Result<()> {
    for message in ["", "pay 100 to the bearer"] {
        let signature = SigningKey::from_bytes(&SEED).sign(message.as_bytes());
        assert_eq!(
            machine.run(vm, &format!("printf '{message}' | {client}"))?,
            format!("{signature:x}\n")
        );
    }
    Ok(())
}

fn components_in_rust_and_c_answer_a_guest(lab: &Lab) -> Result<()> {
    build_signer(lab)?;
    let sdk = lab.sdk()?.folder().join("board/qemu_virt_aarch64/release");
    fs::write(lab.path("echo.c"), include_str!("../programs/echo_component.c"))?;
    let mut compiler = command("aarch64-linux-gnu-gcc");
    compiler.current_dir(lab.path("")).args([
        "-Wall",
        "-Werror",
        "-O2",
        "-ffreestanding",
        "-nostdlib",
        "-static",
    ]);
    compiler
        .args(["-Wl,--build-id=none", "-o", "echo.elf", "echo.c", "-I"])
        .arg(sdk.join("include"));
    compiler.arg("-L").arg(sdk.join("lib")).args(["-Tmicrokit.ld", "-lmicrokit"]).read()?;
    let mut machine = lab.boot(
        "[vm.guest]\nmemory = '96M'\nregions = ['mailbox', 'wire']\nfiles = { '/usr/bin/sign' = 'built/app/sign' }
         [region]\nmailbox.size = '4K'\nwire.size = '8K'
         [pd.signer]\nprogram = 'built/signer'\npriority = 5\ndata.KEY = 'signing.key'
         regions = [{ name = 'mailbox', symbol = 'MAILBOX', channel = 0 }]
         [pd.echo]\nprogram = 'echo.elf'\npriority = 12\nbudget = '1ms'
         log = { symbol = 'log_ring', channel = 3 }
         regions = [{ name = 'wire', symbol = 'wire', channel = 7 }]
         devices = [{ name = 'gpio', symbol = 'gpio', channel = 8 }]",
    )?;
    // The signer runs only once the client sleeps, so that has to be woken.
    assert_signs(&mut machine, "guest", "sign /dev/uio0")?;
    assert_eq!(
        machine.run("guest", &script!("ask-echo-component", "0x100"))?,
        "wire\n1\n0x00000161\n"
    );

    machine.run("guest", &script!("ask-echo-component", "0xdead"))?;
    lab.step_until(&mut machine, "trestle: echo: faulted, and stays stopped: Memory", 1)?;
    assert_eq!([lab.count("echo| ready"), lab.count("echo| told to fault")], [1, 1]);
    assert_signs(&mut machine, "guest", "sign /dev/uio0")?;
    machine.shut_down()
}

fn networks_keep_guests_apart(lab: &Lab) -> Result<()> {
    fs::write(lab.path("blob"), "firmware\n")?;
    let system = Lab::example("networks")?
        .replace("[service.io]", "[service.io]\nfirmware = { 'maker/chip.bin' = 'blob' }");
    let mut launch = lab.launch(&lab.platform, &lab.layout(&system)?)?;
    let capture = trestle::run::qemu::option_value(&lab.path("frames"));
    launch.qemu.args(["-object", &format!("filter-dump,id=dump,netdev=net,file={capture}")]);
    let mut machine = lab.start(launch)?;
    assert_eq!(machine.run("io", "cat /lib/firmware/maker/chip.bin")?, "firmware\n");
    let mut reaches = |vm, host| {
        machine.capture(vm, &format!("ping -c 1 -W 1 -p 5a {host}")).map(|it| it.status == 0)
    };
    assert!(reaches("web", LOOPBACK)? && !reaches("store", LOOPBACK)?);
    // The three guests have addresses in one range, so only their networks keep them apart.
    assert!(
        reaches("store", "10.1.0.1")?
            && !reaches("store", "10.1.0.3")?
            && !reaches("camera", "10.1.0.2")?
    );
    assert_eq!(machine.run("web", "wget -qO- 10.1.0.2/motto")?, "made at start-up\n");
    let service = machine.run("io", "cat /run/lease-br1")?;
    let pry = format!("ip route add default dev eth0; ping -c 1 -W 1 {service}");
    assert!(machine.capture("store", &pry)?.output.contains(" 0 packets received"));
    machine.shut_down()?;

    // The camera's ARP request left the board with its VLAN's tag, and the store's did not leave.
    let frames = fs::read(lab.path("frames"))?;
    let has = |bytes: &[u8]| frames.windows(bytes.len()).any(|window| window == bytes);
    assert!(has(&[0x81, 0, 0, 20, 8, 6]) && !has(&[0, 0, 0, 0, 0, 0, 10, 1, 0, 3]));
    Ok(())
}

/// Boots a system whose `io` takes the key `admin`, and returns the port that leads to its ssh.
fn boot_with_ssh(lab: &Lab, system: &str) -> Result<(Machine, u16)> {
    lab.boot_forwarding(system, "io", [22]).map(|(machine, [port])| (machine, port))
}

pub fn make_ssh_key(lab: &Lab, name: &str) -> Result<()> {
    tools::install(&lab.builder.cache, &[&[("ssh", "openssh-client")]])?;
    command("ssh-keygen")
        .args(["-t", "ed25519", "-N", "", "-f"])
        .arg(lab.path(name))
        .read()
        .map(drop)
}

fn ssh(lab: &Lab, port: u16, login: [&str; 2], line: &str) -> Result<Output> {
    Ok(ssh_command(lab, port, login, line).output()?)
}

pub fn ssh_command(
    lab: &Lab,
    port: u16,
    [user, key]: [&str; 2],
    line: &str,
) -> std::process::Command {
    let mut ssh = command("ssh");
    ssh.current_dir(lab.path("")).args([
        "-F",
        "none",
        "-i",
        key,
        "-p",
        &port.to_string(),
        "-l",
        user,
    ]);
    let options = [
        "BatchMode=yes",
        "IdentityAgent=none",
        "HostKeyAlias=board",
        "StrictHostKeyChecking=accept-new",
        "UserKnownHostsFile=known",
    ];
    ssh.args(options.into_iter().flat_map(|option| ["-o", option])).args(["127.0.0.1", line]);
    ssh
}

pub const ADMIN: [&str; 2] = ["trestle", "admin"];

fn trestlectl_takes_ssh_only_with_a_key(lab: &Lab) -> Result<()> {
    ["admin", "stranger"].iter().try_for_each(|name| make_ssh_key(lab, name))?;
    let system =
        Lab::example("managed")?.replace("[service.io]", "[service.io]\nssh_keys = ['admin.pub']");
    let (mut machine, port) = boot_with_ssh(lab, &system)?;
    for login in [["trestle", "stranger"], ["root", "admin"]] {
        assert!(
            text(&ssh(lab, port, login, "list")?.stderr).contains("Permission denied (publickey)")
        );
    }
    assert!(text(&ssh(lab, port, ADMIN, "sh -c id")?.stderr).contains("unrecognized subcommand"));
    assert!(
        text(&ssh(lab, port, ADMIN, "trestlectl --json start slot")?.stdout)
            .contains("\"running\"")
    );
    lab.step_until(&mut machine, "slot: booting", 1)?;
    machine.run("slot", "true")?;
    machine.shut_down()?;

    // ssh would refuse a host whose key had changed.
    let (machine, port) = boot_with_ssh(lab, &system)?;
    assert!(text(&ssh(lab, port, ADMIN, "list")?.stdout).contains(" off "));
    machine.shut_down()
}

fn copy(lab: &Lab, from: &[&str], to: &str) -> Result<()> {
    fs::create_dir_all(lab.path(to))?;
    command("cp")
        .current_dir(lab.path(""))
        .args(["-r", "--sparse=always"])
        .args(from)
        .arg(to)
        .read()
        .map(drop)
}

/// Builds the lab's `system.toml` with `files`, then again in another folder and with no network.
fn assert_builds_alike(lab: &Lab, board: &str, files: &[&str]) -> Result<()> {
    // The copy of an imported folder has other times.
    let epoch = [("SOURCE_DATE_EPOCH", "1000000000")];
    lab.tool("build-image")?.args([board, "--lock", "--output", "image"]).envs(epoch).read()?;
    copy(lab, &[files, &["system.toml", "system.lock"]].concat(), "else/where")?;
    let mut offline = command("unshare");
    offline
        .args(["--map-root-user", "--net"])
        .arg(std::env::current_exe()?)
        .current_dir(lab.path("else/where"));
    offline.args(["build-image", board, "--output", "image"]).envs(epoch).read()?;
    let outputs = ["image", "image.versions", "image.disk"]
        .into_iter()
        .filter(|name| lab.path(name).exists());
    outputs
        .map(|name| {
            Command::new("cmp").arg(lab.path(name)).arg(lab.path("else/where").join(name)).read()
        })
        .try_for_each(|same| same.map(drop))
}

fn a_locked_build_repeats_without_a_network(lab: &Lab) -> Result<()> {
    fs::create_dir_all(lab.path("share/inner"))?;
    fs::write(lab.path("share/inner/file"), "seed")?;
    fs::write(lab.path("disk.img"), [7; 8192])?;
    let system = Lab::system(
        "window",
        "device = [{ type = 'block', image = 'disk.img' }, { type = 'fs', folder = 'share' }, { type = 'rng' }]",
    );
    fs::write(lab.path("system.toml"), &system)?;
    assert_builds_alike(lab, "qemu-virt", &["share", "disk.img"])?;
    let list = fs::read_to_string(lab.path("image.versions"))?;
    for (name, licence, source) in [
        ("linux-source-6.12", "GPL-2", "Debian: linux 6.12"),
        ("e2fsprogs", "GPL-2", "Debian: e2fsprogs "),
        ("vhost-device-rng", "Apache-2.0", "crates.io"),
        ("crate:ed25519-dalek", "BSD-3-Clause", "crates.io"),
    ] {
        let line =
            list.lines().find(|line| line.starts_with(&format!("{name}\t"))).context(name)?;
        assert!(line.contains(licence) && line.contains(source), "{line}");
    }

    let refusal = || {
        Ok::<_, anyhow::Error>(text(&lab.tool("build-image")?.arg("qemu-virt").output()?.stderr))
    };
    fs::write(lab.path("system.toml"), system + "\npackages = ['fio']")?;
    assert!(refusal()?.contains("system.lock does not pin "));
    let lock = fs::read_to_string(lab.path("system.lock"))?;
    fs::write(lab.path("system.lock"), lock.replace("\nrust = \"", "\nrust = \"0."))?;
    fs::write(lab.path("system.toml"), Lab::system("window", ""))?;
    assert!(refusal()?.contains("system.lock pins rust 0."));
    Ok(())
}

fn one_lock_file_serves_every_board(lab: &Lab) -> Result<()> {
    fs::write(lab.path("system.toml"), "[vm.guest]\nmemory = '128M'")?;
    let lock_for = |board| {
        _ = fs::remove_file(lab.path("system.lock"));
        lab.tool("build-image")?.args([board, "--lock"]).read()?;
        anyhow::Ok(fs::read_to_string(lab.path("system.lock"))?)
    };
    assert_eq!(lock_for("qemu-virt")?, lock_for("rpi4")?);
    assert_eq!(lab.run_qemu(&["guest:hostname"])?.read()?, "guest\n");
    lab.tool("build-image")?.args(["rpi4", "--model=2gb"]).read().map(drop)
}

/// Follows the example's README, and returns its system.
fn set_up_gateway(lab: &Lab) -> Result<String> {
    build_signer(lab)?;
    updates::make_keys(lab)?;
    lab.tool("debian-guest")?.read()?;
    copy(lab, &[&gateway_folder().join("files").to_string_lossy()], ".")?;
    Ok(fs::read_to_string(gateway_folder().join("gateway.toml"))?)
}

fn the_gateway_signs_and_gets_out_only_through_wan(lab: &Lab) -> Result<()> {
    let (mut machine, ssh_port) = boot_with_ssh(lab, &set_up_gateway(lab)?)?;
    let server = TcpListener::bind("127.0.0.1:0")?;
    let port = server.local_addr()?.port();
    std::thread::spawn(move || {
        for mut stream in server.incoming().flatten().take(2) {
            _ = stream
                .read(&mut [0; 4096])
                .and_then(|_| stream.write_all(b"HTTP/1.0 200 OK\r\n\r\nfrom the uplink\n"));
        }
    });
    machine.run(
        "app",
        "mount -t virtiofs app /opt && until ip -4 address | grep -q 192.168.7; do sleep 1; done",
    )?;
    assert_signs(&mut machine, "app", "/opt/sign /dev/mem")?;

    let get = |peer: &str| {
        format!(
            "timeout 8 bash -c 'exec 3<>/dev/tcp/{peer} && printf \"GET http://{LOOPBACK}:{port}/ HTTP/1.0\\r\\n\\r\\n\" >&3 && tail -n 1 <&3'"
        )
    };
    let (through_wan, direct) = (get("192.168.7.1/3128"), get(&format!("{LOOPBACK}/{port}")));
    assert_eq!(machine.run("app", &through_wan)?, "from the uplink\n");
    // Not even if it takes an address on the uplink's network.
    machine.run("app", "ip address add 10.0.2.99/24 dev eth0")?;
    assert_ne!(machine.capture("app", &direct)?.status, 0);
    assert!(ssh(lab, ssh_port, ADMIN, "stop wan")?.status.success());
    for attempt in [&through_wan, &direct] {
        assert_ne!(machine.capture("app", attempt)?.status, 0);
    }
    assert!(ssh(lab, ssh_port, ADMIN, "start wan")?.status.success());
    lab.step_until(&mut machine, "wan: booting", 2)?;
    machine.run("wan", "until netstat -ltn | grep -q 3128; do sleep 0.1; done")?;
    assert_eq!(machine.run("app", &through_wan)?, "from the uplink\n");
    machine.shut_down()?;
    // Wiping a slot must leave the service VM time for its watchdog.
    assert_eq!(lab.count("io: booting"), 1);
    Ok(())
}

fn the_gateway_is_updated_whole_and_in_part(lab: &Lab) -> Result<()> {
    let system = set_up_gateway(lab)?;
    let version = |number: u64| system.replace("version = 1", &format!("version = {number}"));
    let (mut machine, port) = boot_with_ssh(lab, &system)?;
    updates::build_update(lab, "qemu-virt", &version(2))?;
    machine.run("app", "echo kept >/root/note")?;
    updates::over_ssh(lab, port, "update")?;
    updates::reboot(&mut machine)?;
    lab.step_until(&mut machine, "version 2 is confirmed", 1)?;
    Lab::be_patient(&mut machine);
    assert_eq!(machine.run("app", "mount -t virtiofs app /opt; cat /root/note")?, "kept\n");
    assert_signs(&mut machine, "app", "/opt/sign /dev/mem")?;

    updates::build_with(lab, &["qemu-virt", "--guest=wan"], &version(3))?;
    updates::over_ssh(lab, port, "update")?;
    updates::over_ssh(lab, port, "reboot wan")?;
    lab.step_until(&mut machine, "version 3 of wan is confirmed", 1)?;
    assert_eq!(lab.count("app: booting"), 2);
    machine.shut_down()
}

fn the_gateway_builds_twice_alike_for_the_pi(lab: &Lab) -> Result<()> {
    fs::write(lab.path("system.toml"), set_up_gateway(lab)?)?;
    assert_builds_alike(
        lab,
        "rpi4",
        &["built", "debian", "files", "admin.pub", "release.key.pub", "signing.key"],
    )
}
