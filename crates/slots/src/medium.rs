//! Where the slots are, and changing them so that a power cut always leaves one that boots.
//!
//! Two marks, of one word each, choose the slot. U-Boot erases the trial mark before it tries that
//! slot, so any reset leads back to the confirmed one. A torn mark names no slot, which is safe.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, bail, ensure};
use sha2::{Digest, Sha256};

use crate::{HEADER_BYTES, Header, SECTOR, Updater, keys};

const MIB: u64 = 1 << 20;
/// On a card, the boot partition's file system ends here.
pub const FIRST_BYTE: u64 = 40 * MIB;
pub const CONFIRMED_MARK: u64 = FIRST_BYTE;
pub const TRIAL_MARK: u64 = FIRST_BYTE + 2 * MIB;
const SLOT_BYTES: u64 = 108 * MIB;
pub const MOST_IMAGE_BYTES: u64 = SLOT_BYTES - HEADER_BYTES as u64;
/// Each is synced, so that guests' flushes never queue behind much.
const CHUNK_BYTES: u64 = MIB;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Slot {
    A,
    B,
}

impl Slot {
    pub const ALL: [Self; 2] = [Self::A, Self::B];

    pub fn other(self) -> Self {
        Self::ALL[1 - self as usize]
    }

    pub fn start(self) -> u64 {
        FIRST_BYTE + 4 * MIB + self as u64 * SLOT_BYTES
    }

    pub fn image_start(self) -> u64 {
        self.start() + HEADER_BYTES as u64
    }

    pub fn end(self) -> u64 {
        self.start() + SLOT_BYTES
    }

    pub fn mark(self) -> u32 {
        u32::from_le_bytes(*[b"UseA", b"UseB"][self as usize])
    }
}

/// The whole card or disk.
pub struct Medium(pub File);

impl Medium {
    fn read_mark(&self, place: u64) -> Result<Option<Slot>> {
        let mut word = [0; 4];
        self.0.read_exact_at(&mut word, place)?;
        Ok(Slot::ALL.into_iter().find(|slot| slot.mark() == u32::from_le_bytes(word)))
    }

    fn write(&self, place: u64, bytes: &[u8]) -> Result<()> {
        let written = self.0.write_all_at(bytes, place).and_then(|()| self.0.sync_data());
        written.context("cannot write the board's medium")
    }

    fn write_mark(&self, place: u64, slot: Option<Slot>) -> Result<()> {
        let mut sector = slot.map_or(0, Slot::mark).to_le_bytes().to_vec();
        sector.resize(SECTOR.try_into()?, 0);
        self.write(place, &sector)
    }

    pub fn confirmed(&self) -> Result<Slot> {
        Ok(self.read_mark(CONFIRMED_MARK)?.unwrap_or(Slot::A))
    }

    /// The slot that the next boot tries.
    pub fn pending(&self) -> Result<Option<Slot>> {
        self.read_mark(TRIAL_MARK)
    }

    pub fn confirm(&self, slot: Slot) -> Result<()> {
        self.write_mark(CONFIRMED_MARK, Some(slot))
    }

    pub fn header(&self, slot: Slot) -> Result<Header> {
        let mut bytes = [0; HEADER_BYTES];
        self.0.read_exact_at(&mut bytes, slot.start())?;
        Header::parse(&bytes)
    }

    /// Makes `system` the only one, as on a new card.
    pub fn start_with(&self, system: &[u8]) -> Result<()> {
        self.write_mark(TRIAL_MARK, None)?;
        self.write(Slot::B.start(), &[0; HEADER_BYTES])?;
        self.write(Slot::A.start(), system)?;
        self.confirm(Slot::A)
    }

    /// Fills the slot that is not confirmed, for the next boot to try. Returns the new version.
    pub fn install(&self, mut update: impl Read, running: &Updater) -> Result<u64> {
        let mut bytes = Vec::new();
        update.by_ref().take(HEADER_BYTES as u64).read_to_end(&mut bytes)?;
        ensure!(!bytes.is_empty(), "it is empty");
        bytes.resize(HEADER_BYTES, 0);
        let header = Header::parse(bytes.as_slice().try_into()?)?;
        check(&header, running)?;

        let slot = self.confirmed()?.other();
        self.write_mark(TRIAL_MARK, None)?;
        self.write(slot.start(), &[0; HEADER_BYTES])?;
        self.copy_image(update, &header, slot)?;
        self.write(slot.start(), &bytes)?;
        self.write_mark(TRIAL_MARK, Some(slot))?;
        Ok(header.manifest.version)
    }

    fn copy_image(&self, mut update: impl Read, header: &Header, slot: Slot) -> Result<()> {
        let (len, mut copied) = (header.manifest.image_bytes, 0);
        let (mut hash, mut chunk) = (Sha256::new(), Vec::new());
        while copied < len {
            chunk.clear();
            let count =
                update.by_ref().take(CHUNK_BYTES.min(len - copied)).read_to_end(&mut chunk)?;
            ensure!(count != 0, "it is cut short: it lacks {} bytes", len - copied);
            hash.update(&chunk);
            self.write(slot.image_start() + copied, &chunk)?;
            copied += count as u64;
        }
        let is_whole = format!("{:x}", hash.finalize()) == header.manifest.image_sha256;
        ensure!(is_whole, "it is damaged: its contents are not those that were signed");
        ensure!(update.read(&mut [0])? == 0, "it is damaged: it goes on past its end");
        Ok(())
    }
}

fn check(header: &Header, running: &Updater) -> Result<()> {
    header.verify(&keys::public(running.public_key.as_bytes())?)?;
    let (manifest, ours) = (&header.manifest, &running.target);
    let theirs = &manifest.target;
    ensure!(theirs.board == ours.board, "it is for {}, and this is {}", theirs.board, ours.board);
    if let Some(line) = theirs.firmware.iter().find(|line| !ours.firmware.contains(line)) {
        bail!("it needs `{line}` in the firmware's configuration, which no update changes");
    }
    let (new, confirmed) = (manifest.version, running.version);
    ensure!(
        new >= confirmed,
        "it is version {new}, and the board has confirmed version {confirmed}"
    );
    ensure!(manifest.image_bytes <= MOST_IMAGE_BYTES, "it is larger than a slot");
    Ok(())
}
