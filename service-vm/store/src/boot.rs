//! What happens once in each boot, before any device is served.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use volumes::format_1::{self, Content, Entry};
use volumes::{CATALOG_FILE, Catalog, Declared, Kind, LINK_FOLDER, Notice, VOLUME_FOLDER};

use crate::Store;
use crate::change::{Change, delete};

impl Store {
    /// Makes the catalog agree with the system file, and deletes what a power cut left half made.
    pub fn begin(&self, system: &[Declared]) -> Result<Vec<Notice>> {
        let has_catalog = self.path(CATALOG_FILE).try_exists()?;
        let mut change = self.change_from(|| {
            if has_catalog { self.catalog() } else { self.first_catalog(system) }
        })?;
        let _loan = self.borrow_if_nearly_full()?;
        self.delete_strays(&change.catalog)?;
        let before = change.catalog.clone();
        let notices = change.catalog.follow(system);
        if !has_catalog || change.catalog != before {
            change.commit()?;
        }
        change.delete_discarded()?;
        change.gather_images()?;
        self.delete_stale_links(system)?;
        Ok(notices)
    }

    fn first_catalog(&self, system: &[Declared]) -> Result<Catalog> {
        let is_volume =
            |file: &fs::DirEntry| !file.file_name().as_encoded_bytes().starts_with(b".");
        ensure!(
            !self.list(VOLUME_FOLDER)?.iter().any(is_volume),
            "the data disk has volumes, but has lost its {CATALOG_FILE}"
        );
        let entries = self.list(format_1::FOLDER)?.into_iter().map(|entry| {
            let content = match entry.file_type()? {
                kind if kind.is_symlink() => Content::Link(entry.path().read_link()?),
                kind if kind.is_dir() => Content::Folder,
                _ => Content::File,
            };
            Ok(Entry { name: entry.file_name().to_string_lossy().into(), content })
        });
        Ok(format_1::catalog(entries.collect::<Result<_>>()?, system))
    }

    fn delete_strays(&self, catalog: &Catalog) -> Result<()> {
        for entry in self.list(VOLUME_FOLDER)? {
            let file = Path::new(VOLUME_FOLDER).join(entry.file_name());
            let is_named = catalog.volumes.iter().any(|volume| {
                volume.file == file || volume.successor.as_ref().is_some_and(|it| it.file == file)
            });
            if !is_named {
                delete(&entry.path())?;
            }
        }
        Ok(())
    }

    fn delete_stale_links(&self, system: &[Declared]) -> Result<()> {
        for entry in self.list(LINK_FOLDER)? {
            let is_declared = system.iter().any(|declared| entry.file_name() == *declared.link);
            if entry.file_type()?.is_symlink() && !is_declared {
                delete(&entry.path())?;
            }
        }
        Ok(())
    }

    /// Empty if there is no such folder.
    pub(crate) fn list(&self, folder: &str) -> Result<Vec<fs::DirEntry>> {
        if !self.path(folder).try_exists()? {
            return Ok(Vec::new());
        }
        Ok(fs::read_dir(self.path(folder))?.collect::<Result<_, _>>()?)
    }
}

impl Change<'_> {
    /// Moves the images of format 1 out of the way of the links.
    fn gather_images(&mut self) -> Result<()> {
        for volume in self.catalog.volumes.clone() {
            if volume.file.starts_with(format_1::FOLDER) && volume.form.kind() == Kind::Disk {
                let file = self.catalog.new_file(&volume.id);
                fs::hard_link(self.store.path(&volume.file), self.store.path(&file))?;
                self.volume(&volume.id)?.file = file;
                self.catalog.discarded.push(volume.file);
                self.commit()?;
            }
        }
        Ok(())
    }
}
