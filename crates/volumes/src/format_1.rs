//! Trestle 0.1's data disk, which had no catalog. Each image and folder was in one folder, under
//! the last part of its path, with hidden files beside it for attachments and unfinished work.

use std::path::{Path, PathBuf};

use crate::{Catalog, Declared, Form, Id, Name, Volume};

pub const FOLDER: &str = "disks";
/// Where the service VM had the disk mounted, and so how its links begin.
const MOUNT_POINT: &str = "/data";

/// One entry of [`FOLDER`].
pub struct Entry {
    pub name: String,
    pub content: Content,
}

pub enum Content {
    File,
    Folder,
    Link(PathBuf),
}

/// A device's choice of another image.
struct Attachment<'a> {
    base: &'a str,
    label: &'a str,
    target: &'a Path,
}

/// Moves no data, so writing the catalog is all of this step.
pub fn catalog(mut entries: Vec<Entry>, system: &[Declared]) -> Catalog {
    entries.sort_by(|a, b| a.name.cmp(&b.name));
    let (mut catalog, mut attachments, mut seeds) = (Catalog::default(), Vec::new(), Vec::new());
    for Entry { name, content } in &entries {
        let file = Path::new(FOLDER).join(name);
        let is_declared = system.iter().any(|declared| declared.name.base() == name);
        let hidden = name.strip_prefix('.').filter(|_| !is_declared);
        match (content, hidden.and_then(|hidden| hidden.rsplit_once('.'))) {
            (Content::Link(target), Some((stem, "attached"))) => {
                attachments.extend(attachment(stem, target));
                catalog.discarded.push(file);
            }
            (Content::File | Content::Link(_), Some((_, "partial"))) => {
                catalog.discarded.push(file)
            }
            (Content::File, Some((base, "seed"))) => {
                seeds.extend(volume(base, Form::Archive, file, system))
            }
            (Content::File, _) => {
                catalog.volumes.extend(volume(name, Form::of_disk_named(&file), file, system))
            }
            (Content::Folder, _) => {
                catalog.volumes.extend(volume(name, Form::PlainFolder, file, system))
            }
            (Content::Link(_), _) => {}
        }
    }
    // A seed was an import that had yet to replace the folder of its name.
    seeds.into_iter().for_each(|seed| catalog.insert(seed));
    attachments.iter().for_each(|attachment| attach(&mut catalog, attachment, system));
    catalog
}

/// From `NAME.GUEST.N`.
fn attachment<'a>(stem: &'a str, target: &'a Path) -> Option<Attachment<'a>> {
    let (label_start, _) = stem.rmatch_indices('.').nth(1)?;
    let (base, label) = (&stem[..label_start], &stem[label_start + 1..]);
    Some(Attachment { base, label, target: target.strip_prefix(MOUNT_POINT).ok()? })
}

/// It goes to the one path in the system file that ends in `base`, or else keeps that name.
fn volume(base: &str, form: Form, file: PathBuf, system: &[Declared]) -> Option<Volume> {
    let own_name: Name = base.parse().ok()?;
    let is_chosen = system.iter().any(|it| it.renamed_from.as_ref() == Some(&own_name));
    let alike = system.iter().filter(|it| it.name.base() == base && it.kind == form.kind());
    let alike: Vec<Name> = alike.map(|declared| declared.name.clone()).collect();
    let (name, claimants) = match &alike[..] {
        _ if is_chosen || alike.contains(&own_name) => (own_name, Vec::new()),
        [only] => (only.clone(), Vec::new()),
        _ => (own_name, alike),
    };
    Some(Volume { claimants, ..Volume::new(Id::Named(name), form, file) })
}

fn attach(catalog: &mut Catalog, attachment: &Attachment, system: &[Declared]) {
    let Attachment { base, label, target } = *attachment;
    let own_file = Path::new(FOLDER).join(base);
    let alike = system.iter().filter(|declared| declared.name.base() == base);
    let users: Vec<&String> = alike.flat_map(|declared| &declared.users).collect();
    // Format 1 ignored the link of a device that had since been renamed or moved.
    let is_stale = !users.is_empty() && users.iter().all(|user| *user != label);
    let owner = catalog.volumes.iter_mut().find(|volume| volume.file == own_file);
    let Some(owner) = owner.filter(|_| !is_stale && target != own_file) else { return };
    owner.attached = Some(target.into());

    let id = Id::Upload(target.into());
    match catalog.volumes.iter_mut().find(|volume| volume.file == target) {
        // A device that names this image later must not get what was written through the link.
        Some(image) => image.id = id,
        None => catalog.volumes.push(Volume::new(id, Form::of_disk_named(target), target.into())),
    }
}
