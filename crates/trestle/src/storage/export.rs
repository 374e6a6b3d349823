//! Copying a volume out of a data disk.

use std::path::Path;

use anyhow::{Result, ensure};
use system_plan::System;
use volumes::Form;

use super::{DataDisk, folder, image};
use crate::status::{Step, say};

/// Of a disk that has an upload attached.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Choice {
    WhatItsGuestSees,
    ItsOwnImage,
}

impl DataDisk {
    /// `target` must not exist, and appears whole or not at all.
    pub fn export(
        &self,
        (system, is_ours): (&System, bool),
        (name, choice): (&str, Choice),
        target: &Path,
    ) -> Result<()> {
        ensure!(target.symlink_metadata().is_err(), "{} exists already", target.display());
        let contents = self.expect(system, is_ours)?;
        let own = contents.find(name)?;
        let volume =
            if choice == Choice::ItsOwnImage { &own } else { contents.catalog.served(&own) };
        if volume.id != own.id {
            say(format_args!(
                "{} is attached in place of {}; --own exports that",
                volume.id, own.id
            ));
        }
        ensure!(
            volume.successor.is_none(),
            "the board is converting {name}; boot it to finish that"
        );
        let step = &mut Step::begin(format_args!("exporting {}", volume.id));
        match volume.form {
            Form::PlainFolder => {
                folder::export_tree(&contents.files, &contents.inode(&volume.file)?, target, step)
            }
            Form::FolderImage => folder::export_image(&contents.view(volume)?, target, step),
            Form::Archive => folder::export_archive(&contents.view(volume)?, target, step),
            Form::RawDisk | Form::Qcow2 => {
                let view = contents.view(volume)?;
                let write = |file: &_| view.copy_to(file);
                match contents.catalog.get(&volume.id) {
                    Some(_) => image::export(write, volume.form, &own.id.to_string(), target, step),
                    None => image::export_unchanged(write, target),
                }
            }
        }
    }
}
