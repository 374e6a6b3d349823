//! Making a data disk ready for a system: its imports, and room for the rest.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use system_plan::system::{Application, SystemVolume};
use system_plan::{Size, System};
use volumes::folder::{DEFAULT_SIZE, image_len, measure};
use volumes::{Catalog, Declared, Form, Id, Kind, Name, Volume};

use super::contents::Contents;
use super::draft::Edit;
use super::sources::{Relation, Sources};
use super::{DataDisk, folder, image};
use crate::application::{self, Sealed};
use crate::host::cache::Cache;
use crate::host::files::Scratch;
use crate::status::{Step, say};

/// For the catalog, the ssh host key and the file system's own needs.
const SLACK: u64 = 256 << 20;
/// An emulated board's room for `trestlectl put` and `resize`. It takes none until it is used.
const MANAGER_ROOM: u64 = 4 << 30;
const GROWTH_STEP: u64 = 128 << 20;
const MIB: u64 = 1 << 20;

/// Which volumes are to lose their data, and be imported again.
pub enum Reimport {
    Nothing,
    Changed,
    These(Vec<Name>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Room {
    ForEverything,
    /// The board grows the disk to fill its card.
    ForImports,
}

struct Import {
    name: Name,
    kind: Kind,
    /// In the form in which it is served.
    file: PathBuf,
}

impl DataDisk {
    /// Creates the disk if there is none, and imports what it lacks. Returns the length that the
    /// disk's file, or its card, needs for the whole system.
    pub fn prepare(&self, system: &System, reimport: &Reimport, room: Room) -> Result<u64> {
        let (volumes, old) = (system.volumes(), self.open(system)?);
        let mut sources = Sources::beside(&self.file)?;
        let mut catalog = old.as_ref().map_or_else(Catalog::default, |old| old.catalog.clone());
        let chosen = choose(&volumes, &catalog, reimport, &mut sources)?;
        let (mut imports, roots) = match system.update {
            Some(_) => (choose_sealed_roots(system, &catalog)?, Vec::new()),
            None => (Vec::new(), choose_roots(system, &volumes, &catalog, &mut sources)?),
        };
        let has_imports = !(chosen.is_empty() && roots.is_empty() && imports.is_empty());
        let has_dropped_roots = drop_unused_roots(system, &mut catalog);
        if old.is_none() || has_imports || has_dropped_roots {
            old.iter().flat_map(|old| &old.notices).for_each(say);
            let scratch = Scratch::beside(&self.file)?;
            for (number, (declared, source)) in chosen.into_iter().enumerate() {
                let file = convert(declared, source, &scratch.path(&number.to_string()));
                let file = file.with_context(|| format!("cannot import {}", source.display()))?;
                imports.push(Import { name: declared.name.clone(), kind: declared.kind, file });
            }
            for (declared, application) in roots {
                let file = scratch.path(declared.name.base());
                let source = application.source.get_ref().display();
                let mut step = Step::begin(format_args!("importing {source}"));
                application::write_image(application, &file, &mut step)
                    .map_err(|error| system.error_in(application, format_args!("{error:#}")))?;
                imports.push(Import { name: declared.name.clone(), kind: declared.kind, file });
            }
            self.edit(old.as_ref(), &plan_edit(old.as_ref(), catalog, &imports)?, &scratch)?;
        }
        if room == Room::ForImports {
            return Ok(self.start + len_needed(&self.read(system)?, 0)?);
        }
        sources.save()?;
        let is_managed = (0..system.vms.len()).any(|vm| system.manager(vm).is_some());
        let extra = if is_managed { MANAGER_ROOM } else { 0 };
        let len = self.start + len_needed(&self.read(system)?, extra)?;
        // The board grows the file system, through its journal.
        if self.file.metadata()?.len() < len {
            let grown = File::options().write(true).open(&self.file)?.set_len(len);
            grown.with_context(|| {
                format!("cannot make {} {} long", self.file.display(), Size(len))
            })?;
        }
        Ok(len)
    }

    /// Deletes a volume or an upload. Unless `is_forced`, it must be one that nothing uses.
    pub fn remove(&self, system: &System, name: &str, is_forced: bool) -> Result<()> {
        let old = self.expect(system, true)?;
        let (volume, mut catalog) = (old.find(name)?, old.catalog.clone());
        ensure!(volume.id.to_string() == name, "write its whole name, {}", volume.id);
        catalog.check_unused(&volume.id, &[])?;
        if !is_forced {
            let advice = "`--force` deletes it all the same";
            catalog
                .check_unused(&volume.id, &old.system)
                .map_err(|it| anyhow!("{it}; {advice}"))?;
            // The user may have given another system file than the board's.
            let is_written = old.last_written.contains(&volume.id);
            ensure!(!is_written, "a guest had {name} when the board last ran; {advice}");
        }
        if catalog.get(&volume.id).is_none() {
            catalog.insert(volume.clone());
        }
        catalog.remove(&volume.id);
        let edit = Edit { catalog, new_files: Vec::new(), len: 0 };
        self.edit(Some(&old), &edit, &Scratch::beside(&self.file)?)
    }
}

/// The volumes to import now, and their sources.
fn choose<'a>(
    volumes: &'a [SystemVolume],
    catalog: &Catalog,
    reimport: &Reimport,
    sources: &mut Sources,
) -> Result<Vec<(&'a Declared, &'a Path)>> {
    let named = if let Reimport::These(names) = reimport { &names[..] } else { &[] };
    for name in named {
        let volume = volumes.iter().find(|volume| volume.declared.name == *name);
        let volume = volume.with_context(|| format!("--reimport: no device names {name}"))?;
        ensure!(volume.source.is_some(), "--reimport: there is no {name} to import");
    }
    let mut chosen = Vec::new();
    for SystemVolume { declared, source } in volumes.iter().filter(|it| !it.declared.name.is_root())
    {
        let (name, stored) = (&declared.name, catalog.find(declared)?);
        let Some(source) = source else {
            if stored.is_none() {
                let can_be_made = declared.size.is_some() || declared.kind == Kind::Folder;
                ensure!(can_be_made, "there is no file {name}, and no `size` to create it");
                say(format_args!("there is no {name} to import, so it begins empty"));
                sources.note(declared, None)?;
            }
            continue;
        };
        let unreadable = || format!("cannot read {name}");
        let relation = stored.map(|_| sources.compare(declared, source)).transpose();
        let relation = relation.with_context(unreadable)?;
        let is_asked_for =
            matches!((reimport, relation), (Reimport::Changed, Some(Relation::Changed)));
        if stored.is_none() || is_asked_for || named.contains(name) {
            stored.inspect(|stored| say_replaced(stored));
            sources.note(declared, Some(source)).with_context(unreadable)?;
            chosen.push((declared, source.as_path()));
        } else if relation != Some(Relation::Same) {
            let what = match relation {
                Some(Relation::Changed) => "has changed since the board got it",
                _ => "is not what the board has under that name",
            };
            let option = shlex::try_quote(name.as_str())?;
            say(format_args!("{name} {what}; `--reimport {option}` replaces the board's with it"));
        }
    }
    Ok(chosen)
}

/// The roots that the board lacks, or whose sources have changed.
fn choose_roots<'a>(
    system: &'a System,
    volumes: &'a [SystemVolume],
    catalog: &Catalog,
    sources: &mut Sources,
) -> Result<Vec<(&'a Declared, &'a Application)>> {
    let mut chosen = Vec::new();
    for SystemVolume { declared, .. } in volumes {
        let Some(application) = system.applications().find(|it| it.disk == declared.name) else {
            continue;
        };
        let has_changed = sources.note_root(application);
        let has_changed = has_changed.map_err(|error| system.error_in(application, error))?;
        if has_changed || catalog.named(&declared.name).is_none_or(|it| it.attached.is_some()) {
            chosen.push((declared, application));
        }
    }
    Ok(chosen)
}

fn choose_sealed_roots(system: &System, catalog: &Catalog) -> Result<Vec<Import>> {
    let mut lacking = BTreeMap::new();
    for application in system.applications() {
        let Sealed { image, verity } = Sealed::get(&Cache::open()?, system, application)?;
        lacking.extend(catalog.named(&verity.volume()).is_none().then(|| (verity.volume(), image)));
    }
    Ok(lacking.into_iter().map(|(name, file)| Import { name, kind: Kind::Disk, file }).collect())
}

/// With `[update]`, only the board knows which sealed roots its slots need.
fn drop_unused_roots(system: &System, catalog: &mut Catalog) -> bool {
    let roots = catalog.volumes.iter().filter_map(Volume::name).filter(|name| name.is_root());
    let unused = roots.filter(|name| match system.update {
        Some(_) => !name.is_sealed_root(),
        None => system.applications().all(|it| it.disk != **name),
    });
    let unused: Vec<Id> = unused.cloned().map(Id::Named).collect();
    unused.iter().for_each(|id| catalog.remove(id));
    !unused.is_empty()
}

fn say_replaced(volume: &Volume) {
    let detached = volume.attached.as_ref().map(|_| format!(", and detaching {}", volume.served()));
    say(format_args!("replacing the board's {}{}", volume.id, detached.unwrap_or_default()));
}

/// Returns `source` itself, or a file that it has made at `scratch`.
fn convert(declared: &Declared, source: &Path, scratch: &Path) -> Result<PathBuf> {
    let mut step = Step::begin(format_args!("importing {}", source.display()));
    if declared.kind == Kind::Disk {
        return image::to_raw(source, scratch, &mut step);
    }
    let content = measure(&source.canonicalize()?)?;
    let size = declared.size.unwrap_or(content + DEFAULT_SIZE);
    let least = Size(content.next_multiple_of(MIB));
    ensure!(content <= size, "it takes {least}, which is more than its `size`, {}", Size(size));
    folder::pack(source, scratch, image_len(size), folder::Owners::Kept, &mut step)
        .map(|()| scratch.into())
}

fn plan_edit(old: Option<&Contents>, mut catalog: Catalog, imports: &[Import]) -> Result<Edit> {
    let (mut new_files, mut data) = (Vec::new(), 0);
    for Import { name, kind, file: source } in imports {
        let id = Id::Named(name.clone());
        let (file, found) = (catalog.new_file(&id), source.metadata()?);
        catalog.insert(Volume::new(id, Form::served(*kind), file.clone()));
        new_files.push((file, source.clone()));
        // A file system that compresses or shares blocks reports fewer than the file has.
        let ranges = crate::host::files::data_ranges(&File::open(source)?, 0..found.size())?;
        data += ranges.iter().map(|range| range.end - range.start).sum::<u64>();
    }
    Ok(Edit { catalog, new_files, len: len_with_room(old, data + SLACK / 2) })
}

/// The length at which the file system has `free` bytes free.
fn len_with_room(contents: Option<&Contents>, free: u64) -> u64 {
    let (len, is_free) = contents.map_or((0, 0), |it| (it.files.len(), it.files.free_bytes()));
    match free.saturating_sub(is_free) {
        0 => len,
        // A 32nd is for the file system's own tables.
        more => (len + more + more / 32 + GROWTH_STEP / 2).next_multiple_of(GROWTH_STEP),
    }
}

fn len_needed(contents: &Contents, extra: u64) -> Result<u64> {
    let wanted = contents.system.iter().map(|declared| room_wanted(contents, declared));
    Ok(len_with_room(Some(contents), wanted.sum::<Result<u64>>()? + SLACK / 2 + extra))
}

/// What the board will allocate for a volume when it boots.
fn room_wanted(contents: &Contents, declared: &Declared) -> Result<u64> {
    let folder_len =
        |content| image_len(declared.size.map_or(content + DEFAULT_SIZE, |it| it.max(content)));
    let Some(own) = contents.catalog.find(declared)? else {
        return Ok(if declared.kind == Kind::Disk { declared.disk_len(0) } else { folder_len(0) });
    };
    let volume = contents.catalog.served(own);
    let (len, allocated) = (contents.len(volume)?, contents.inode(&volume.file)?.allocated);
    Ok(match volume.form {
        Form::RawDisk | Form::FolderImage if !declared.is_writable => {
            declared.volume_len(&volume.id, len) - len
        }
        Form::RawDisk | Form::FolderImage => {
            declared.volume_len(&volume.id, len).saturating_sub(allocated)
        }
        Form::Qcow2 => declared.volume_len(&volume.id, len),
        // It holds no more than all of the disk does.
        Form::PlainFolder => folder_len(contents.files.len() - contents.files.free_bytes()),
        // An empty file takes an eighth as much of an archive as of a volume.
        Form::Archive => folder_len(8 * len),
    })
}
