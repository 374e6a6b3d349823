//! The seL4 boot image.

use std::collections::BTreeMap;
use std::fs;

use anyhow::{Result, ensure};
use system_plan::emit;
use system_plan::emit::microkit::{ImageFile, Region, VmImages};
use system_plan::{Access, Layout};

use super::loader::LoaderImage;
use super::{Builder, Output};
use crate::host::files::write;
use crate::host::process::CommandOutcome;
use crate::host::sdk::Sdk;

const LINKED: &str = "linked.img";
/// Not zeroes, which would take no room.
const PADDING: &[u8] = &[0xa5; 64 << 10];

impl Output {
    pub const SEL4_IMAGE: &str = "sel4.img";
}

impl Builder {
    /// A VM's kernel and initrd, checked to fit its memory.
    pub fn vm_images(
        &self,
        layout: &Layout,
        vm: usize,
        access: Access,
        output: &mut Output,
    ) -> Result<[Vec<u8>; 2]> {
        let images = match (&layout.system.vms[vm].own, emit::root::software(layout, vm, access)) {
            (Some(own), _) => [own.kernel.clone(), own.initrd.clone()],
            (None, software) => {
                let software = software.unwrap_or_default();
                [fs::read(self.linux_for(&software)?.image)?, self.initramfs(&software, output)?]
            }
        };
        layout.check_images(vm, &images[0], images[1].len() as u64)?;
        Ok(images)
    }

    /// Writes [`Output::SEL4_IMAGE`].
    pub fn sel4_image(&self, sdk: &Sdk, layout: &Layout, access: Access) -> Result<Output> {
        let config = if layout.is_smp() { "smp-release" } else { "release" };
        let kernel = sdk.kernel(&layout.board.sdk_board, config)?;
        let numbers = kernel.numbers()?;
        let mut output = self.output()?;
        output.inputs.insert(kernel.input()?);

        // VMs with the same kernel share one copy of it.
        let mut files: BTreeMap<Vec<u8>, ImageFile> = BTreeMap::new();
        let mut images = Vec::new();
        for vm in 0..layout.vms.len() {
            let [kernel, initrd] = self.vm_images(layout, vm, access, &mut output)?.map(|bytes| {
                let file = ImageFile { name: format!("image-{}", files.len()), len: bytes.len() };
                files.entry(bytes).or_insert(file).clone()
            });
            images.push(VmImages { kernel, initrd });
        }
        let layout = layout.for_build(files.values().map(|file| file.len), &kernel.memory()?)?;
        let mut description = emit::microkit::describe(&layout, &images, numbers, access);
        let setups = description.files.iter().map(|(name, bytes)| (name, bytes));
        for (name, bytes) in files.iter().map(|(bytes, file)| (&file.name, bytes)).chain(setups) {
            write(output.path(name), bytes)?;
        }
        // The tool takes only a file that reaches its region's last page.
        for region in &description.regions {
            if let Some(file) = &region.file {
                fs::File::options().write(true).open(output.path(file))?.set_len(region.size)?;
            }
        }
        let link = |xml: String| {
            write(output.path("system.xml"), xml)?;
            let mut microkit = sdk.tool();
            microkit.current_dir(output.path("")).args(["system.xml", "--output", LINKED]);
            microkit.args(["--board", &layout.board.sdk_board, "--config", config]);
            microkit.arg("--search-path").arg(self.programs.folder()).read()?;
            LoaderImage::new(fs::read(output.path(LINKED))?, &kernel)
        };
        let mut image = link(description.to_string())?;
        if !image.would_start()? {
            write(output.path("padding"), PADDING)?;
            description.regions.push(Region::file("padding", PADDING.len() as u64));
            image = link(description.to_string())?;
            ensure!(image.would_start()?, "Microkit cannot start an image of this size");
        }
        fs::remove_file(output.path(LINKED))?;
        write(output.path(Output::SEL4_IMAGE), image.bytes)?;
        self.cache.pins.check(&output.inputs).map(|()| output)
    }
}
