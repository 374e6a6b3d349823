//! Whether a system will fit once it is built, found without building or fetching anything.
//!
//! What is in the cache is measured. The rest of Trestle's own parts have upper bounds.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use system_plan::emit::microkit::{ImageStore, check_capabilities, describe};
use system_plan::emit::root::software;
use system_plan::system::Profile;
use system_plan::{Access, Layout, Software};
use vm_config::PAGE;

use super::initramfs::{Built, Ingredient, Recipe, recipes};
use super::linux::Linux;
use crate::host::cache::Cache;

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
/// An archive's header for one file or folder, less its path.
const ENTRY_BYTES: u64 = 120;
/// A kernel takes this much more than its file: zeroed variables, and the device tree before it.
const KERNEL_EXTRA_BYTES: u64 = 4 * MIB;
const PROGRAM_BOUND: u64 = 2 * MIB;
const CRATE_BOUND: u64 = 5 * MIB;
const MODULE_BOUND: u64 = 128 * KIB;
/// For each option of a stock driver, with the modules that it selects.
const DRIVER_BOUND: u64 = 320 * KIB;
/// For the list of those modules in init's manifest.
const MODULE_LIST_BOUND: u64 = PAGE;
/// The C library, which every package needs, and the licences.
const LAYER_BOUND: u64 = 2 * MIB;
/// The character sets and translations of the C library, which come with any of the user's packages.
const USERS_LAYER_BOUND: u64 = 3 * MIB;
/// What each package that Trestle itself asks for adds to that, with its dependencies.
const PACKAGE_BOUNDS: [(&str, u64); 10] = [
    ("alsa-utils", 10 * MIB),
    ("busybox", 768 * KIB),
    ("dmsetup", 2 * MIB),
    ("dropbear-bin", 2 * MIB),
    ("e2fsprogs", 2 * MIB),
    ("evemu-tools", 256 * KIB),
    ("passt", 512 * KIB),
    ("qemu-system-gui:/usr/lib/qemu/vhost-user-gpu", 5 * MIB),
    ("qemu-utils", 13 * MIB),
    ("virtiofsd", 4 * MIB),
];

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Image<'a> {
    Own(&'a [u8]),
    Kernel { is_minimal: bool, options: Vec<String> },
    Archive(Recipe),
}

pub struct Forecast<'a> {
    /// One that may not be filled.
    cache: Option<&'a Cache>,
    has_used_bounds: bool,
    /// Of each VM's kernel and initrd.
    pub lens: Vec<[u64; 2]>,
    /// What has neither a size nor a bound, and so has been counted as nothing.
    pub uncounted: BTreeSet<String>,
}

impl<'a> Forecast<'a> {
    /// Refuses a system that might not boot.
    pub fn check(layout: &Layout, cache: Option<&'a Cache>) -> Result<Self> {
        assert!(cache.is_none_or(|cache| !cache.may_fill));
        let mut forecast =
            Self { cache, has_used_bounds: false, lens: Vec::new(), uncounted: BTreeSet::new() };
        match forecast.fit(layout) {
            Err(error) if forecast.has_used_bounds => {
                Err(error).context("going by the most that its unbuilt parts can take")
            }
            outcome => outcome.map(|()| forecast),
        }
    }

    fn fit(&mut self, layout: &Layout) -> Result<()> {
        let (mut store, mut images) = (ImageStore::default(), Vec::new());
        for (index, vm) in layout.system.vms.iter().enumerate() {
            if let Some(own) = &vm.own {
                layout.check_images(index, &own.kernel, own.initrd.len() as u64)?;
                let [kernel, initrd] =
                    [&own.kernel, &own.initrd].map(|it| (Image::Own(it), it.len()));
                self.lens.push([kernel.1 as u64, initrd.1 as u64]);
                images.push(store.add(kernel, [initrd]));
            } else if let Some(software) = software(layout, index, Access::Open) {
                let kernel_len = self.kernel_len(&software);
                let (mut archives, mut initramfs_len) = (Vec::new(), 0);
                for recipe in recipes(&software, &[])? {
                    let len = self.archive_len(&recipe, &software);
                    initramfs_len += len;
                    archives.push((Image::Archive(recipe), len.try_into()?));
                }
                self.lens.push([kernel_len, initramfs_len]);
                let is_minimal = software.profile == Profile::Minimal;
                // Trestle's own options never change the standard kernel.
                let may_differ = is_minimal || !software.kernel_config.is_empty();
                let options = if may_differ { software.kernel_options() } else { Vec::new() };
                let kernel = Image::Kernel { is_minimal, options };
                images.push(store.add((kernel, kernel_len.try_into()?), archives));
            }
        }
        let layout = layout.check_room_on_board(store.bytes())?;
        for (vm, &[kernel, initramfs]) in self.lens.iter().enumerate() {
            if layout.system.vms[vm].own.is_none() {
                layout.check_room_in_vm(vm, kernel + KERNEL_EXTRA_BYTES, initramfs)?;
            }
        }
        let description = describe(&layout, &images, Default::default(), Access::Open);
        Ok(check_capabilities(&layout, &description, true)?)
    }

    fn kernel_len(&mut self, software: &Software) -> u64 {
        let linux = self.cache.and_then(|cache| Linux::for_software(cache, software).ok());
        linux.and_then(|(linux, _)| Some(linux.image.metadata().ok()?.len())).unwrap_or_else(|| {
            self.has_used_bounds = true;
            if !software.kernel_config.is_empty() {
                self.uncounted.insert("`kernel_config`".into());
            }
            match (software.profile, software.kernel_options().is_empty()) {
                (Profile::Minimal, true) => 8 * MIB,
                _ => 14 * MIB,
            }
        })
    }

    fn archive_len(&mut self, recipe: &Recipe, software: &Software) -> u64 {
        let files =
            recipe.files.iter().map(|(path, contents)| (path, contents.bytes().len() as u64));
        let built = recipe.ingredients.iter().map(|(path, it)| (path, self.len_of(it, software)));
        // Each folder on the way to a file may have an entry too.
        let headers =
            |path: &str| path.matches('/').count() as u64 * (ENTRY_BYTES + path.len() as u64);
        let entries: u64 = files.chain(built).map(|(path, len)| headers(path) + len).sum();
        (entries + 2 * ENTRY_BYTES).next_multiple_of(PAGE)
    }

    fn len_of(&mut self, ingredient: &Ingredient, software: &Software) -> u64 {
        let built = self.cache.and_then(|cache| ingredient.get(cache, software).ok());
        let list = if matches!(ingredient, Ingredient::Drivers(_)) { MODULE_LIST_BOUND } else { 0 };
        list + built.and_then(|(built, _)| measure(built)).unwrap_or_else(|| self.bound(ingredient))
    }

    fn bound(&mut self, ingredient: &Ingredient) -> u64 {
        self.has_used_bounds = true;
        let package_bound = |name: &String| {
            let known = PACKAGE_BOUNDS.iter().find(|(known, _)| known == name);
            if known.is_none() {
                self.uncounted.insert(name.clone());
            }
            known.map_or(0, |&(_, bound)| bound)
        };
        match ingredient {
            Ingredient::Program(_) => PROGRAM_BOUND,
            Ingredient::Crate(_) => CRATE_BOUND,
            Ingredient::Module(_) => MODULE_BOUND,
            Ingredient::Drivers(options) => DRIVER_BOUND * options.len() as u64,
            Ingredient::Packages { names, has_users } => {
                let common = LAYER_BOUND + if *has_users { USERS_LAYER_BOUND } else { 0 };
                common + names.iter().map(package_bound).sum::<u64>()
            }
            Ingredient::Installed(names) => {
                self.uncounted.extend(names.iter().cloned());
                0
            }
        }
    }
}

/// With its files' entries.
fn measure(built: Built) -> Option<u64> {
    let files = built.files("").into_values();
    files.map(|file| Some(file.metadata().ok()?.len() + 2 * ENTRY_BYTES)).sum()
}
