use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, ensure};
use slots::Header;
use system_plan::{Access, Board, Layout, Size, emit};

use super::TargetArguments;
use super::build_image::{is_free, versions_of, warn_of_open_doors};
use super::signing::{read_image_key, read_update_key, sign_image};
use crate::application;
use crate::build::update::Update;
use crate::build::{Builder, Output};
use crate::host::files::{replace, write};
use crate::host::sdk::Sdk;
use crate::status::say;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    target: TargetArguments,
    /// For the board that `run-qemu --board` emulates
    #[arg(long, conflicts_with = "model")]
    emulated: bool,
    /// Make a bundle, which updates this guest alone
    #[arg(long, value_name = "NAME")]
    guest: Option<String>,
    /// The private half of the system's `public_key`
    #[arg(long, value_name = "FILE")]
    key: PathBuf,
    #[arg(long, value_name = "FILE")]
    output: PathBuf,
}

impl Arguments {
    pub fn run(self) -> Result<()> {
        let TargetArguments { board, system, .. } = &self.target;
        let layout = match self.emulated {
            true => system.layout(Board::emulated(board).map_err(Error::msg)?)?,
            false => self.target.layout()?,
        };
        // `run-qemu` needs its agents in the next version too.
        let is_for_qemu = self.emulated || layout.board.card.is_none();
        let access = if is_for_qemu { Access::Open } else { Access::AsDeclared };
        let key = read_update_key(&self.key, &layout)?;
        let guest = self.guest.as_ref().map(|name| find_guest(&layout, name)).transpose()?;
        check_replaceable(&self.output)?;
        application::check(&layout.system)?;

        let cache = system.pinned_cache()?;
        let (update, built) = match guest {
            Some(guest) => self.bundle(&Builder::new(cache)?, &layout, guest, access)?,
            None => {
                let sdk = Sdk::get(&cache)?;
                let built = Builder::new(cache)?.sel4_image(&sdk, &layout, access)?;
                (Update::of_system(&layout, &built)?, built)
            }
        };
        replace(&self.output, |new| update.write_signed(&key, new))?;
        replace(&versions_of(&self.output), |new| write(new, built.versions_text()))?;
        say(format_args!("wrote {}, for `trestlectl update`", self.output.display()));
        let volumes = layout.system.volumes().into_iter().filter(|_| guest.is_none());
        for source in volumes.filter_map(|volume| volume.source) {
            let source = source.display();
            say(format_args!("{source} is not in it, as an update leaves guests' data alone"));
        }
        warn_of_open_doors(&layout);
        Ok(())
    }

    fn bundle<'a>(
        &self,
        builder: &Builder,
        layout: &'a Layout,
        guest: usize,
        access: Access,
    ) -> Result<(Update<'a>, Output)> {
        let (name, lifecycle) = (layout.name(guest), &layout.system.vms[guest].lifecycle);
        let key = read_image_key(&self.key)?;
        ensure!(
            lifecycle.key == Some(key.verifying_key().to_bytes()),
            "{} is not the private half of {name}'s `public_key`; use the one in [update] there too",
            self.key.display()
        );
        let mut built = builder.output()?;
        let [kernel, initrd] = builder.vm_images(layout, guest, access, &mut built)?;
        builder.cache.pins.check(&built.inputs)?;
        let parts = [kernel, initrd, emit::vmm::config(layout, guest, access).cmdline.into()];
        let len = parts.iter().map(|part| part.len() as u64).sum::<u64>();
        let room = lifecycle.image_room.as_ref().map_or(0, |room| *room.get_ref());
        let (needed, room) = (Size(len.next_multiple_of(1 << 20)), Size(room));
        ensure!(needed <= room, "{name} takes {needed}, and its `image_room` is {room}");
        let update = Update::of_guest(layout, guest, &built, &parts, &sign_image(&key, &parts))?;
        Ok((update, built))
    }
}

fn find_guest(layout: &Layout, name: &str) -> Result<usize> {
    let guest = (0..layout.vms.len()).find(|&vm| layout.name(vm) == name);
    let guest = guest.with_context(|| format!("{} has no guest `{name}`", layout.system.name()))?;
    layout.system.check_takes_bundles(guest).map(|()| guest).map_err(Error::msg)
}

fn check_replaceable(target: &Path) -> Result<()> {
    let is_update = || File::open(target).is_ok_and(|file| Header::read(file).is_ok());
    let file = target.display();
    ensure!(is_free(target) || is_update(), "{file} exists, and is not an earlier update");
    Ok(())
}
