//! What is on a data disk, as `trestle disks` and `trestlectl disks` show it.

use std::fmt;

use serde::Serialize;
use volumes::{Catalog, Declared, Id, Kind, Volume};

use crate::Size;

#[derive(Debug, PartialEq, Eq, Serialize)]
pub struct Listed {
    pub name: String,
    /// None for an upload that has never been attached.
    pub kind: Option<Kind>,
    /// The room that it takes, or may take, on the data disk.
    pub bytes: u64,
    /// The devices that the system file gives it to.
    pub users: Vec<String>,
    /// The upload that those devices serve in its place.
    pub attached: Option<String>,
}

#[derive(Serialize)]
pub struct Listing(pub Vec<Listed>);

impl Listed {
    pub fn volume(volume: &Volume, bytes: u64, catalog: &Catalog, system: &[Declared]) -> Self {
        let is_user = |declared: &&Declared| {
            let own = catalog.named(&declared.name);
            own.is_some_and(|own| own.id == volume.id || own.served() == volume.id)
        };
        let users = system.iter().filter(is_user).flat_map(|it| it.users.clone());
        let sealed = volume.name().filter(|name| name.is_sealed_root());
        Self {
            name: volume.id.to_string(),
            kind: Some(volume.form.kind()),
            bytes,
            users: users.chain(sealed.map(|_| volumes::SEALED_ROOTS_USER.into())).collect(),
            attached: volume.attached.clone().map(|file| Id::Upload(file).to_string()),
        }
    }

    pub fn upload(id: &Id, bytes: u64) -> Self {
        Self { name: id.to_string(), kind: None, bytes, users: Vec::new(), attached: None }
    }
}

impl Listing {
    pub fn of(mut rows: Vec<Listed>) -> Self {
        rows.sort_by(|a, b| a.name.cmp(&b.name));
        Self(rows)
    }
}

impl fmt::Display for Listing {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let width = self.0.iter().map(|it| it.name.chars().count()).fold("NAME".len(), usize::max);
        writeln!(f, "{:width$}  {:6}  {:>14}  USED BY", "NAME", "KIND", "ROOM")?;
        for Listed { name, kind, bytes, users, attached } in &self.0 {
            let kind = kind.map_or("file".into(), |kind| kind.to_string());
            let users = if users.is_empty() { "nothing".into() } else { users.join(", ") };
            let instead = attached.as_ref().map(|upload| format!(", with {upload} in its place"));
            let (bytes, instead) = (Size(*bytes), instead.unwrap_or_default());
            writeln!(f, "{name:width$}  {kind:6}  {bytes:>14}  {users}{instead}")?;
        }
        Ok(())
    }
}
