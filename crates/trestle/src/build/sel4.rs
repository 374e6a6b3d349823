//! The seL4 boot image.

use std::collections::BTreeMap;
use std::fs;

use anyhow::{Context, Result, ensure};
use system_plan::microkit::{ImageFile, Region, VmImages};
use system_plan::{Access, Plan};

use super::{Builder, Output};
use crate::host::process::CommandOutcome;
use crate::host::sdk::Sdk;

const LOADER_MAGIC: u64 = 0x5e14_dead_14de_5ead;
const LARGE_PAGE: u64 = 2 << 20;
/// More than the IPC buffer and the boot information, which seL4 maps after the initial task.
const TAIL_BYTES: u64 = 16 << 10;
/// Not zeroes, which would take no room.
const PADDING: &[u8] = &[0xa5; 64 << 10];

impl Output {
    pub const SEL4_IMAGE: &str = "sel4.img";
}

impl Builder {
    /// A VM's kernel and initrd, checked to fit its memory.
    pub fn vm_images(
        &self,
        plan: &Plan,
        vm: usize,
        access: Access,
        output: &mut Output,
    ) -> Result<[Vec<u8>; 2]> {
        let images = match (&plan.system.vms[vm].own, plan.software(vm, access)) {
            (Some(own), _) => [own.kernel.clone(), own.initrd.clone()],
            (None, software) => {
                let software = software.unwrap_or_default();
                [fs::read(self.linux_for(&software)?.image)?, self.initramfs(&software, output)?]
            }
        };
        plan.check_images(vm, &images[0], images[1].len() as u64)?;
        Ok(images)
    }

    /// Writes [`Output::SEL4_IMAGE`].
    pub fn sel4_image(&self, sdk: &Sdk, plan: &Plan, access: Access) -> Result<Output> {
        let config = if plan.is_smp() { "smp-release" } else { "release" };
        let invocations = sdk.invocations(&plan.board.sdk_board, config)?;
        let mut output = self.output()?;
        output.inputs.insert(sdk.input(&plan.board.sdk_board, config)?);

        // VMs with the same kernel share one copy of it.
        let mut files: BTreeMap<Vec<u8>, ImageFile> = BTreeMap::new();
        let mut images = Vec::new();
        for vm in 0..plan.vms.len() {
            let [kernel, initrd] = self.vm_images(plan, vm, access, &mut output)?.map(|bytes| {
                let file = ImageFile { name: format!("image-{}", files.len()), len: bytes.len() };
                files.entry(bytes).or_insert(file).clone()
            });
            images.push(VmImages { kernel, initrd });
        }
        let plan = plan.refit(files.values())?;
        let mut description = plan.microkit(&images, invocations, access);
        let setups = description.files.iter().map(|(name, bytes)| (name, bytes));
        for (name, bytes) in files.iter().map(|(bytes, file)| (&file.name, bytes)).chain(setups) {
            fs::write(output.path(name), bytes)?;
        }
        // The tool takes only a file that reaches its region's last page.
        for region in &description.regions {
            if let Some(file) = &region.file {
                fs::File::options().write(true).open(output.path(file))?.set_len(region.size)?;
            }
        }
        let link = |xml: String| {
            fs::write(output.path("system.xml"), xml)?;
            let mut microkit = sdk.tool();
            microkit.current_dir(output.path("")).args([
                "system.xml",
                "--output",
                Output::SEL4_IMAGE,
            ]);
            microkit.args(["--board", &plan.board.sdk_board, "--config", config]);
            microkit.arg("--search-path").arg(self.programs.folder()).read()?;
            would_start(&fs::read(output.path(Output::SEL4_IMAGE))?)
        };
        if !link(description.to_string())? {
            fs::write(output.path("padding"), PADDING)?;
            description.regions.push(Region::file("padding", PADDING.len() as u64));
            ensure!(link(description.to_string())?, "Microkit cannot start an image of this size");
        }
        self.cache.pins.check(&output.inputs).map(|()| output)
    }
}

/// Microkit's initial task takes the 2 MiB after its own end for scratch space, and forgets its IPC
/// buffer. If it ends just short of such a boundary, it stops without a word.
fn would_start(image: &[u8]) -> Result<bool> {
    let words = image.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word));
    let header: Vec<u64> = words.skip_while(|&word| word != LOADER_MAGIC).take(6).collect();
    let [.., physical_end, offset]: [u64; 6] =
        header.try_into().ok().context("Microkit's image has no header")?;
    let end = physical_end.wrapping_sub(offset);
    Ok(end.next_multiple_of(LARGE_PAGE) - end > TAIL_BYTES)
}

#[test]
fn an_initial_task_may_not_end_just_short_of_a_large_page() {
    let starts = |end: u64| {
        let header = [0, LOADER_MAGIC, 0x101_dc74, 0x80_6000_0000, 0x6024_2000, end, 0x6004_2000];
        would_start(header.map(u64::to_le_bytes).as_flattened()).unwrap()
    };
    assert_eq!([0x6103_0000, 0x6104_1000, 0x6105_1000].map(starts), [true, false, true]);
}
