//! Real applications: from packages, from a container and from a root file system.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpStream};
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::Result;
use trestle::build::debian;
use trestle::host::cache::key;
use trestle::host::process::{CommandOutcome, command};
use trestle::host::tools;
use trestle::status::Step;
use trestle::storage::ext4::View;
use trestle::storage::folder::export_image;

use crate::lab::PATIENCE;
use crate::{Lab, Test, case, script};

pub fn tests() -> Vec<Test> {
    vec![
        case!(Sel4, nginx_and_mosquitto_run_from_packages_alone),
        case!(Sel4, a_container_keeps_its_database_across_a_power_cut),
        case!(Core, a_root_runs_its_own_init).long(),
        case!(Sel4, a_container_of_a_gibibyte_runs_in_a_small_guest).long(),
        case!(Sel4, a_debian_root_runs_systemd_on_the_window).long(),
        case!(Sel4, python_has_sqlite_and_certificates).long(),
        case!(Sel4, no_two_boots_share_a_key_from_an_install_script).long(),
    ]
}

/// `guest`, with a window, and whose table ends with `rest`.
pub fn system(rest: &str) -> String {
    Lab::system("window", rest)
}

pub fn ask(port: u16, request: &[u8], most_bytes: u64) -> Result<Vec<u8>> {
    let (mut stream, mut answer) = (TcpStream::connect((Ipv4Addr::LOCALHOST, port))?, Vec::new());
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(request)?;
    (&stream).take(most_bytes).read_to_end(&mut answer)?;
    _ = stream.shutdown(Shutdown::Both);
    Ok(answer)
}

fn nginx_and_mosquitto_run_from_packages_alone(lab: &Lab) -> Result<()> {
    fs::write(lab.path("listen.conf"), "listener 1883\nallow_anonymous true\n")?;
    let (mut machine, [web, broker]) =
        lab.boot_forwarding(Lab::example("packages")?, "app", [80, 1883])?;
    let page = String::from_utf8(ask(web, b"GET / HTTP/1.0\r\n\r\n", u64::MAX)?)?;
    assert!(page.starts_with("HTTP/1.1 200 OK") && page.contains("Welcome to nginx!"), "{page}");
    // MQTT 3.1.1's CONNECT, and its CONNACK.
    assert_eq!(ask(broker, b"\x10\x0d\0\x04MQTT\x04\x02\0\x3c\0\x01a", 4)?, b"\x20\x02\0\0");
    let facts = "stat -c %U /proc/$(pidof mosquitto) /var/lib/mosquitto; cd /usr; \
                 ls share/doc/nginx share/common-licenses/GPL-2 lib/*/gconv/ISO8859-15.so";
    assert_eq!(
        machine.run("app", facts)?,
        "mosquitto\nmosquitto\nlib/aarch64-linux-gnu/gconv/ISO8859-15.so\n\
         share/common-licenses/GPL-2\n\nshare/doc/nginx:\ncopyright\n"
    );
    machine.shut_down()
}

fn python_has_sqlite_and_certificates(lab: &Lab) -> Result<()> {
    let mut machine = lab.boot(&system("packages = ['python3', 'ca-certificates']"))?;
    let program = "import sqlite3, ssl; \
        print(*sqlite3.connect(':memory:').execute('select 6 * 7').fetchone(), \
              len(ssl.create_default_context().get_ca_certs()) > 100)";
    assert_eq!(machine.run("guest", &format!("python3 -c \"{program}\""))?, "42 True\n");
    machine.shut_down()
}

fn no_two_boots_share_a_key_from_an_install_script(lab: &Lab) -> Result<()> {
    let mut machine = lab.boot(&system("packages = ['ssl-cert']"))?;
    let key = "openssl pkey -pubout -in /etc/ssl/private/ssl-cert-snakeoil.key";
    let certified = "openssl x509 -noout -pubkey -in /etc/ssl/certs/ssl-cert-snakeoil.pem";
    let first = machine.run("guest", key)?;
    assert_eq!(machine.run("guest", certified)?, first);
    assert_eq!(machine.run("guest", "stat -c %G:%a /etc/ssl/private/*")?, "ssl-cert:640\n");
    machine.run("guest", "reboot")?;
    assert_ne!(machine.run("guest", key)?, first);
    machine.shut_down()
}

/// Copies a root that has these packages, unpacked, to the lab's folder `root`.
fn unpack(lab: &Lab, packages: &[&str]) -> Result<()> {
    let cache = &lab.builder.cache;
    let entry = cache.entry(&key("test-root", packages), |entry| {
        let (root, mut step) = (entry.join("root"), Step::begin("getting a root from Debian"));
        debian::extract(cache, debian::BOARD_ARCHITECTURE, packages, &root, &mut step)?;
        ["var", "dev"].iter().try_for_each(|folder| fs::remove_dir_all(root.join(folder)))?;
        debian::merge_usr(&root)
    })?;
    command("cp").arg("--archive").arg(entry.join("root")).arg(lab.path("root")).read().map(drop)
}

fn link_to_busybox(root: &Path, programs: &[&str]) -> Result<()> {
    Ok(programs.iter().try_for_each(|it| symlink("/usr/bin/busybox", root.join("usr").join(it)))?)
}

/// `prepare` may add to its root.
pub fn make_container(lab: &Lab, prepare: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    tools::install(&lab.builder.cache, &[&[("umoci", "umoci")]])?;
    unpack(lab, &["busybox", "socat", "sqlite3"])?;
    link_to_busybox(&lab.path("root"), &["bin/sh", "bin/id"])?;
    prepare(&lab.path("root"))?;
    fs::write(lab.path("app"), script!("count-visits"))?;
    let make = script!("make-container", "root", "app");
    command("sh").current_dir(lab.path("")).args(["-c", &make]).read().map(drop)
}

const CONTAINER: &str = "container = { archive = 'app.tar', ready = ['busybox', 'grep', ':0050 ', '/proc/net/tcp'] }
    device = [{ type = 'net' }, { type = 'block', image = 'data.img', size = '64M', mount = '/data' }]";
const VISIT: &str = "socat -u tcp:127.0.0.1:80 -";

fn a_container_keeps_its_database_across_a_power_cut(lab: &Lab) -> Result<()> {
    make_container(lab, |_| Ok(()))?;
    let (mut machine, disk) = lab.boot_volatile(&system(CONTAINER), 0)?;
    for count in 1..=3 {
        assert_eq!(machine.run("guest", VISIT)?, format!("1000:2000 /srv {count}\n"));
    }
    assert_eq!(machine.run("guest", "[ -e /usr/share/doc ] || echo deleted")?, "deleted\n");
    disk.cut(machine);

    let (mut machine, [port]) = lab.boot_forwarding(&system(CONTAINER), "guest", [80])?;
    assert_eq!(ask(port, b"", u64::MAX)?, b"1000:2000 /srv 4\n");
    assert_eq!(machine.run("guest", "sqlite3 $DATABASE 'pragma integrity_check'")?, "ok\n");
    assert_eq!((lab.count("making an ext4"), lab.count("checking the disk data.img")), (1, 1));
    machine.shut_down()?;

    // A new image takes the old one's place unasked, and the data stays.
    let edit = "umoci config --image oci:app --config.user 1000:7 && tar -cf app.tar -C oci .";
    command("sh").current_dir(lab.path("")).args(["-c", edit]).read()?;
    let mut machine = lab.boot(&system(CONTAINER))?;
    assert_eq!(machine.run("guest", VISIT)?, "1000:7 /srv 5\n");
    assert_eq!(
        (machine.run("io", "ls /data/volumes | wc -l")?, lab.count("checking")),
        ("2\n".into(), 1)
    );
    machine.shut_down()
}

fn a_container_of_a_gibibyte_runs_in_a_small_guest(lab: &Lab) -> Result<()> {
    make_container(lab, |root| {
        let mut noise = File::open("/dev/urandom")?.take(1 << 30);
        Ok(io::copy(&mut noise, &mut File::create(root.join("large"))?).map(drop)?)
    })?;
    let mut machine = lab.boot(&system(CONTAINER))?;
    let sum = command("md5sum").arg("large").current_dir(lab.path("root")).read()?;
    assert_eq!(machine.run("guest", "cd /; busybox md5sum large")?, sum);
    assert_eq!(machine.run("guest", VISIT)?, "1000:2000 /srv 1\n");
    machine.shut_down()
}

/// As Buildroot makes one.
fn a_root_runs_its_own_init(lab: &Lab) -> Result<()> {
    unpack(lab, &["busybox", "socat", "sqlite3"])?;
    link_to_busybox(&lab.path("root"), &["bin/sh", "sbin/init", "sbin/poweroff", "sbin/reboot"])?;
    let table = "::sysinit:/bin/busybox --install -s\n::once:/bin/sh -c 'echo $PPID >/started'\n\
                 ::shutdown:/bin/sh -c 'echo stopped >>/data/log'\n";
    fs::write(lab.path("root/etc/inittab"), table)?;
    command("tar")
        .current_dir(lab.path(""))
        .args(["--owner=0", "-czf", "root.tgz", "-C", "root", "."])
        .read()?;
    for (root, log) in [("root.tgz", "stopped\n"), ("root", "stopped\nstopped\nstopped\n")] {
        let disk = "{ type = 'block', image = 'data.img', size = '16M', mount = '/data' }";
        let mut machine = lab.boot(&system(&format!("root = '{root}'\ndevice = [{disk}]")))?;
        machine.run("guest", "until [ -s /started ]; do :; done; reboot")?;
        let facts = "until [ -s /started ]; do :; done; cat /started /proc/1/comm /data/log";
        assert_eq!(machine.run("guest", facts)?, format!("1\ninit\n{log}"));
        machine.shut_down()?;
    }
    assert_eq!(lab.count("checking the disk"), 0);
    Ok(())
}

fn a_debian_root_runs_systemd_on_the_window(lab: &Lab) -> Result<()> {
    const PARTITION_START: u64 = 1 << 20;
    lab.tool("debian-guest")?.read()?;
    let image = View::of_file(File::open(lab.path("debian/debian.img"))?, PARTITION_START)?;
    export_image(&image, &lab.path("root.tar"), &mut Step::begin("exporting Debian's root"))?;
    // As debootstrap leaves it.
    fs::write(lab.path("fstab"), "")?;
    let mut machine = lab.boot(&system(
        "root = 'root.tar'\nfiles = { '/etc/fstab' = 'fstab' }
         device = [{ type = 'net' }, { type = 'block', image = 'data.img', size = '64M', mount = '/data' }]",
    ))?;
    let facts = "cat /proc/1/comm; systemctl is-system-running; systemctl --failed --no-legend; \
                 dmesg | grep -c 'assigned reserved memory node'";
    assert_eq!(machine.run("guest", facts)?, "systemd\nrunning\n3\n");
    let id = machine.run("guest", "echo kept >/data/file; cat /etc/machine-id")?;
    machine.run("guest", "reboot")?;
    assert_eq!(machine.run("guest", "cat /data/file /etc/machine-id")?, format!("kept\n{id}"));
    assert_eq!(machine.run("guest", "echo still up || reboot")?, "still up\n");
    assert_eq!(machine.run("guest", "cat /data/file")?, "kept\n");
    assert_eq!((lab.count("guest: booting"), lab.count("checking the disk")), (2, 0));
    machine.shut_down()
}
