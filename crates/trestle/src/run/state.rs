//! The folder that holds what persists between runs.

use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::host::files::replace;

pub struct State {
    folder: PathBuf,
    _lock: File,
}

impl State {
    pub fn lock(folder: &Path) -> Result<Self> {
        let lock = fs::create_dir_all(folder).and_then(|()| File::create(folder.join("lock")));
        let lock = lock.with_context(|| format!("cannot keep state in {}", folder.display()))?;
        lock.try_lock().map_err(|_| {
            anyhow!(
                "another run is using {}; stop it, or use another --state-dir",
                folder.display()
            )
        })?;
        Ok(Self { folder: folder.canonicalize()?, _lock: lock })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    /// The emulated NIC's address. It is what makes this state a board of its own.
    pub fn board_mac(&self) -> Result<String> {
        let file = self.path("board-mac.json");
        if let Some(mac) = read_json(&file)? {
            return Ok(mac);
        }
        let mac =
            random::<5>()?.iter().fold("52".to_owned(), |mac, byte| format!("{mac}:{byte:02x}"));
        write_json(&file, &mac).map(|()| mac)
    }
}

pub fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    File::open("/dev/urandom")?.read_exact(&mut bytes)?;
    Ok(bytes)
}

pub fn read_json<T: DeserializeOwned>(file: &Path) -> Result<Option<T>> {
    let parsed = match fs::read(file) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        bytes => serde_json::from_slice(&bytes?),
    };
    parsed.with_context(|| format!("{} is damaged", file.display()))
}

/// Replaces the file whole or not at all.
pub fn write_json(file: &Path, value: &impl Serialize) -> Result<()> {
    replace(file, |new| Ok(fs::write(new, serde_json::to_vec_pretty(value)?)?))
}
