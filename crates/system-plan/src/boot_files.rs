//! The text files on a card's boot partition.

use vm_config::pd::FACT_BYTES;

use crate::Plan;

impl Plan {
    pub const IMAGE_FILE: &str = "trestle.img";
    pub const SCRIPT_FILE: &str = "boot.scr";

    /// The firmware's `config.txt`.
    pub fn firmware_config(&self) -> String {
        let board = self.board.card.iter().flat_map(|card| &card.config);
        let devices =
            (0..self.vms.len()).flat_map(|vm| self.hardware(vm)).flat_map(|device| &device.config);
        board.chain(devices).map(|line| format!("{line}\n")).collect()
    }

    /// It replaces U-Boot's own, which would start USB and stop at a prompt if the boot failed.
    pub fn boot_environment(&self) -> String {
        let script = self.board.load_address / 4;
        let boot = format!("load mmc 0:1 {script:x} {} && source {script:x}", Self::SCRIPT_FILE);
        let (delay, failure) = if self.system.has_boot_prompt { (2, "") } else { (-2, "; reset") };
        format!(
            "baudrate=115200\nstdin=serial\nstdout=serial\nstderr=serial\nbootdelay={delay}\nbootcmd={boot}{failure}\n"
        )
    }

    /// Copies each fact out of the firmware's tree, as a length and then its bytes, and boots.
    pub fn boot_script(&self) -> String {
        let mut script = "fdt addr ${fdtcontroladdr}\n".to_owned();
        for (address, fact) in self.board.facts() {
            let (property, data, room) =
                (format!("{} {}", fact.source, fact.property), address + 8, FACT_BYTES - 8);
            script += &format!(
                "mw.l {address:x} 0\n\
                 if fdt get size len {property} && fdt get addr from {property} && itest ${{len}} -le {room:x}; then\n    \
                 cp.b ${{from}} {data:x} ${{len}}\n    mw.l {address:x} ${{len}}\nfi\n"
            );
        }
        let address = self.board.load_address;
        script + &format!("load mmc 0:1 {address:x} {} && go {address:x}\n", Self::IMAGE_FILE)
    }
}
