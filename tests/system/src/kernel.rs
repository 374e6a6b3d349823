//! What the standard kernel can do, and how it gets more drivers.

use anyhow::{Context, Result};
use system_plan::Access;
use system_plan::emit::root::software;
use trestle::host::process::CommandOutcome;

use crate::applications::system;
use crate::{Lab, Test, case, script};

pub fn tests() -> Vec<Test> {
    vec![
        case!(Sel4, a_driver_in_kernel_config_needs_no_other_kernel),
        case!(Sel4, check_finds_a_misspelt_package_or_option),
        case!(Sel4, wireguard_veth_and_nftables_work).long(),
        case!(Sel4, podman_runs_a_container_on_its_bridge).long(),
        case!(Sel4, an_option_that_changes_the_kernel_gets_another).long(),
    ]
}

fn has_standard_kernel(lab: &Lab, text: &str) -> Result<bool> {
    let software = software(&lab.layout(text)?, 1, Access::Open).context("it is built in")?;
    Ok(lab.builder.linux_for(&software)?.image == lab.builder.linux.image)
}

fn a_driver_in_kernel_config_needs_no_other_kernel(lab: &Lab) -> Result<()> {
    let system = system(
        "kernel_config = ['CONFIG_DUMMY=y', 'CONFIG_NLMON=m']\ncmdline = 'dummy.numdummies=2'
         device = [{ type = 'rng' }]",
    );
    assert!(has_standard_kernel(lab, &system)?);
    let mut machine = lab.boot(&system)?;
    let facts = "ls /sys/class/net | grep dummy; head -c 9 /dev/hwrng | wc -c; insmod /usr/lib/modules/nlmon.ko";
    assert_eq!(machine.run("guest", facts)?, "dummy0\ndummy1\n9\n");
    machine.shut_down()
}

fn an_option_that_changes_the_kernel_gets_another(lab: &Lab) -> Result<()> {
    let system = system("kernel_config = ['CONFIG_KEYS=y']\ndevice = [{ type = 'rng' }]");
    assert!(!has_standard_kernel(lab, &system)?);
    let mut machine = lab.boot(&system)?;
    assert_eq!(
        machine.run("guest", "ls /proc/keys; head -c 9 /dev/hwrng | wc -c")?,
        "/proc/keys\n9\n"
    );
    machine.shut_down()
}

fn check_finds_a_misspelt_package_or_option(lab: &Lab) -> Result<()> {
    let check = |line: &str| {
        std::fs::write(lab.path("system.toml"), format!("[vm.a]\nmemory = '256M'\n{line}"))?;
        lab.tool("check")?.read()
    };
    for (line, refusal) in [
        (
            "packages = ['mosquito']",
            ":3: Debian has no package `mosquito`; did you mean `mosquitto`?",
        ),
        ("kernel_config = ['CONFIG_WIREGAURD=y']", "did you mean `CONFIG_WIREGUARD`?"),
    ] {
        let error = check(line).unwrap_err().to_string();
        assert!(error.contains(refusal), "{error}");
    }
    assert!(
        !check("packages = ['awk']\nkernel_config = ['CONFIG_DUMMY=y']")?.contains("not checked")
    );
    Ok(())
}

fn wireguard_veth_and_nftables_work(lab: &Lab) -> Result<()> {
    let mut machine =
        lab.boot(&system("packages = ['iproute2', 'nftables', 'wireguard-tools']"))?;
    assert_eq!(machine.run("guest", &script!("use-tunnel"))?, "through\nstopped\n");
    machine.shut_down()
}

fn podman_runs_a_container_on_its_bridge(lab: &Lab) -> Result<()> {
    let system = system(
        "packages = ['podman', 'nftables']
         device = [{ type = 'net' },
                   { type = 'block', image = 'images.img', size = '256M', mount = '/var/lib/containers' }]",
    );
    let mut machine = lab.boot(&system.replace("'256M'\nshared", "'512M'\nshared"))?;
    assert_eq!(machine.run("guest", &script!("use-podman"))?, "from a container\n");
    machine.shut_down()
}
