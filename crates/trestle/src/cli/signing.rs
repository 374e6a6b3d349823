//! Keys, and signatures for the guests' images that `trestlectl` loads.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use vm_config::GuestAddress;

use anyhow::{Context, Result, ensure};
use ed25519_dalek::pkcs8::spki::der::pem::LineEnding;
use ed25519_dalek::pkcs8::{DecodePrivateKey, EncodePrivateKey, EncodePublicKey, KeypairBytes};
use ed25519_dalek::{Signer, SigningKey};
use rsa::RsaPrivateKey;
use rsa::rand_core::OsRng;
use service_manifest::DEFAULT_CMDLINE;
use slots::keys;
use system_plan::Layout;
use vm_config::{BootLayout, GuestRange};
use vm_control::signature::{Hashes, MAGIC, PARTS};

use crate::host::files::{Scratch, replace, sync_folder_of, with_suffix};
use crate::run::state::random;
use crate::status::say;

pub fn make_key(private: &Path) -> Result<()> {
    let (key, public) = (SigningKey::from_bytes(&random()?), with_suffix(private, ".pub"));
    for file in [private, &public] {
        ensure!(file.symlink_metadata().is_err(), "{} exists already", file.display());
    }
    // Without the public half, which OpenSSL would not read.
    let secret =
        KeypairBytes { secret_key: key.to_bytes(), public_key: None }.to_pkcs8_pem(LineEnding::LF);
    let rsa = RsaPrivateKey::new(&mut OsRng, keys::BITS)?;
    let secrets = [secret?, rsa.to_pkcs8_pem(LineEnding::LF)?];
    let texts = [
        secrets.map(|pem| pem.to_string()).concat(),
        key.verifying_key().to_public_key_pem(LineEnding::LF)?
            + &rsa.to_public_key().to_public_key_pem(LineEnding::LF)?,
    ];
    let scratch = Scratch::beside(private)?;
    let files = [(private, "private", 0o600), (&public, "public", 0o644)];
    for ((_, draft, mode), text) in files.into_iter().zip(texts) {
        let mut file =
            File::options().write(true).create_new(true).mode(mode).open(scratch.path(draft))?;
        file.write_all(text.as_bytes())?;
        file.sync_all()?;
    }
    files.iter().try_for_each(|(path, draft, _)| fs::rename(scratch.path(draft), path))?;
    sync_folder_of(private)?;
    say(format_args!(
        "wrote {}, to keep secret, and {}, for `public_key`",
        private.display(),
        public.display()
    ));
    Ok(())
}

/// The private half of the key in `[update]`.
pub fn read_update_key(path: &Path, layout: &Layout) -> Result<RsaPrivateKey> {
    let (system, file) = (layout.system.name(), path.display());
    let update = layout.system.update.as_ref();
    let update = update.with_context(|| format!("{system} has no [update] table"))?;
    let key = fs::read(path).map_err(Into::into).and_then(|text| keys::private(&text));
    let key = key.with_context(|| format!("cannot use {file}"))?;
    let is_pair = key.to_public_key() == keys::public(update.public_key.get_ref().as_bytes())?;
    ensure!(is_pair, "{file} is not the private half of the `public_key` in {system}");
    Ok(key)
}

pub fn read_image_key(path: &Path) -> Result<SigningKey> {
    let text = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let key = keys::find(&text, |block| SigningKey::from_pkcs8_pem(block).ok());
    key.with_context(|| format!("{} is not an Ed25519 private key in PEM", path.display()))
}

/// Of a kernel, an initrd and a command line, for a guest's VMM.
pub fn sign_image(key: &SigningKey, parts: &[Vec<u8>; PARTS]) -> [u8; 64] {
    let mut hashes = Hashes::default();
    parts.iter().enumerate().for_each(|(part, bytes)| hashes.update(part, bytes));
    key.sign(&hashes.message()).to_bytes()
}

#[derive(clap::Args)]
pub struct Arguments {
    /// From `make-key`, or any Ed25519 private key in PEM
    #[arg(long, value_name = "FILE")]
    key: PathBuf,
    /// An uncompressed arm64 Image
    #[arg(long, value_name = "FILE")]
    kernel: PathBuf,
    #[arg(long, value_name = "FILE")]
    initrd: Option<PathBuf>,
    #[arg(long, value_name = "TEXT", default_value = DEFAULT_CMDLINE)]
    cmdline: String,
    /// [default: KERNEL.sig]
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
}

impl Arguments {
    pub fn run(self) -> Result<()> {
        let read = |path: &PathBuf| {
            fs::read(path).with_context(|| format!("cannot read {}", path.display()))
        };
        let key = read_image_key(&self.key)?;
        let parts = [
            read(&self.kernel)?,
            self.initrd.as_ref().map_or(Ok(Vec::new()), read)?,
            self.cmdline.into(),
        ];
        BootLayout::new(GuestRange { base: GuestAddress(0), size: u64::MAX }, &parts[0], 0, 0)
            .with_context(|| {
                format!("{}, if it is compressed, has to be unpacked", self.kernel.display())
            })?;

        let output = self.output.unwrap_or_else(|| with_suffix(&self.kernel, ".sig"));
        let is_replaceable =
            fs::read(&output).map_or(true, |old| old.is_empty() || old.starts_with(MAGIC));
        ensure!(is_replaceable, "{} exists, and is not a signature", output.display());
        let signature = [MAGIC.as_slice(), &sign_image(&key, &parts)].concat();
        replace(&output, |new| Ok(fs::write(new, signature)?))?;
        say(format_args!("wrote {}", output.display()));
        Ok(())
    }
}
