//! The start of a slot: a FIT, U-Boot's image format, with one signed script. That script loads the
//! boot image and checks its hash. Its first line is a comment that has the [`Manifest`].

use std::collections::BTreeMap;
use std::io::Read;

use anyhow::{Context, Result, anyhow, ensure};
use rsa::{RsaPrivateKey, RsaPublicKey};
use serde::{Deserialize, Serialize};
use service_manifest::Verity;
use vm_fdt::FdtWriter;

use crate::{Target, keys};

pub const HEADER_BYTES: usize = 16 << 10;
pub const SCRIPT_NODE: &str = "script";
pub const KEY_NAME: &str = "release";
const FIT_MAGIC: [u8; 4] = [0xd0, 0x0d, 0xfe, 0xed];
/// The script and the signature follow this, so no untrusted tree needs to be parsed.
const TRAILER_START: usize = HEADER_BYTES / 2;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    pub target: Target,
    pub version: u64,
    pub key: String,
    pub image_bytes: u64,
    pub image_sha256: String,
    /// By guest. They follow the image in this order, each as a zlib stream.
    pub roots: BTreeMap<String, Verity>,
    pub bundle: Option<Bundle>,
}

/// The image is a signature for the guest's VMM, and then the three parts that it signs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bundle {
    pub guest: String,
    pub shape: String,
    /// Of the kernel, the initrd and the command line.
    pub lens: [u64; 3],
}

pub struct Header {
    pub manifest: Manifest,
    script: String,
    signature: Vec<u8>,
}

impl Header {
    /// It has no signature. `commands` are U-Boot's.
    pub fn new(manifest: Manifest, commands: &str) -> Result<Self> {
        let script = format!("# {}\n{commands}", serde_json::to_string(&manifest)?);
        Ok(Self { manifest, script, signature: vec![0; keys::BITS / 8] })
    }

    pub fn sign(&mut self, key: &RsaPrivateKey) -> Result<()> {
        self.signature = keys::sign(key, self.script.as_bytes())?;
        Ok(())
    }

    pub fn verify(&self, key: &RsaPublicKey) -> Result<()> {
        let (theirs, ours) = (&self.manifest.key, keys::fingerprint(key));
        ensure!(*theirs == ours, "it is signed with the key {theirs}, and this board takes {ours}");
        let is_signed = keys::is_signed(key, self.script.as_bytes(), &self.signature);
        ensure!(is_signed, "it is damaged: its signature is wrong");
        Ok(())
    }

    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let mut bytes = self.fit().map_err(|error| anyhow!("{error}"))?;
        ensure!(bytes.len() <= TRAILER_START, "the boot script is too long");
        bytes.resize(TRAILER_START, 0);
        bytes.extend([&self.signature, self.script.as_bytes()].concat());
        bytes.resize(HEADER_BYTES, 0);
        Ok(bytes)
    }

    /// Takes only what [`Self::to_bytes`] writes, so U-Boot finds the same script.
    pub fn read(source: impl Read) -> Result<Self> {
        let mut bytes = Vec::new();
        source.take(HEADER_BYTES as u64).read_to_end(&mut bytes)?;
        ensure!(!bytes.is_empty(), "it is empty");
        bytes.resize(HEADER_BYTES, 0);
        ensure!(bytes.starts_with(&FIT_MAGIC), "it is not an update from `trestle build-update`");
        let (signature, script) = bytes[TRAILER_START..].split_at(keys::BITS / 8);
        let read = || {
            let script = str::from_utf8(script).ok()?.trim_end_matches('\0');
            let manifest = serde_json::from_str(script.lines().next()?.strip_prefix("# ")?).ok()?;
            let header = Self { manifest, script: script.into(), signature: signature.into() };
            (header.to_bytes().ok()? == bytes).then_some(header)
        };
        read().context("it is damaged: its header is not whole")
    }

    fn fit(&self) -> Result<Vec<u8>, vm_fdt::Error> {
        let mut fit = FdtWriter::new()?;
        let root = fit.begin_node("")?;
        fit.property_string("description", "Trestle system slot 1")?;
        fit.property_u32("timestamp", 0)?;
        let (images, script) = (fit.begin_node("images")?, fit.begin_node(SCRIPT_NODE)?);
        fit.property("data", self.script.as_bytes())?;
        fit.property_string("type", "script")?;
        fit.property_string("compression", "none")?;
        let signature = fit.begin_node("signature-1")?;
        fit.property_string("algo", &format!("sha256,rsa{}", keys::BITS))?;
        fit.property_string("key-name-hint", KEY_NAME)?;
        fit.property("value", &self.signature)?;
        [signature, script, images, root].into_iter().try_for_each(|node| fit.end_node(node))?;
        fit.finish()
    }
}
