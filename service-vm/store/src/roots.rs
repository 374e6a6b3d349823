//! Sealed roots: one for each version of a guest's `container` or `root` that the board has.

use std::fs;
use std::path::PathBuf;

use anyhow::{Error, Result};
use volumes::{Declared, Form, Id, Name, VOLUME_FOLDER, Volume};

use crate::change::{delete, make_private_folder};
use crate::{Nameless, Store};

impl Store {
    fn choice_of(&self, root: &Name) -> PathBuf {
        self.run.join(root.base())
    }

    /// For the rest of this boot, a device that asks for `root` gets `sealed`.
    pub fn choose_root(&self, root: &Name, sealed: &Name) -> Result<()> {
        let _lock = self.change()?;
        Ok(fs::write(self.choice_of(root), sealed.as_str())?)
    }

    pub(crate) fn with_chosen_root(&self, declared: &Declared) -> Result<Declared> {
        let choice = self.choice_of(&declared.name);
        if !declared.name.is_root() || !choice.exists() {
            return Ok(declared.clone());
        }
        let name = fs::read_to_string(choice)?.parse().map_err(Error::msg)?;
        Ok(Declared { name, ..declared.clone() })
    }

    /// Takes the place of any copy that the board has, as that may be damaged.
    pub fn add_root(&self, sealed: Name, image: &Nameless) -> Result<()> {
        image.0.sync_all()?;
        let (id, mut change) = (Id::Named(sealed), self.change()?);
        let file = change.catalog.new_file(&id);
        make_private_folder(&self.path(VOLUME_FOLDER))?;
        delete(&self.path(&file))?;
        image.link(&self.path(&file))?;
        change.catalog.insert(Volume::new(id, Form::RawDisk, file));
        change.commit()
    }

    /// Deletes every other root.
    pub fn keep_roots(&self, wanted: &[Name]) -> Result<()> {
        let mut change = self.change()?;
        let names = change.catalog.volumes.iter().filter_map(Volume::name);
        let unwanted = names.filter(|name| name.is_root() && !wanted.contains(name));
        let unwanted: Vec<Id> = unwanted.cloned().map(Id::Named).collect();
        unwanted.iter().for_each(|id| change.catalog.remove(id));
        if unwanted.is_empty() { Ok(()) } else { change.commit() }
    }
}
