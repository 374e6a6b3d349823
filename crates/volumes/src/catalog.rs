//! The list of volumes. It is replaced whole, and a change to the disk counts from that moment.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::name::plain_start;
use crate::{Declared, Kind, Name, VOLUME_FOLDER};

const FORMAT: u32 = 2;
/// How much of its name a volume's file shows, for a person who looks at the disk.
const FILE_HINT_LETTERS: usize = 40;

/// Every path in it is from the root of the data disk.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Catalog {
    format: u32,
    pub volumes: Vec<Volume>,
    /// What no volume needs any more, and the service VM has yet to delete.
    pub discarded: Vec<PathBuf>,
    /// No two volumes ever get the same file.
    files_made: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Id {
    Named(Name),
    /// A manager's image, by the path that it had when it was first attached.
    Upload(PathBuf),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Form {
    RawDisk,
    /// An ext4 file system.
    FolderImage,
    /// The service VM converts this and the next two before it serves them.
    Qcow2,
    PlainFolder,
    Archive,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Volume {
    pub id: Id,
    pub form: Form,
    pub file: PathBuf,
    pub successor: Option<Successor>,
    /// The upload that its device serves in its place.
    pub attached: Option<PathBuf>,
    /// A guest may write to it, so no one else may have the room for its holes.
    pub is_promised: bool,
    /// The names that format 1 took for one. None gets the data until the system file chooses.
    pub claimants: Vec<Name>,
}

/// The file that a conversion is moving a volume's data to. Until that ends, each has a part.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Successor {
    pub file: PathBuf,
    /// How much of a disk, from its start, is there.
    pub moved: u64,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("its catalog is damaged: {0}")]
    Damaged(#[from] serde_json::Error),
    #[error("it has format {0}, which only a later Trestle reads")]
    TooNew(u32),
    #[error("the board has a {0} named {1}; choose another name, or remove that {0}")]
    OtherKind(Kind, Name),
    #[error(
        "Trestle 0.1 kept {0} and other paths that end alike as one, `{1}`; \
         put `renamed_from = \"{1}\"` on the device that is to have its data"
    )]
    Contested(Name, String),
    #[error("{0} belongs to {1}")]
    InUse(String, String),
}

/// What a user would not expect, and can still mend.
#[derive(Debug, PartialEq, Eq)]
pub enum Notice {
    Renamed { from: Name, to: Name },
    BothExist { from: Name, to: Name },
    NothingToRename { from: Name, to: Name },
    NewBesideUnused { new: Name, unused: Vec<Name> },
}

impl Form {
    pub fn kind(self) -> Kind {
        match self {
            Self::RawDisk | Self::Qcow2 => Kind::Disk,
            Self::FolderImage | Self::PlainFolder | Self::Archive => Kind::Folder,
        }
    }

    /// On a board only the name tells, as a guest may have written the contents.
    pub fn of_disk_named(path: &Path) -> Self {
        let is_qcow2 = path.extension().is_some_and(|end| end.eq_ignore_ascii_case("qcow2"));
        if is_qcow2 { Self::Qcow2 } else { Self::RawDisk }
    }

    /// The one in which a volume of this kind is served.
    pub fn served(kind: Kind) -> Self {
        match kind {
            Kind::Disk => Self::RawDisk,
            Kind::Folder => Self::FolderImage,
        }
    }
}

impl Volume {
    pub fn new(id: Id, form: Form, file: PathBuf) -> Self {
        let (successor, attached, claimants) = (None, None, Vec::new());
        Self { id, form, file, successor, attached, is_promised: false, claimants }
    }

    pub fn name(&self) -> Option<&Name> {
        match &self.id {
            Id::Named(name) => Some(name),
            Id::Upload(_) => None,
        }
    }

    /// The volume whose data this one's device serves.
    pub fn served(&self) -> Id {
        self.attached.clone().map_or_else(|| self.id.clone(), Id::Upload)
    }
}

impl Default for Catalog {
    fn default() -> Self {
        Self { format: FORMAT, volumes: Vec::new(), discarded: Vec::new(), files_made: 0 }
    }
}

impl Catalog {
    pub fn parse(json: &[u8]) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct Version {
            format: u32,
        }

        match serde_json::from_slice(json)? {
            Version { format: FORMAT } => Ok(serde_json::from_slice(json)?),
            Version { format } => Err(Error::TooNew(format)),
        }
    }

    pub fn to_json(&self) -> Result<Vec<u8>, serde_json::Error> {
        serde_json::to_vec_pretty(self)
    }

    pub fn get(&self, id: &Id) -> Option<&Volume> {
        self.volumes.iter().find(|volume| volume.id == *id)
    }

    pub fn get_mut(&mut self, id: &Id) -> Option<&mut Volume> {
        self.volumes.iter_mut().find(|volume| volume.id == *id)
    }

    pub fn named(&self, name: &Name) -> Option<&Volume> {
        self.volumes.iter().find(|volume| volume.name() == Some(name))
    }

    /// None if the volume has yet to be made.
    pub fn find(&self, declared: &Declared) -> Result<Option<&Volume>, Error> {
        let name = &declared.name;
        if let Some(volume) = self.named(name) {
            return match volume.form.kind() {
                kind if kind == declared.kind => Ok(Some(volume)),
                kind => Err(Error::OtherKind(kind, name.clone())),
            };
        }
        match self.volumes.iter().find(|volume| volume.claimants.contains(name)) {
            Some(contested) => Err(Error::Contested(name.clone(), contested.id.to_string())),
            None => Ok(None),
        }
    }

    /// The volume that is served in place of this one's own data, or else this one.
    pub fn served<'a>(&'a self, volume: &'a Volume) -> &'a Volume {
        self.get(&volume.served()).unwrap_or(volume)
    }

    /// Fails if the volume has a user, now or once its name is in the system file again.
    pub fn check_unused(&self, id: &Id, system: &[Declared]) -> Result<(), Error> {
        let declared = system.iter().find(|declared| {
            let mut names = [&declared.name].into_iter().chain(&declared.renamed_from);
            names.any(|name| Id::Named(name.clone()) == *id)
        });
        let holder = self.volumes.iter().find(|it| it.id != *id && it.served() == *id);
        let user = declared.map(|declared| declared.users.join(" and "));
        let user = user.or_else(|| holder.map(|holder| format!("the disk {}", holder.id)));
        let is_sealed = matches!(id, Id::Named(name) if name.is_sealed_root());
        let user = user.or(is_sealed.then(|| crate::SEALED_ROOTS_USER.into()));
        user.map_or(Ok(()), |user| Err(Error::InUse(id.to_string(), user)))
    }

    pub fn new_file(&mut self, id: &Id) -> PathBuf {
        let path = id.to_string();
        let base = path.rsplit('/').next().unwrap_or_default();
        self.files_made += 1;
        let hint = plain_start(base, FILE_HINT_LETTERS);
        Path::new(VOLUME_FOLDER).join(format!("{}-{hint}", self.files_made))
    }

    /// Takes the place of any volume that has its id.
    pub fn insert(&mut self, volume: Volume) {
        self.remove(&volume.id);
        self.volumes.push(volume);
    }

    pub fn remove(&mut self, id: &Id) {
        for removed in self.volumes.extract_if(.., |volume| volume.id == *id) {
            self.discarded.push(removed.file);
            self.discarded.extend(removed.successor.map(|successor| successor.file));
        }
    }

    /// Carries out a system file's renames, and notes which volumes its guests may write.
    pub fn follow(&mut self, system: &[Declared]) -> Vec<Notice> {
        let mut notices: Vec<Notice> = system.iter().filter_map(|it| self.rename(it)).collect();
        self.promise(system);
        let is_new = |it: &&Declared| !it.name.is_root() && matches!(self.find(it), Ok(None));
        for new in system.iter().filter(is_new) {
            let alike = self.volumes.iter().filter(|volume| volume.form.kind() == new.kind);
            let names = alike.filter_map(Volume::name).filter(|name| !name.is_root());
            let unused = names.filter(|name| system.iter().all(|it| it.name != **name));
            let unused: Vec<Name> = unused.cloned().collect();
            if !unused.is_empty() {
                let to = new.name.clone();
                notices.extend(
                    new.renamed_from.clone().map(|from| Notice::NothingToRename { from, to }),
                );
                notices.push(Notice::NewBesideUnused { new: new.name.clone(), unused });
            }
        }
        notices
    }

    fn rename(&mut self, declared: &Declared) -> Option<Notice> {
        let (from, to) = (declared.renamed_from.clone()?, declared.name.clone());
        let is_taken = self.named(&to).is_some();
        let volume = self.get_mut(&Id::Named(from.clone()))?;
        if is_taken {
            return Some(Notice::BothExist { from, to });
        }
        (volume.id, volume.claimants) = (Id::Named(to.clone()), Vec::new());
        Some(Notice::Renamed { from, to })
    }

    fn promise(&mut self, system: &[Declared]) {
        let writable = system.iter().filter(|declared| declared.is_writable);
        let written: Vec<Id> = writable
            .filter_map(|declared| self.named(&declared.name))
            .map(Volume::served)
            .collect();
        for volume in &mut self.volumes {
            volume.is_promised = written.contains(&volume.id);
        }
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Named(name) => name.fmt(f),
            Self::Upload(path) => f.pad(&format!("/data/{}", path.display())),
        }
    }
}

impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Renamed { from, to } => write!(f, "the data of {from} is now named {to}"),
            Self::BothExist { from, to } => write!(
                f,
                "{to} does not get the data of {from}, as it has data of its own; \
                 to let it, choose another name, or delete that with `trestle remove --force`"
            ),
            Self::NothingToRename { from, to } => {
                write!(f, "the board has no {from}, which {to} is `renamed_from`")
            }
            Self::NewBesideUnused { new, unused } => {
                let unused: Vec<&str> = unused.iter().map(Name::as_str).collect();
                write!(
                    f,
                    "{new} is new, and the board keeps data that no device names: {}. \
                     `renamed_from` gives such data to a new name",
                    unused.join(", ")
                )
            }
        }
    }
}
