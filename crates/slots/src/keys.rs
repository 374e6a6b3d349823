//! Key files. One from `make-key` has two keys: Ed25519 for the VMMs, and RSA for U-Boot.

use anyhow::{Context, Result, ensure};
use rsa::pkcs1::DecodeRsaPrivateKey;
use rsa::pkcs8::{DecodePrivateKey, DecodePublicKey};
use rsa::rand_core::OsRng;
use rsa::traits::PublicKeyParts;
use rsa::{Pkcs1v15Sign, RsaPrivateKey, RsaPublicKey};
use sha2::{Digest, Sha256};

/// The only size that a Raspberry Pi's ROM takes.
pub const BITS: usize = 2048;

/// Tries `parse` on each PEM block, whatever an editor has put around them.
pub fn find<Key>(file: &[u8], parse: impl Fn(&str) -> Option<Key>) -> Option<Key> {
    const BEGIN: &str = "-----BEGIN ";
    let text = String::from_utf8_lossy(file);
    text.split(BEGIN).skip(1).find_map(|block| parse(&format!("{BEGIN}{}", block.trim_end())))
}

pub fn public(file: &[u8]) -> Result<RsaPublicKey> {
    let key = find(file, |block| RsaPublicKey::from_public_key_pem(block).ok());
    let key = key.context("it has no RSA public key in PEM; `make-key` writes one")?;
    ensure!(key.n().bits() == BITS, "its RSA key has {} bits, and not {BITS}", key.n().bits());
    Ok(key)
}

pub fn private(file: &[u8]) -> Result<RsaPrivateKey> {
    let parse = |block: &str| {
        RsaPrivateKey::from_pkcs8_pem(block).ok().or(RsaPrivateKey::from_pkcs1_pem(block).ok())
    };
    find(file, parse).context("it has no RSA private key in PEM; `make-key` writes one")
}

pub fn sign(key: &RsaPrivateKey, bytes: &[u8]) -> Result<Vec<u8>> {
    Ok(key.sign_with_rng(&mut OsRng, Pkcs1v15Sign::new::<Sha256>(), &Sha256::digest(bytes))?)
}

pub fn is_signed(key: &RsaPublicKey, bytes: &[u8], signature: &[u8]) -> bool {
    key.verify(Pkcs1v15Sign::new::<Sha256>(), &Sha256::digest(bytes), signature).is_ok()
}

/// Tells one key from another in messages.
pub fn fingerprint(key: &RsaPublicKey) -> String {
    crate::sha256(&key.n().to_bytes_be())[..16].into()
}
