//! Backends that move data: folders, vsock, rng, passt, and one that the user brings.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use anyhow::Result;
use trestle::host::process::CommandOutcome;

use crate::network::echo_through_this_machine;
use crate::{Lab, Test, case, script};

pub fn tests() -> Vec<Test> {
    vec![
        case!(Sel4, guests_share_a_seeded_folder),
        case!(Sel4, vsock_and_rng_move_data),
        case!(Sel4, the_kernels_vsock_backend_moves_data),
        case!(Sel4, passt_carries_tcp_and_hides_the_service_vms_loopback),
        case!(Sel4, a_custom_backend_resizes_its_disk),
    ]
}

fn guests_share_a_seeded_folder(lab: &Lab) -> Result<()> {
    let (system, seed) = (Lab::example("shared-folder")?, lab.path("share"));
    fs::create_dir_all(seed.join("a \"b\""))?;
    fs::write(seed.join("a \"b\"/run"), "#!/bin/sh\necho seeded")?;
    fs::set_permissions(seed.join("a \"b\"/run"), fs::Permissions::from_mode(0o755))?;
    symlink("/etc/hostname", seed.join("link"))?;

    let mut machine = lab.boot(system)?;
    assert_eq!(
        machine.run("reader", "/mnt/a*/run; readlink /mnt/link")?,
        "seeded\n/etc/hostname\n"
    );
    assert_ne!(machine.capture("reader", "mount -o remount,rw /mnt; touch /mnt/new")?.status, 0);
    // Far more at once than the window holds.
    let written = machine.run("writer", &script!("write-shared-folder"))?;
    assert_eq!(machine.run("reader", "cat /mnt/[1-6] | md5sum")?, written);
    machine.run("writer", "reboot")?;
    machine.run("writer", "echo again >/mnt/again")?;
    machine.shut_down()?;

    // The seed does not come back, and what the guests wrote can be exported.
    let mut machine = lab.boot(system)?;
    assert_eq!(machine.run("reader", "cat /mnt/again; [ ! -L /mnt/link ]")?, "again\n");
    machine.shut_down()?;
    fs::write(lab.path("system.toml"), system)?;
    lab.tool("export")?.args(["share", "copy", "--state-dir", "state"]).read()?;
    assert_eq!(fs::read_to_string(lab.path("copy/again"))?, "again\n");
    Ok(())
}

fn vsock_and_rng_move_data(lab: &Lab) -> Result<()> {
    let mut machine = lab.boot(Lab::example("vsock-rng")?)?;
    let random = "cat /sys/class/misc/hw_random/rng_current; head -c 16k /dev/hwrng | gzip | wc -c";
    let random = machine.run("guest", random)?;
    let (name, packed) = random.trim().split_once('\n').unwrap();
    assert!(name.starts_with("virtio_rng") && packed.parse::<u32>()? > 16 << 10, "{random}");

    machine.run("io", &script!("serve-file-over-vsock"))?;
    for mebibytes in [4, 1] {
        machine.run(
            "guest",
            &format!("head -c {mebibytes}m /dev/urandom >sent; socat -b 65536 -u OPEN:sent VSOCK-CONNECT:2:1"),
        )?;
        machine.run(
            "io",
            &format!("until [ $(stat -c %s data) = {} ]; do sleep 0.1; done", mebibytes << 20),
        )?;
        machine.run("guest", "socat -u VSOCK-CONNECT:2:2 - | cmp - sent")?;
        // The guest answers only once the caller has closed its own direction.
        machine.run("guest", &script!("serve-hash-over-vsock"))?;
        let call = "echo CONNECT 3 | cat - data | socat -t 600 - UNIX:/run/trestle/guest.0/vsock";
        let hash = machine.run("guest", "md5sum <sent")?;
        assert_eq!(machine.run("io", call)?, format!("OK 3\n{hash}"));
        machine.run("guest", "reboot")?;
    }
    machine.shut_down()
}

fn the_kernels_vsock_backend_moves_data(lab: &Lab) -> Result<()> {
    let system =
        Lab::example("vsock-rng")?.replace("\"vsock\"", "'vsock', backend = 'vhost-vsock'");
    let mut machine = lab.boot(&system)?;
    machine.run("io", "socat -b 65536 -t 600 VSOCK-LISTEN:1,fork EXEC:cat &")?;
    for _ in 0..2 {
        let hashes = machine.run("guest", &script!("echo-over-vsock"))?;
        let (echoed, sent) = hashes.split_at(hashes.len() / 2);
        assert_eq!(echoed, sent);
        machine.run("guest", "reboot")?;
    }
    machine.shut_down()
}

fn passt_carries_tcp_and_hides_the_service_vms_loopback(lab: &Lab) -> Result<()> {
    let mut machine = lab.boot(Lab::example("passt")?)?;
    machine.run("io", "httpd -p 127.0.0.1:81 -h /etc && wget -qO- 127.0.0.1:81/hosts")?;
    echo_through_this_machine(&mut machine, "guest", 8)?;
    assert!(machine.run("io", "pidof passt")?.trim().parse::<u32>().is_ok());
    let through_own_address = "wget -T 2 -qO- $(cat /run/lease-eth0):81/hosts";
    assert_ne!(machine.capture("guest", through_own_address)?.status, 0);
    machine.shut_down()
}

fn a_custom_backend_resizes_its_disk(lab: &Lab) -> Result<()> {
    let mut machine = lab.boot(Lab::example("custom")?)?;
    assert_eq!(machine.run("guest", "cat /sys/block/vda/size")?, "32768\n");
    let resize = r#"{"execute":"qmp_capabilities"}{"execute":"block_resize","arguments":{"node-name":"disk","size":33554432}}"#;
    machine.run("io", &format!("(echo '{resize}'; sleep 1) | nc 127.0.0.1 4444"))?;
    machine.run("guest", "until grep -q 65536 /sys/block/vda/size; do sleep 0.1; done")?;
    machine.run("guest", "echo last | dd of=/dev/vda seek=65535 conv=sync,fsync")?;
    assert_eq!(machine.run("io", "tail -c 512 /data/disks/custom.img | head -n 1")?, "last\n");
    machine.shut_down()
}
