//! Folders that guests share with their service VM.

use std::fs::{self, File};
use std::io::BufReader;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result};
use nix::unistd::syncfs;
use service_manifest::seed_of;

/// Makes the folder, from its seed if one is waiting. After a power cut it starts again.
pub fn prepare(folder: &Path) -> Result<()> {
    // Several devices may share one folder.
    static BUSY: Mutex<()> = Mutex::new(());
    let _turn = BUSY.lock().unwrap_or_else(PoisonError::into_inner);
    let name = folder.file_name().and_then(|name| name.to_str()).context("it has no name")?;
    let seed = folder.with_file_name(seed_of(name));
    fs::create_dir_all(folder)?;
    if seed.try_exists()? {
        fs::remove_dir_all(folder)?;
        let archive = File::open(&seed)?;
        tar::Archive::new(BufReader::new(&archive)).unpack(folder)?;
        syncfs(&archive)?;
        // No guest writes to the folder until the seed is gone for good.
        fs::remove_file(seed)?;
        syncfs(&archive)?;
    }
    Ok(())
}
