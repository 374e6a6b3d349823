//! The seL4 boot image.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use sha2::{Digest, Sha256};
use system_plan::emit;
use system_plan::emit::microkit::{ImageStore, Region, check_capabilities};
use system_plan::{Access, Layout};
use walkdir::WalkDir;

use super::loader::LoaderImage;
use super::{Builder, Output};
use crate::host::files::{replace, write};
use crate::host::process::CommandOutcome;
use crate::host::sdk::Sdk;

/// Microkit's names of the kernel for one core, and of that for several.
pub const KERNEL_CONFIGS: [&str; 2] = ["release", "smp-release"];
const LINKED: &str = "linked.img";
const REPORT: &str = "report.txt";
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
        let (kernel, initrd) = self.vm_image_parts(layout, vm, access, output)?;
        Ok([kernel, initrd.concat()])
    }

    fn vm_image_parts(
        &self,
        layout: &Layout,
        vm: usize,
        access: Access,
        output: &mut Output,
    ) -> Result<(Vec<u8>, Vec<Vec<u8>>)> {
        let (kernel, initrd) = match &layout.system.vms[vm].own {
            Some(own) => (own.kernel.clone(), vec![own.initrd.clone()]),
            None => {
                let software = emit::root::software(layout, vm, access).unwrap_or_default();
                (
                    fs::read(self.linux_for(&software)?.image)?,
                    self.initramfs_archives(&software, output)?,
                )
            }
        };
        layout.check_images(vm, &kernel, initrd.iter().map(|part| part.len() as u64).sum())?;
        Ok((kernel, initrd))
    }

    /// Writes [`Output::SEL4_IMAGE`].
    pub fn sel4_image(&self, sdk: &Sdk, layout: &Layout, access: Access) -> Result<Output> {
        self.sel4_image_beside(None, sdk, layout, access)
    }

    /// The same, but the file `last` keeps the image for the next build, which may then skip the
    /// Microkit tool. That takes seconds.
    pub fn sel4_image_beside(
        &self,
        last: Option<&Path>,
        sdk: &Sdk,
        layout: &Layout,
        access: Access,
    ) -> Result<Output> {
        let config = KERNEL_CONFIGS[usize::from(layout.is_smp())];
        let kernel = sdk.kernel(&layout.board.sdk_board, config)?;
        let numbers = kernel.numbers()?;
        let mut output = self.output()?;
        output.inputs.insert(kernel.input()?);

        let (mut store, mut images) = (ImageStore::default(), Vec::new());
        for vm in 0..layout.vms.len() {
            let (kernel, initrd) = self.vm_image_parts(layout, vm, access, &mut output)?;
            let with_len = |bytes: Vec<u8>| {
                let len = bytes.len();
                (bytes, len)
            };
            images.push(store.add(with_len(kernel), initrd.into_iter().map(with_len)));
        }
        let layout = layout.for_build(store.bytes(), &kernel.memory()?)?;
        let mut description = emit::microkit::describe(&layout, &images, numbers, access);
        check_capabilities(&layout, &description, false)?;
        for (bytes, file) in store.files() {
            write(output.path(&file.name), &bytes[file.offset..][..file.len])?;
        }
        for (name, bytes) in &description.files {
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
            microkit.arg("--search-path").arg(self.programs.folder());
            LoaderImage::new(link_or_reuse(&mut microkit, &output, last)?, &kernel)
        };
        let mut image = link(description.to_string())?;
        if !image.would_start()? {
            write(output.path("padding"), PADDING)?;
            description.regions.push(Region::file("padding", PADDING.len() as u64));
            image = link(description.to_string())?;
            ensure!(image.would_start()?, "Microkit cannot start an image of this size");
        }
        write(output.path(Output::SEL4_IMAGE), image.bytes)?;
        self.cache.pins.check(&output.inputs).map(|()| output)
    }
}

/// `last` has a hash of all that an image was linked from, and then that image.
fn link_or_reuse(microkit: &mut Command, output: &Output, last: Option<&Path>) -> Result<Vec<u8>> {
    let mut link = || {
        microkit.read()?;
        let image = fs::read(output.path(LINKED))?;
        [LINKED, REPORT].iter().for_each(|name| _ = fs::remove_file(output.path(name)));
        Ok(image)
    };
    let Some(last) = last else { return link() };
    let mut hash = Sha256::new().chain_update(output.versions_text());
    for file in WalkDir::new(output.path("")).min_depth(1).sort_by_file_name() {
        let file = file?;
        let contents = fs::read(file.path())?;
        hash.update(format!("{:?} {}", file.file_name(), contents.len()));
        hash.update(contents);
    }
    let hash = hash.finalize();
    if let Some(image) = fs::read(last).unwrap_or_default().strip_prefix(&hash[..]) {
        return Ok(image.into());
    }
    let image = link()?;
    // A run needs no room for this.
    _ = replace(last, |new| write(new, [&hash[..], &image].concat()));
    Ok(image)
}
