//! Making a volume ready to be served. Nothing here shrinks or replaces one.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use volumes::{Catalog, Declared, Form, Id, Kind, LINK_FOLDER, Volume, folder};

use crate::Store;
use crate::change::{Change, delete, make_private_folder};

fn served(catalog: &Catalog, declared: &Declared) -> Result<Option<Volume>> {
    Ok(catalog.find(declared)?.map(|volume| catalog.served(volume).clone()))
}

impl Store {
    /// Returns the disk's file, or the place where the folder is mounted. Only the first call in a
    /// boot has work to do.
    pub fn prepare(&self, declared: &Declared) -> Result<PathBuf> {
        let declared = &self.with_chosen_root(declared)?;
        let volume = match served(&self.catalog()?, declared)? {
            Some(volume) if self.ready_mark(&volume.file).exists() => volume,
            _ => self.change()?.prepare(declared).context(declared.name.clone())?,
        };
        Ok(self.place_of(&volume))
    }

    fn place_of(&self, volume: &Volume) -> PathBuf {
        match volume.form.kind() {
            Kind::Disk => self.path(&volume.file),
            Kind::Folder => self.mount_point(&volume.file),
        }
    }

    pub(crate) fn ready_mark(&self, file: &Path) -> PathBuf {
        self.run.join("ready").join(file)
    }
}

impl Change<'_> {
    fn prepare(&mut self, declared: &Declared) -> Result<Volume> {
        let volume = match served(&self.catalog, declared)? {
            Some(volume) => self.convert(&volume.id, declared)?,
            None => self.create(declared)?,
        };
        let mark = self.store.ready_mark(&volume.file);
        if mark.exists() {
            return Ok(volume);
        }
        // A guest is better off with its data and less room than with neither.
        let regret = |what: &str, outcome: Result<()>| {
            _ = outcome.inspect_err(|error| {
                crate::say(format_args!("{}: {what}: {error:#}", declared.name))
            });
        };
        let path = self.store.path(&volume.file);
        regret("it cannot grow", self.fit_size(&volume, declared));
        if declared.kind == Kind::Folder {
            self.store.mount_folder(&volume.file)?;
            self.store.limit_folder(&volume.file, declared)?;
        }
        if declared.is_writable {
            regret("its room is not reserved, so writes may fail", self.fill_holes(&path));
        }
        regret("it has no link", self.link(declared));
        make_private_folder(mark.parent().unwrap_or(&mark))?;
        fs::write(mark, "")?;
        Ok(volume)
    }

    fn link(&mut self, declared: &Declared) -> Result<()> {
        let (store, own) = (self.store, self.volume(&Id::Named(declared.name.clone()))?);
        let (link, target) = (store.path(LINK_FOLDER).join(&declared.link), store.place_of(own));
        match link.read_link() {
            Ok(before) if before == target => return Ok(()),
            Ok(_) => delete(&link)?,
            Err(_) => make_private_folder(&store.path(LINK_FOLDER))?,
        }
        Ok(std::os::unix::fs::symlink(target, link)?)
    }

    fn fit_size(&self, volume: &Volume, declared: &Declared) -> Result<()> {
        let file = File::options().write(true).open(self.store.path(&volume.file))?;
        self.lengthen(&file, declared.volume_len(&volume.id, file.metadata()?.len()))
    }

    fn create(&mut self, declared: &Declared) -> Result<Volume> {
        let id = Id::Named(declared.name.clone());
        if let Some(old) = declared.renamed_from.as_ref().and_then(|it| self.catalog.named(it)) {
            bail!("{} could not be given this name", old.id);
        }
        let len = match declared.kind {
            Kind::Disk => {
                declared
                    .size
                    .context("the board lacks it, and it has no `size` to be made with")?;
                declared.disk_len(0)
            }
            Kind::Folder => folder::image_len(declared.size.unwrap_or(folder::DEFAULT_SIZE)),
        };
        let (file, created) = self.create_file(&id)?;
        let made = self.lengthen(&created, len).and_then(|()| match declared.kind {
            Kind::Disk => Ok(()),
            Kind::Folder => self.store.format_folder(&file, folder::JOURNAL_MIB),
        });
        if made.is_err() {
            delete(&self.store.path(&file))?;
        }
        made.context("cannot create it")?;
        let form = Form::served(declared.kind);
        let volume = Volume { is_promised: declared.is_writable, ..Volume::new(id, form, file) };
        self.catalog.insert(volume.clone());
        self.commit().map(|()| volume)
    }
}
