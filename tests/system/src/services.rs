//! What the built-in init does for the user's services, files and addresses.

use std::fs;
use std::os::unix::fs::symlink;

use anyhow::Result;

use crate::applications::system;
use crate::{Lab, Test, case};

pub fn tests() -> Vec<Test> {
    vec![
        case!(Core, a_service_has_its_user_and_is_waited_for),
        case!(Sel4, a_service_that_keeps_failing_backs_off_and_is_reported),
        case!(Sel4, a_guest_has_its_gateway_and_a_machine_id_that_lasts).long(),
    ]
}

fn a_service_has_its_user_and_is_waited_for(lab: &Lab) -> Result<()> {
    fs::create_dir_all(lab.path("app/empty"))?;
    let script =
        "#!/bin/sh\necho \"$(id -un) $PWD $WORD\" >/dev/stdout; sleep 2; : >/tmp/up; sleep 999";
    fs::write(lab.path("app/run"), script)?;
    symlink("run", lab.path("app/link"))?;
    let mut machine = lab.boot(
        "[service.io]\nmemory = '96M'\n[vm.guest]\nmemory = '96M'\nfiles = { '/lib/app' = 'app' }
         [[vm.guest.services]]\ncommand = ['./link']\nname = 'first'\nuser = 'nobody'\nfolder = '/usr/lib/app'
         environment.WORD = '$(a) \"b\"'\nready = 'test -e /tmp/up'
         [[vm.guest.services]]\ncommand = 'test -e /tmp/up && exec httpd -f -p 81'\nready = 81",
    )?;
    assert_eq!(
        machine.run("guest", "ls /tmp/up /lib/app; pidof httpd | wc -w")?,
        "/tmp/up\n\n/lib/app:\nempty\nlink\nrun\n1\n"
    );
    lab.step_until(&mut machine, "first: nobody /usr/lib/app $(a) \"b\"\n", 1)?;
    assert_eq!(lab.count("failure"), 0);
    machine.shut_down()
}

fn a_service_that_keeps_failing_backs_off_and_is_reported(lab: &Lab) -> Result<()> {
    let mut machine = lab.boot(
        "[vm.guest]\nmemory = '96M'
         services = [['absent'], ['true'], { command = 'printf oops; exit 3', ready = 80, ready_within = '2s' }]",
    )?;
    assert_eq!(machine.wait_until_up("guest").unwrap_err().to_string(), "guest could not start");
    for line in [
        "printf: oops\n",
        "init: printf ended with status 3; failure 1, next attempt in 400.0ms",
        "init: printf ended with status 3; failure 4, next attempt in 3.2s",
        "init: printf is not ready after 2 s",
        "init: true ended with status 0, and starts again each time it does",
        "init: absent did not start: cannot run \"absent\": No such file",
    ] {
        lab.step_until(&mut machine, line, 1)?;
    }
    machine.shut_down()?;
    assert_eq!(lab.count("guest: powered off"), 1);
    Ok(())
}

fn a_guest_has_its_gateway_and_a_machine_id_that_lasts(lab: &Lab) -> Result<()> {
    let system = system(
        "device = [{ type = 'net', address = '10.0.2.50/24', gateway = '10.0.2.2', dns = ['10.0.2.3'] }]
         [vm.other]\nmemory = '96M'\ndevice = [{ type = 'net', dns = ['10.0.2.9'] }]
         [vm.alone]\nmemory = '96M'",
    );
    let mut ids = Vec::new();
    let reordered = system.replace("device = [", "device = [{ type = 'rng' }, ");
    for (system, is_another_board) in [(&system, false), (&reordered, false), (&system, true)] {
        if is_another_board {
            fs::remove_dir_all(lab.path("state"))?;
        }
        let mut machine = lab.boot(system)?;
        let facts = "ip route | grep -o 'default via [0-9.]*'; cat /etc/resolv.conf";
        assert_eq!(machine.run("guest", facts)?, "default via 10.0.2.2\nnameserver 10.0.2.3\n");
        assert_eq!(machine.run("other", facts)?, "default via 10.0.2.2\nnameserver 10.0.2.9\n");
        let id = "grep -xE '[0-9a-f]{32}' /etc/machine-id";
        ids.push([machine.run("guest", id)?, machine.run("alone", id)?]);
        machine.shut_down()?;
    }
    assert!(ids[0] == ids[1] && ids[0][0] != ids[0][1] && ids[0][1] != ids[2][1], "{ids:?}");
    Ok(())
}
