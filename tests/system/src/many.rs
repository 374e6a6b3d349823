//! Systems of other shapes than one guest and one service VM.

use anyhow::Result;

use crate::isolation::KILLED_BY_SIGBUS;
use crate::network::echo_through_this_machine;
use crate::{Lab, Test, case, script};

pub fn tests() -> Vec<Test> {
    vec![
        case!(Sel4, four_guests_with_eight_devices_talk_to_one_another),
        case!(Sel4, each_service_vm_sees_only_its_own_window),
        case!(Sel4, a_guest_drives_a_real_nic_without_a_service_vm),
    ]
}

fn four_guests_with_eight_devices_talk_to_one_another(lab: &Lab) -> Result<()> {
    const GUESTS: [&str; 4] = ["a", "b", "c", "d"];
    let mut machine = lab.boot(Lab::example("four-guests")?)?;
    for guest in GUESTS {
        assert_eq!(machine.run(guest, &script!("use-eight-devices"))?, "8\n");
    }
    for guest in GUESTS {
        let names = "for name in a b c d; do wget -qO- $(cat /common/$name)/name; done";
        assert_eq!(machine.run(guest, names)?, "a\nb\nc\nd\n");
        let disks = machine.run("io", &format!("head -qn 1 /data/disks/{guest}-*.img"))?;
        assert_eq!(disks, format!("{guest}\n{guest}\n"));
    }
    assert!(machine.run("a", "cat /common/d")?.starts_with("192.168.100."));
    machine.shut_down()
}

fn each_service_vm_sees_only_its_own_window(lab: &Lab) -> Result<()> {
    let layout = lab.layout(Lab::example("two-services")?)?;
    let mut machine = lab.boot_on(&lab.platform, &layout)?;
    echo_through_this_machine(&mut machine, "guest", 2)?;
    machine.run("guest", "echo kept | dd of=/dev/vda conv=sync,fsync")?;
    assert_eq!(machine.run("storage", "head -n 1 /data/disks/guest.img")?, "kept\n");
    for (own, service) in ["network", "storage"].into_iter().enumerate() {
        for (device, window) in layout.vms[2].windows.iter().enumerate() {
            let status = machine.capture(service, &format!("devmem {:#x}", window.base))?.status;
            assert_eq!(status, if device == own { 0 } else { KILLED_BY_SIGBUS });
        }
    }
    machine.shut_down()
}

fn a_guest_drives_a_real_nic_without_a_service_vm(lab: &Lab) -> Result<()> {
    let mut machine = lab.boot(Lab::example("no-service")?)?;
    echo_through_this_machine(&mut machine, "guest", 2)?;
    machine.shut_down()
}
