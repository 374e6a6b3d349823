//! The VMs' kernels and initrds as files of the boot image, each stored once.

use std::collections::BTreeMap;

use vm_config::{PAGE, PhysicalAddress};

use crate::layout::placement::LARGE_PAGE;

/// A file in the folder that the Microkit tool searches. It has a piece of a kernel or an initrd.
#[derive(Clone, Debug)]
pub struct ImageFile {
    pub name: String,
    pub offset: usize,
    pub len: usize,
    pub region_bytes: u64,
    /// Where it is in RAM before seL4 starts, if it is not in the boot image.
    pub preloaded_at: Option<PhysicalAddress>,
}

#[derive(Clone, Debug)]
pub struct VmImages {
    pub kernel: ImageFile,
    /// The VMM sees these end to end.
    pub initrd: Vec<ImageFile>,
}

/// Images with the same `Key` have the same contents.
pub struct ImageStore<Key> {
    kernels: BTreeMap<Key, ImageFile>,
    initrd_parts: BTreeMap<Key, Vec<ImageFile>>,
    next_preload: Option<PhysicalAddress>,
}

impl<Key> Default for ImageStore<Key> {
    fn default() -> Self {
        Self::new(None)
    }
}

impl<Key> ImageStore<Key> {
    /// With `preload`, the files get addresses from there upwards.
    pub fn new(preload: Option<PhysicalAddress>) -> Self {
        Self { kernels: BTreeMap::new(), initrd_parts: BTreeMap::new(), next_preload: preload }
    }
}

impl<Key: Ord> ImageStore<Key> {
    /// Each comes with its length. Every part of the initrd but the last is whole pages.
    pub fn add(
        &mut self,
        (kernel, len): (Key, usize),
        initrd: impl IntoIterator<Item = (Key, usize)>,
    ) -> VmImages {
        let mut file = |name, offset, len: usize, unit| {
            let preloaded_at = self.next_preload;
            let room = (len as u64).next_multiple_of(LARGE_PAGE);
            self.next_preload = preloaded_at.map(|address| address + room);
            let region_bytes = (len as u64).next_multiple_of(unit);
            ImageFile { name, offset, len, region_bytes, preloaded_at }
        };
        let name = format!("kernel-{}", self.kernels.len());
        let kernel = self.kernels.entry(kernel).or_insert_with(|| file(name, 0, len, LARGE_PAGE));
        let kernel = kernel.clone();
        let initrd = initrd.into_iter().flat_map(|(part, len)| {
            let number = self.initrd_parts.len();
            // Microkit gives a region large pages only if they fill it.
            let rest = len % usize::try_from(LARGE_PAGE).expect("it is small");
            let pieces = || {
                let both = [
                    file(format!("initrd-{number}"), 0, len - rest, LARGE_PAGE),
                    file(format!("initrd-{number}-rest"), len - rest, rest, PAGE),
                ];
                both.into_iter().filter(|piece| piece.len != 0).collect()
            };
            self.initrd_parts.entry(part).or_insert_with(pieces).clone()
        });
        VmImages { kernel, initrd: initrd.collect() }
    }

    /// Each file, with the image that it is a piece of.
    pub fn files(&self) -> impl Iterator<Item = (&Key, &ImageFile)> {
        let parts = self.initrd_parts.iter();
        let pieces = parts.flat_map(|(key, pieces)| pieces.iter().map(move |piece| (key, piece)));
        self.kernels.iter().chain(pieces)
    }

    pub fn bytes(&self) -> u64 {
        self.files().map(|(_, file)| file.region_bytes).sum()
    }
}
