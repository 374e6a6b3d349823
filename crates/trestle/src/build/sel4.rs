//! The seL4 boot image.

use std::fs;

use anyhow::{Result, ensure};
use service_manifest::Verity;
use system_plan::emit;
use system_plan::emit::microkit::{ImageStore, Region, check_capabilities};
use system_plan::{Access, Layout};

use super::loader::LoaderImage;
use super::{Builder, Output, vcpu_cores};
use crate::application::Sealed;
use crate::host::files::write;
use crate::host::process::CommandOutcome;
use crate::host::sdk::Sdk;

/// Microkit's names of the kernel for one core, and of that for several.
pub const KERNEL_CONFIGS: [&str; 2] = ["release", "smp-release"];
const LINKED: &str = "linked.img";
const SPEC: &str = "spec.json";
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
                let mut software = emit::root::software(layout, vm, access).unwrap_or_default();
                let verity = self.seal_root(layout, vm, output)?;
                software.init.application.iter_mut().for_each(|it| it.verity = verity.clone());
                (
                    fs::read(self.linux_for(&software)?.image)?,
                    self.initramfs_archives(&software, output)?,
                )
            }
        };
        layout.check_images(vm, &kernel, initrd.iter().map(|part| part.len() as u64).sum())?;
        Ok((kernel, initrd))
    }

    /// None unless the system has `[update]`, and the VM a `container` or a `root`.
    fn seal_root(&self, layout: &Layout, vm: usize, output: &mut Output) -> Result<Option<Verity>> {
        let system = &layout.system;
        let (Some(application), Some(_)) = (&system.vms[vm].application, &system.update) else {
            return Ok(None);
        };
        let sealed = Sealed::get(&self.cache, system, application)?;
        output.roots.insert(layout.name(vm).into(), sealed.clone());
        Ok(Some(sealed.verity))
    }

    /// Writes [`Output::SEL4_IMAGE`], with all of the system in it.
    pub fn sel4_image(&self, sdk: &Sdk, layout: &Layout, access: Access) -> Result<Output> {
        self.link(sdk, layout, access, false)
    }

    /// The same, but QEMU may have to load [`Output::preloads`] too.
    pub fn sel4_image_for_qemu(&self, sdk: &Sdk, layout: &Layout) -> Result<Output> {
        self.link(sdk, layout, Access::Open, true)
    }

    fn link(
        &self,
        sdk: &Sdk,
        layout: &Layout,
        access: Access,
        may_preload: bool,
    ) -> Result<Output> {
        let config = KERNEL_CONFIGS[usize::from(layout.is_smp())];
        let kernel = sdk.kernel(&layout.board.sdk_board, config)?;
        let numbers = kernel.numbers()?;
        let mut output = self.output()?;
        output.inputs.insert(kernel.input()?);

        let memory = kernel.memory()?;
        let preload = layout.board.preload_under(&memory).filter(|_| may_preload);
        let (mut store, mut images) = (ImageStore::new(preload), Vec::new());
        for vm in 0..layout.vms.len() {
            let (kernel, initrd) = self.vm_image_parts(layout, vm, access, &mut output)?;
            let with_len = |bytes: Vec<u8>| {
                let len = bytes.len();
                (bytes, len)
            };
            images.push(store.add(with_len(kernel), initrd.into_iter().map(with_len)));
        }
        let layout = layout.for_build(store.bytes(), &memory)?;
        let mut description = emit::microkit::describe(&layout, &images, numbers, access);
        check_capabilities(&layout, &description, false)?;
        for (bytes, file) in store.files() {
            let path = output.path(&file.name);
            write(&path, &bytes[file.offset..][..file.len])?;
            output.preloads.extend(file.preloaded_at.map(|at| (path, at.0)));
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
        let spans_cores = layout.system.vms.iter().any(|vm| vm.cores.are_several());
        let link = |xml: String| {
            write(output.path("system.xml"), xml)?;
            let mut microkit = sdk.tool();
            microkit.current_dir(output.path("")).args(["system.xml", "--output", LINKED]);
            microkit.args(["--board", &layout.board.sdk_board, "--config", config]);
            microkit.arg("--search-path").arg(self.programs.folder());
            microkit.args(["--capdl-json", SPEC].iter().filter(|_| spans_cores));
            microkit.read()?;
            LoaderImage::new(fs::read(output.path(LINKED))?, &kernel)
        };
        let mut image = link(description.to_string())?;
        if !image.would_start()? {
            write(output.path("padding"), PADDING)?;
            description.regions.push(Region::file("padding", PADDING.len() as u64));
            image = link(description.to_string())?;
            ensure!(image.would_start()?, "Microkit cannot start an image of this size");
        }
        if spans_cores {
            let (spec, wanted) = (fs::read(output.path(SPEC))?, vcpu_cores::wanted(&description));
            vcpu_cores::correct(&mut image.bytes, &spec, &wanted)?;
        }
        write(output.path(Output::SEL4_IMAGE), image.bytes)?;
        self.cache.pins.check(&output.inputs).map(|()| output)
    }
}
