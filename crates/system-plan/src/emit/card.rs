//! The text files on a card's boot partition.

use vm_config::pd::FACT_BYTES;

use crate::Layout;

pub const IMAGE_FILE: &str = "trestle.img";
pub const SCRIPT_FILE: &str = "boot.scr";

/// The firmware's `config.txt`.
pub fn firmware_config(layout: &Layout) -> String {
    let board = layout.board.card.iter().flat_map(|card| &card.config);
    let devices =
        (0..layout.vms.len()).flat_map(|vm| layout.hardware(vm)).flat_map(|device| &device.config);
    board.chain(devices).map(|line| format!("{line}\n")).collect()
}

/// It replaces U-Boot's own, which would start USB and stop at a prompt if the boot failed.
pub fn boot_environment(layout: &Layout) -> String {
    let script = layout.board.load_address / 4;
    let boot = format!("load mmc 0:1 {script:x} {} && source {script:x}", SCRIPT_FILE);
    let (delay, failure) = if layout.system.has_boot_prompt { (2, "") } else { (-2, "; reset") };
    format!(
        "baudrate=115200\nstdin=serial\nstdout=serial\nstderr=serial\nbootdelay={delay}\nbootcmd={boot}{failure}\n"
    )
}

pub fn boot_script(layout: &Layout) -> String {
    let address = layout.board.load_address;
    copy_facts(layout) + &format!("load mmc 0:1 {address:x} {IMAGE_FILE} && go {address:x}\n")
}

/// Copies each fact out of the firmware's tree, as a length and then its bytes.
pub(super) fn copy_facts(layout: &Layout) -> String {
    let mut script = "fdt addr ${fdtcontroladdr}\n".to_owned();
    for (address, fact) in layout.board.facts() {
        let (property, data, room) =
            (format!("{} {}", fact.source, fact.property), address + 8, FACT_BYTES - 8);
        script += &format!(
            "mw.l {address:x} 0\n\
                 if fdt get size len {property} && fdt get addr from {property} && itest ${{len}} -le {room:x}; then\n    \
                 cp.b ${{from}} {data:x} ${{len}}\n    mw.l {address:x} ${{len}}\nfi\n"
        );
    }
    script
}
