//! Copying a volume out of a data disk.

use std::path::Path;

use anyhow::{Result, ensure};
use system_plan::System;
use volumes::{Form, Kind};

use super::{DataDisk, folder, image};
use crate::status::{Step, say};

/// A user who gives one of these endings does not expect a folder.
const NOT_FOR_FOLDERS: [&str; 10] =
    ["gz", "tgz", "xz", "zst", "bz2", "zip", "img", "raw", "qcow2", "vmdk"];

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
        let ending = target.extension().unwrap_or_default().to_ascii_lowercase();
        ensure!(
            volume.form.kind() == Kind::Disk || !NOT_FOR_FOLDERS.iter().any(|it| ending == *it),
            "{name} is a folder, and is exported to a folder or to a name that ends in .tar"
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
