//! A signature covers a kernel, an initrd and a command line together. It is Ed25519 over
//! [`MAGIC`] and the BLAKE2b-512 hash of each, in that order. Its file is `MAGIC` and those 64 bytes.

use blake2::{Blake2b512, Digest};
use ed25519_dalek::{Signature, VerifyingKey};

/// It names the version of the format.
pub const MAGIC: &[u8; 16] = b"trestle image 1\n";
pub const PARTS: usize = 3;

#[derive(Clone, Default)]
pub struct Hashes([Blake2b512; PARTS]);

impl Hashes {
    pub fn update(&mut self, part: usize, bytes: &[u8]) {
        self.0[part].update(bytes);
    }

    /// What is signed.
    pub fn message(&self) -> [u8; MAGIC.len() + 64 * PARTS] {
        let mut message = [0; _];
        let hashes = self.0.iter().flat_map(|hash| hash.clone().finalize());
        message
            .iter_mut()
            .zip(MAGIC.iter().copied().chain(hashes))
            .for_each(|(to, byte)| *to = byte);
        message
    }

    pub fn are_signed(&self, key: &[u8; 32], signature: &[u8; 64]) -> bool {
        let verify = |key: VerifyingKey| {
            key.verify_strict(&self.message(), &Signature::from_bytes(signature))
        };
        VerifyingKey::from_bytes(key).and_then(verify).is_ok()
    }
}
