//! Shared folders, as a guest's own Linux sees them.

use anyhow::Result;
use trestle::run::Machine;

use crate::devices::eventually;
use crate::{Lab, Test, case, script};

pub fn tests() -> Vec<Test> {
    vec![
        case!(Sel4, a_folder_keeps_attributes_and_carries_an_overlay),
        case!(Sel4, an_open_file_outlives_another_guests_unlink),
        case!(Sel4, a_full_folder_leaves_its_neighbour_room),
        case!(Sel4, a_neighbour_does_not_notice_many_files, 30_000).long(),
        case!(Sel4, a_neighbour_does_not_notice_many_files, 500_000).long(),
        case!(Sel4, a_folders_backend_keeps_to_its_share_of_memory),
        case!(Sel4, deep_open_folders_cost_only_their_own_guest).long(),
        case!(Sel4, a_slow_request_is_not_taken_for_a_hang).long(),
        case!(Sel4, a_custom_daemon_serves_a_folder),
    ]
}

const SERVICE: &str = "[service.io]\nmemory = '192M'\npassthrough = ['storage']";
const NEIGHBOUR: &str = "[vm.neighbour]\nmemory = '96M'
    device = [{ type = 'fs', folder = 'other', size = '16M', mount = '/mnt' },
              { type = 'block', image = 'disk.img', size = '8M' }]";
const FORGET: &str = "echo 3 >/proc/sys/vm/drop_caches";

/// `guest` has the folder `share`, whose table ends with `keys`.
fn system(packages: &[&str], keys: &str, others: &str) -> String {
    format!(
        "{SERVICE}\n{others}\n[vm.guest]\nmemory = '192M'\npackages = {packages:?}
         [[vm.guest.device]]\ntype = 'fs'\nfolder = 'share'\nmount = '/mnt'\n{keys}"
    )
}

fn use_neighbours_storage(machine: &mut Machine) -> Result<()> {
    let write = "dd if=/dev/urandom bs=64k count=16 | tee /mnt/data /dev/vda >data && sync";
    let read = "cmp data /mnt/data && head -c 1m /dev/vda | cmp data";
    machine.run("neighbour", &format!("{write} && {FORGET} && {read}")).map(drop)
}

fn a_folder_keeps_attributes_and_carries_an_overlay(lab: &Lab) -> Result<()> {
    let packages = ["acl", "attr", "coreutils", "util-linux"];
    let mut machine = lab.boot(&system(&packages, "size = '16M'", ""))?;
    let kept = [
        "100000:34 2 4102542245.123456789",
        r#"security.c="security.c""#,
        r#"trusted.b="trusted.b""#,
        r#"user.a="user.a""#,
        r#"trusted.d="link""#,
        "refused",
        "7:55 660",
        "user:8:r--",
        "777",
    ];
    let shown = machine.run("guest", &script!("use-file-attributes"))?;
    assert_eq!(shown.lines().collect::<Vec<_>>(), kept);
    assert_eq!(
        machine.run("guest", &script!("use-overlay"))?,
        ". ./changed ./emptied ./link ./renamed ./renamed/file\nold\nnew\n"
    );
    // It says so when it does without a feature.
    assert_eq!(machine.run("guest", "dmesg | grep overlayfs || true")?, "");
    machine.shut_down()
}

fn an_open_file_outlives_another_guests_unlink(lab: &Lab) -> Result<()> {
    let reader = "[vm.reader]\nmemory = '96M'
        device = [{ type = 'fs', folder = 'share', mount = '/mnt', read_only = true }]";
    let mut machine = lab.boot(&system(&[], "size = '16M'", reader))?;
    machine.run("guest", "cd /mnt; echo first >removed; echo second >replaced")?;
    let hold = "exec 3</mnt/removed 4</mnt/replaced; mkfifo go read";
    machine.run("reader", &format!("{hold}; (cat go - <&3; cat <&4) >read 2>&1 &"))?;
    machine.run("guest", "cd /mnt; rm removed; echo third >new; mv new replaced")?;
    machine.run("io", FORGET)?;
    eventually(&mut machine, "reader", "grep third /mnt/replaced && [ ! -e /mnt/removed ]")?;
    assert_eq!(machine.run("reader", "cat read & : >go; wait")?, "first\nsecond\n");
    let own = "cd /mnt; mkfifo pipe; exec 3<>pipe 4>file; rm pipe file; echo own >&4";
    let read = "stat -L -c %F /dev/fd/3; cat /dev/fd/4";
    assert_eq!(machine.run("guest", &format!("{own}; {read}"))?, "fifo\nown\n");
    machine.shut_down()
}

fn a_full_folder_leaves_its_neighbour_room(lab: &Lab) -> Result<()> {
    let mut machine = lab.boot(&system(&[], "size = '8M'", NEIGHBOUR))?;
    let assert_is_stopped = |machine: &mut Machine, vm, script: &str| {
        let filled = machine.capture(vm, script)?;
        assert!(filled.errors.contains("No space left on device"), "{filled:?}");
        use_neighbours_storage(machine)
    };
    assert_is_stopped(&mut machine, "guest", "dd if=/dev/zero of=/mnt/large bs=1M count=9")?;
    assert_eq!(machine.run("guest", "stat -f -c '%b %S %a' /mnt")?, "2048 4096 0\n");
    machine.run("guest", "rm /mnt/large; sync")?;
    // The service VM is quicker at making most of them.
    let thousands: u32 =
        machine.run("guest", "echo $(($(stat -f -c %d /mnt) / 1001))")?.trim().parse()?;
    machine.run("io", &script!("make-files", "/data/disks/share", 1, thousands))?;
    assert_is_stopped(&mut machine, "guest", &script!("make-files", "/mnt", 0, 0))?;
    assert_eq!(machine.run("guest", "stat -f -c %d /mnt")?, "0\n");
    machine.shut_down()
}

fn a_neighbour_does_not_notice_many_files(lab: &Lab, count: u32) -> Result<()> {
    let mut machine = lab.boot(&system(&[], "", NEIGHBOUR))?;
    let descriptors = |machine: &mut Machine| -> Result<u32> {
        let all = "for pid in $(pidof trestle-folder); do ls /proc/$pid/fd; done | wc -l";
        Ok(machine.run("io", all)?.trim().parse()?)
    };
    use_neighbours_storage(&mut machine)?;
    machine.run("guest", &script!("make-files", "/mnt", 1, 1))?;
    let before = descriptors(&mut machine)?;
    // The service VM is quicker at making the rest.
    for directory in 2..=count / 1000 {
        Lab::be_patient(&mut machine);
        machine.run("io", &script!("make-files", "/data/disks/share", directory, directory))?;
    }
    machine.run("guest", "(find /mnt -type f | wc -l >counting; mv counting count) &")?;
    while machine.capture("guest", "sleep 2; [ -e count ]")?.status != 0 {
        Lab::be_patient(&mut machine);
        use_neighbours_storage(&mut machine)?;
    }
    assert_eq!(machine.run("guest", "cat count")?, format!("{count}\n"));
    // A release that the guest has not waited for may be outstanding.
    assert!(descriptors(&mut machine)? <= before + 4);
    assert_eq!((lab.count("booting"), lab.count("Out of memory")), (3, 0));
    machine.shut_down()
}

fn a_folders_backend_keeps_to_its_share_of_memory(lab: &Lab) -> Result<()> {
    let mut machine =
        lab.boot(&system(&[], "size = '128M'", NEIGHBOUR).replacen("192M", "80M", 1))?;
    machine.run("guest", "dd if=/dev/zero of=/mnt/large bs=1M count=96 conv=fsync")?;
    let usage = machine.run("io", "cd /sys/fs/cgroup/guest.0; cat memory.peak memory.max")?;
    let usage = usage.lines().map(str::parse).collect::<Result<Vec<u64>, _>>()?;
    assert!(
        usage[0] > usage[1] / 2 && usage[0] < usage[1] + (1 << 20) && usage[1] < 20 << 20,
        "{usage:?}"
    );
    use_neighbours_storage(&mut machine)?;
    assert_eq!(lab.count("booting"), 3);
    machine.shut_down()
}

/// Linux keeps each folder above an open file in memory, and these are more than the service VM has.
fn deep_open_folders_cost_only_their_own_guest(lab: &Lab) -> Result<()> {
    let system = system(&["perl-base"], "size = '256M'", NEIGHBOUR).replacen("192M", "80M", 1);
    let mut machine = lab.boot(&system)?;
    let nest = "perl -e 'chdir q(/mnt); for (1..60000) { mkdir q(d) and chdir q(d) or die; \
                open $held[$_], q(>file) or die unless $_ % 100 }'";
    assert!(machine.run("guest", nest).is_err());
    use_neighbours_storage(&mut machine)?;
    assert_eq!(
        (lab.count("neighbour: booting"), lab.count("io: booting"), lab.count("neighbour.")),
        (1, 1, 0)
    );
    machine.shut_down()
}

fn a_slow_request_is_not_taken_for_a_hang(lab: &Lab) -> Result<()> {
    let mut machine = lab.boot(&system(&[], "size = '16M'", ""))?;
    machine.run("guest", "ls /mnt")?;
    // Well beyond the time that the backend has to answer a ping.
    let thaw = "sleep 20; fsfreeze --unfreeze /data/disks/share";
    machine.run("io", &format!("fsfreeze --freeze /data/disks/share || exit; ({thaw}) &"))?;
    assert_eq!(machine.run("guest", "echo late >/mnt/file; cat /mnt/file")?, "late\n");
    assert_eq!((lab.count("does not answer"), lab.count("guest: booting")), (0, 1));
    machine.shut_down()
}

fn a_custom_daemon_serves_a_folder(lab: &Lab) -> Result<()> {
    let keys = "size = '16M'\nvirtio_id = 26\nqueues = [64, 64]\nconfig_size = 40\npackages = ['virtiofsd']
        command = ['/usr/libexec/virtiofsd', '--socket-path={socket}', '--shared-dir={folder}',
                   '--tag={tag}', '--rlimit-nofile=0']";
    let mut machine = lab.boot(&system(&[], keys, "").replace("'fs'", "'custom'"))?;
    machine.run("guest", "echo data >/mnt/file; chown 12:34 /mnt/file")?;
    assert_eq!(machine.run("io", "stat -c '%u:%g %s' /data/disks/share/file")?, "12:34 5\n");
    let users =
        "for pid in $(pidof virtiofsd); do awk '/^Uid:/ { print $2 }' /proc/$pid/status; done";
    assert_eq!(machine.run("io", &format!("{users} | sort -u"))?, "65536\n");
    machine.shut_down()
}
