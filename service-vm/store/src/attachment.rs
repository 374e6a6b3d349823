//! A manager's changes to a disk: another image, or more room.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use service_manifest::Size;
use volumes::{CATALOG_FILE, Declared, Form, Format, Id, SECTOR, VOLUME_FOLDER, Volume};

use crate::Store;
use crate::change::{Change, delete};
use crate::room::check_room;

impl Store {
    /// A backend may go on serving the disk, and shows the new size once it is restarted.
    pub fn grow(&self, declared: &Declared, size: u64) -> Result<()> {
        ensure!(declared.is_writable, "the disk is read-only");
        let file = File::options().write(true).open(self.prepare(declared)?)?;
        let change = self.change()?;
        let before = file.metadata()?.len();
        ensure!(size >= before, "the disk has {}, and is never shrunk", Size(before));
        change.lengthen(&file, size.next_multiple_of(declared.sector_bytes))
    }

    /// Has the disk serve the image at an absolute path, or with None its own again. No guest may be
    /// using the disk.
    pub fn attach(&self, declared: &Declared, image: Option<&Path>) -> Result<()> {
        if let [_, _, ..] = declared.users[..] {
            bail!(
                "{} share {}; give each a name of its own",
                declared.users.join(" and "),
                declared.name
            );
        }
        let mut change = self.change()?;
        let own = change.catalog.find(declared)?.context("the disk has not been made")?.clone();
        let image = image.filter(|image| *image != self.path(&own.file));
        let attached = image.map(|image| change.adopt(image, &own)).transpose()?;
        change.volume(&own.served())?.is_promised = false;
        change.volume(&own.id)?.attached = attached;

        let id = change.volume(&own.id)?.served();
        let served = change.volume(&id)?.clone();
        if declared.is_writable {
            check_room(self.owed_to(&served)?, change.spare_bytes()?).context(id.to_string())?;
        }
        change.volume(&id)?.is_promised = declared.is_writable;
        delete(&self.ready_mark(&served.file))?;
        change.commit()
    }
}

impl Change<'_> {
    /// Makes a volume of an image, unless it is one. Returns its path in the catalog.
    fn adopt(&mut self, image: &Path, owner: &Volume) -> Result<PathBuf> {
        let root = &self.store.root;
        let file = image.strip_prefix(root).ok().with_context(|| {
            format!("the image must be on the service VM's disk, under {}", root.display())
        })?;
        let id = Id::Upload(file.into());
        if self.catalog.get(&id).is_none() {
            let is_holder = |volume: &&Volume| file.starts_with(&volume.file);
            if let Some(holder) = self.catalog.volumes.iter().find(is_holder) {
                bail!("that file belongs to {}", holder.id);
            }
            ensure!(
                !file.starts_with(VOLUME_FOLDER) && file != CATALOG_FILE,
                "{id} is not an image"
            );
            let form = check_image(image, root).context(id.to_string())?;
            self.catalog.insert(Volume::new(id.clone(), form, file.into()));
        } else if owner.served() != id {
            self.catalog.check_unused(&id, &[])?;
        }
        Ok(file.into())
    }
}

/// No guest has written to the image yet.
fn check_image(path: &Path, root: &Path) -> Result<Form> {
    let file = File::open(path)?;
    let found = file.metadata()?;
    ensure!(found.is_file(), "it is not a regular file");
    ensure!(found.dev() == root.metadata()?.dev(), "it is not on the service VM's disk");
    ensure!(found.nlink() == 1, "it has another name too, which another disk could be given");
    let form = Form::of_disk_named(path);
    if form == Form::Qcow2 {
        crate::convert::check_qcow2(path)?;
    } else {
        let format = Format::of_file(path)?;
        ensure!(
            format == Format::Raw,
            "it is in the {format} format; a board takes raw images, and qcow2 ones named *.qcow2"
        );
        ensure!(found.len() > 0, "it is empty");
        let is_whole = found.len().is_multiple_of(SECTOR);
        ensure!(is_whole, "its size, {}, is not a whole number of sectors", Size(found.len()));
    }
    // It may have been written a moment ago.
    rustix::fs::syncfs(file)?;
    Ok(form)
}
