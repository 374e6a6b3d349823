//! Turning a qcow2 image, or a folder of Trestle 0.1's, into a volume that can be served.
//!
//! The data is moved and not copied, a batch at a time, so that a nearly full disk will do. A batch
//! leaves the old file only once it is safe in the new, and so a conversion can always go on.

mod qcow2;
mod tree;

use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use anyhow::{Context, Result};
use rustix::fs::{FallocateFlags, fallocate, syncfs};
use volumes::{BLOCK, Declared, Form, Id, Successor, Volume, folder};

pub use self::qcow2::check_qcow2;
use crate::change::Change;
use crate::room::check_room;

const BATCH_BYTES: std::ops::RangeInclusive<u64> = 1 << 20..=256 << 20;
/// The room that Trestle 0.1 kept for a folder with no `size`.
const LEAST_FOLDER_ROOM: u64 = 256 << 20;

impl Change<'_> {
    /// Returns the volume as it is afterwards.
    pub fn convert(&mut self, id: &Id, declared: &Declared) -> Result<Volume> {
        let old = self.volume(id)?.clone();
        let form = Form::served(old.form.kind());
        if old.form == form {
            return Ok(old);
        }
        crate::say(format_args!("{id}: converting it, which is done once"));
        let _loan = self.store.borrow_if_nearly_full()?;
        let successor = match old.successor.clone() {
            Some(successor) => successor,
            None => self.create_successor(&old, declared)?,
        };
        let moved = match old.form {
            Form::Qcow2 => self.move_qcow2(&old, successor.clone()),
            _ => self.move_folder(&old, &successor.file),
        };
        moved.context("cannot convert it")?;
        let volume = Volume { form, file: successor.file, successor: None, ..old.clone() };
        *self.volume(id)? = volume.clone();
        self.catalog.discarded.push(old.file);
        self.commit().map(|()| volume)
    }

    fn create_successor(&mut self, old: &Volume, declared: &Declared) -> Result<Successor> {
        let source = self.store.path(&old.file);
        let len = match old.form {
            Form::Qcow2 => volumes::qcow2::disk_size(&File::open(source)?)?,
            Form::Archive => self.folder_len(measure_archive(&source)?, declared)?,
            _ => self.folder_len(folder::measure(&source)?, declared)?,
        };
        let (file, created) = self.create_file(&old.id)?;
        created.set_len(len)?;
        created.sync_all()?;
        if old.form != Form::Qcow2 {
            // A journal takes its room as it is first written, which moving the files will do.
            let journal = match self.store.is_nearly_full()? {
                true => folder::LEAST_JOURNAL_MIB,
                false => folder::JOURNAL_MIB,
            };
            self.store.format_folder(&file, journal)?;
        }
        let successor = Successor { file, moved: 0 };
        self.volume(&old.id)?.successor = Some(successor.clone());
        self.commit().map(|()| successor)
    }

    fn folder_len(&self, content: u64, declared: &Declared) -> Result<u64> {
        let waiting = self.catalog.volumes.iter().filter(|volume| {
            volume.is_promised && matches!(volume.form, Form::PlainFolder | Form::Archive)
        });
        let share = self.spare_bytes()? / waiting.count().max(1) as u64;
        let fits_default = share >= folder::image_len(content + folder::DEFAULT_SIZE);
        let room = if fits_default { folder::DEFAULT_SIZE } else { LEAST_FOLDER_ROOM };
        Ok(folder::image_len(declared.size.map_or(content + room, |size| size.max(content))))
    }

    fn move_folder(&self, old: &Volume, file: &Path) -> Result<()> {
        let (source, root) = (self.store.path(&old.file), self.store.mount_folder(file)?);
        if old.form == Form::Archive {
            check_room(measure_archive(&source)?, self.store.free_bytes()?)?;
            tar::Archive::new(BufReader::new(File::open(source)?)).unpack(&root)?;
        } else {
            tree::move_contents(&source, &root, || self.batch_bytes())?;
        }
        syncfs(File::open(root)?)?;
        self.store.unmount_folder(file)
    }

    /// How much may be in both files at once.
    fn batch_bytes(&self) -> Result<u64> {
        // Freed blocks count only once the journal has them.
        syncfs(File::open(&self.store.root)?)?;
        let free = self.store.unused_bytes()?;
        check_room(2 * BATCH_BYTES.start(), free)?;
        Ok((free / 4).clamp(*BATCH_BYTES.start(), *BATCH_BYTES.end()) / BLOCK * BLOCK)
    }
}

fn measure_archive(path: &Path) -> Result<u64> {
    let mut archive = tar::Archive::new(BufReader::new(File::open(path)?));
    let sizes = archive.entries_with_seek()?.map(|entry| Ok(entry?.size().next_multiple_of(BLOCK)));
    sizes.map(|size: Result<u64>| Ok(size?.max(BLOCK))).sum()
}

fn free_range(file: &File, start: u64, len: u64) -> Result<()> {
    Ok(fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, start, len)?)
}
