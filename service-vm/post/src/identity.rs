//! A VM's part of the card's identity. No signature covers it, so it may write only its own folder.

use std::fs;
use std::path::{Component, Path};

use anyhow::{Context, Result, ensure};
use service_manifest::IdentityFiles;

pub fn unpack(part: &[u8], folder: &Path) -> Result<()> {
    let files: IdentityFiles = postcard::from_bytes(part).context("it is damaged")?;
    for (name, contents) in files {
        let is_inside = Path::new(&name).components().all(|it| matches!(it, Component::Normal(_)));
        ensure!(is_inside, "{name:?} leads out of {}", folder.display());
        let path = folder.join(name);
        fs::create_dir_all(path.parent().unwrap_or(folder))?;
        fs::write(&path, contents).with_context(|| path.display().to_string())?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_name_in_an_identity_leads_out_of_its_folder() {
        let top = tempfile::tempdir().unwrap();
        let unpack_one = |name: &str| {
            let files = IdentityFiles::from([(name.into(), b"key".into())]);
            unpack(&postcard::to_allocvec(&files).unwrap(), &top.path().join("identity"))
        };
        unpack_one("tls/key").unwrap();
        assert_eq!(fs::read(top.path().join("identity/tls/key")).unwrap(), b"key");
        for name in ["../out", "tls/../../out", top.path().join("out").to_str().unwrap()] {
            assert!(unpack_one(name).is_err() && !top.path().join("out").exists());
        }
    }
}
