//! What makes one card differ from the others of its image. It lies before the first partition,
//! where no update writes.

use std::collections::BTreeMap;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use service_manifest::{IdentityFiles, NAME_FILE};
use sha2::{Digest, Sha256};

use crate::Medium;

const START: u64 = 1 << 20;
const BYTES: usize = 3 << 20;
/// It names the version of the format. A length and a hash of the rest follow it.
const MAGIC: &[u8; 20] = b"trestle identity 1\n\0";
const HEAD_BYTES: usize = MAGIC.len() + 4 + 32;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub name: Option<String>,
    /// By VM.
    pub files: BTreeMap<String, IdentityFiles>,
}

impl Identity {
    /// What one VM gets, in postcard's format.
    pub fn part_for(&self, vm: &str) -> Result<Vec<u8>> {
        let mut files = self.files.get(vm).cloned().unwrap_or_default();
        files.extend(self.name.as_ref().map(|name| (NAME_FILE.into(), format!("{name}\n").into())));
        Ok(postcard::to_allocvec(&files)?)
    }
}

impl Medium {
    /// It is empty if the card has been given none.
    pub fn identity(&self) -> Result<Identity> {
        let mut head = [0; HEAD_BYTES];
        self.0.read_exact_at(&mut head, START)?;
        let Some((len, hash)) = head.strip_prefix(MAGIC).and_then(<[u8]>::split_first_chunk) else {
            return Ok(Identity::default());
        };
        let mut bytes = vec![0; BYTES.min(u32::from_le_bytes(*len) as usize)];
        self.0.read_exact_at(&mut bytes, START + HEAD_BYTES as u64)?;
        let identity = postcard::from_bytes(&bytes).ok();
        identity.filter(|_| *Sha256::digest(&bytes) == *hash).context("its identity is damaged")
    }

    /// Nothing is left of an earlier one.
    pub fn set_identity(&self, identity: &Identity) -> Result<()> {
        let bytes = postcard::to_allocvec(identity)?;
        ensure!(HEAD_BYTES + bytes.len() <= BYTES, "an identity has less than 3 MiB");
        let len = u32::try_from(bytes.len())?.to_le_bytes();
        let mut area = [&MAGIC[..], &len, &Sha256::digest(&bytes), &bytes].concat();
        area.resize(BYTES, 0);
        self.write(START, &area)
    }
}
