//! Where the slots are, and changing them so that a power cut always leaves one that boots.
//!
//! Two marks, of one word each, choose the slot. U-Boot erases the trial mark before it tries that
//! slot, so any reset leads back to the confirmed one. A torn mark names no slot, which is safe.
//! A copy of the mark follows it, and U-Boot leaves that.

use std::fs::File;
use std::io::{BufRead, Read};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, anyhow, ensure};

use crate::{HEADER_BYTES, Header, Incoming, SECTOR};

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

    pub(crate) fn write(&self, place: u64, bytes: &[u8]) -> Result<()> {
        let written = self.0.write_all_at(bytes, place).and_then(|()| self.0.sync_data());
        written.context("cannot write the board's medium")
    }

    fn write_mark(&self, place: u64, slot: Option<Slot>) -> Result<()> {
        let mut sector = slot.map_or(0, Slot::mark).to_le_bytes().repeat(2);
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

    /// The slot that was last given an update, whether or not that has been tried.
    pub fn last_installed(&self) -> Result<Option<Slot>> {
        self.read_mark(TRIAL_MARK + 4)
    }

    pub fn confirm(&self, slot: Slot) -> Result<()> {
        self.write_mark(CONFIRMED_MARK, Some(slot))
    }

    pub fn header(&self, slot: Slot) -> Result<Header> {
        let mut bytes = [0; HEADER_BYTES];
        self.0.read_exact_at(&mut bytes, slot.start())?;
        Header::read(&bytes[..])
    }

    /// Makes `system` the only one, as on a new card.
    pub fn start_with(&self, system: &[u8]) -> Result<()> {
        self.write_mark(TRIAL_MARK, None)?;
        self.write(Slot::B.start(), &[0; HEADER_BYTES])?;
        self.write(Slot::A.start(), system)?;
        self.confirm(Slot::A)
    }

    /// Fills the slot that is not confirmed, for the next boot to try. That slot is empty while
    /// `take_roots` runs.
    pub fn install<R: BufRead>(
        &self,
        update: &mut Incoming<R>,
        take_roots: impl FnOnce(&mut Incoming<R>) -> Result<()>,
    ) -> Result<()> {
        ensure!(update.header.manifest.image_bytes <= MOST_IMAGE_BYTES, "it is larger than a slot");
        let slot = self.confirmed()?.other();
        self.write_mark(TRIAL_MARK, None)?;
        self.write(slot.start(), &[0; HEADER_BYTES])?;
        let copied = self.copy_image(update.image(), slot).and_then(|()| take_roots(update));
        copied.map_err(|error| anyhow!("{error:#}; the other slot is now empty"))?;
        self.write(slot.start(), &update.header.to_bytes()?)?;
        self.write_mark(TRIAL_MARK, Some(slot))
    }

    fn copy_image(&self, mut image: impl Read, slot: Slot) -> Result<()> {
        let (mut place, mut chunk) = (slot.image_start(), Vec::new());
        while let count @ 1.. = image.by_ref().take(CHUNK_BYTES).read_to_end(&mut chunk)? {
            self.write(place, &chunk)?;
            place += count as u64;
            chunk.clear();
        }
        Ok(())
    }
}
