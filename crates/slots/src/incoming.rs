//! Reading an update file as it arrives, and refusing one that is not for this board, or not whole.

use std::fs::File;
use std::io::{self, BufRead, Read};

use anyhow::{Context, Result, bail, ensure};
use flate2::bufread::ZlibDecoder;
use service_manifest::Verity;
use sha2::{Digest, Sha256};

use crate::{Header, Updater, keys, verity};

const DAMAGED: &str = "it is damaged: its contents are not those that were signed";

/// Its header is signed. The caller takes its image, and then its roots.
pub struct Incoming<R> {
    pub header: Header,
    source: R,
}

impl<R: BufRead> Incoming<R> {
    pub fn open(mut source: R, running: &Updater) -> Result<Self> {
        let header = Header::read(&mut source)?;
        header.verify(&keys::public(running.public_key.as_bytes())?)?;
        let (theirs, ours) = (&header.manifest.target, &running.target);
        let (wanted, board) = (&theirs.board, &ours.board);
        ensure!(wanted == board, "it is for {wanted}, and this is {board}");
        if let Some(line) = theirs.firmware.iter().find(|line| !ours.firmware.contains(line)) {
            bail!("it needs `{line}` in the firmware's configuration, which no update changes");
        }
        let (new, confirmed) = (header.manifest.version, running.version);
        ensure!(
            new >= confirmed,
            "it is version {new}, and the board has confirmed version {confirmed}"
        );
        Ok(Self { header, source })
    }

    /// It fails in place of its end, unless all of it is what was signed.
    pub fn image(&mut self) -> impl Read {
        let manifest = &self.header.manifest;
        let source = self.source.by_ref().take(manifest.image_bytes);
        Image { source, hash: Sha256::new(), signed: &manifest.image_sha256 }
    }

    /// `save` copies a root to a file. `keep` is given that once it has been checked.
    pub fn take_roots<F: AsRef<File>>(
        &mut self,
        mut save: impl FnMut(&str, &mut dyn Read) -> Result<F>,
        mut keep: impl FnMut(&Verity, F) -> Result<()>,
    ) -> Result<()> {
        for (guest, signed) in &self.header.manifest.roots {
            let len = verity::sealed_len(signed.data_bytes);
            let mut root = Root(ZlibDecoder::new(&mut self.source).take(len + 1));
            let saved = save(guest, &mut root)?;
            let file = saved.as_ref();
            ensure!(file.metadata()?.len() == len, "the root of {guest} is damaged or cut short");
            let found = verity::seal(file, signed.data_bytes).context("cannot check a root")?;
            ensure!(found == *signed, DAMAGED);
            keep(signed, saved)?;
        }
        ensure!(self.source.fill_buf()?.is_empty(), "it is damaged: it goes on past its end");
        Ok(())
    }
}

struct Image<'a, R> {
    source: io::Take<R>,
    hash: Sha256,
    signed: &'a str,
}

impl<R: Read> Read for Image<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.source.read(buffer)?;
        self.hash.update(&buffer[..len]);
        match self.source.limit() {
            _ if len != 0 || buffer.is_empty() => Ok(len),
            0 if format!("{:x}", self.hash.clone().finalize()) == self.signed => Ok(0),
            0 => Err(io::Error::other(DAMAGED)),
            _ => Err(io::Error::other("it is cut short")),
        }
    }
}

/// Puts the decompressor's errors in a user's words.
struct Root<R>(R);

impl<R: Read> Read for Root<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).map_err(|_| io::Error::other("it is damaged or cut short in a root"))
    }
}
