//! The entries of a tar archive.
//!
//! The tar crate parses the headers. Its own reader would split a pax record at a newline, which a
//! file's capabilities can have, and would read a record of any length into memory.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, BufRead, Read};
use std::ops::Range;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use tar::{EntryType, GnuExtSparseHeader, GnuSparseHeader, Header};

use crate::storage::ext4::{Attribute, Properties, Time};

const BLOCK: u64 = 512;
const LONGEST_EXTENSION: u64 = 1 << 20;
const MOST_PIECES: usize = 1 << 20;
const ATTRIBUTE_KEY: &[u8] = b"SCHILY.xattr.";

pub struct Entry {
    pub path: PathBuf,
    pub kind: EntryType,
    /// What a link of either kind leads to.
    pub target: PathBuf,
    pub properties: Properties,
    pub attributes: Vec<Attribute>,
    pub len: u64,
    /// Where in the file the bytes go that follow in the archive.
    pub pieces: Vec<Range<u64>>,
}

pub struct Entries<R> {
    archive: R,
    /// What follows the last entry's data.
    padding: u64,
    /// The archive has had its mark for the end. Some tools leave that out of a layer.
    pub has_end: bool,
}

#[derive(Default)]
struct Records(BTreeMap<Vec<u8>, Vec<u8>>);

impl<R: BufRead> Entries<R> {
    pub fn new(archive: R) -> Self {
        Self { archive, padding: 0, has_end: false }
    }

    /// The caller must take all of one entry's pieces from here before it asks for the next.
    pub fn data(&mut self) -> &mut R {
        &mut self.archive
    }

    pub fn next(&mut self) -> Result<Option<Entry>> {
        let mut records = Records::default();
        loop {
            let Some(header) = self.header()? else { return Ok(None) };
            let key: &[u8] = match header.entry_type() {
                EntryType::GNULongName => b"path",
                EntryType::GNULongLink => b"linkpath",
                EntryType::XHeader => {
                    records.parse(&self.extension(&header)?).context("a pax record is damaged")?;
                    continue;
                }
                EntryType::XGlobalHeader => {
                    self.extension(&header)?;
                    continue;
                }
                _ => return self.entry(&header, &records).map(Some),
            };
            let mut name = self.extension(&header)?;
            name.pop_if(|last| *last == 0);
            records.0.insert(key.into(), name);
        }
    }

    fn header(&mut self) -> Result<Option<Header>> {
        io::copy(
            &mut self.archive.by_ref().take(std::mem::take(&mut self.padding)),
            &mut io::sink(),
        )?;
        if self.archive.fill_buf().context("it is damaged")?.is_empty() {
            return Ok(None);
        }
        let mut header = Header::new_old();
        self.archive
            .read_exact(header.as_mut_bytes())
            .context("it is cut short, or is no tar archive")?;
        if header.as_bytes().iter().all(|byte| *byte == 0) {
            self.has_end = true;
            return Ok(None);
        }
        let mut expected = header.clone();
        expected.set_cksum();
        ensure!(
            header.cksum().ok() == expected.cksum().ok(),
            "it is damaged, or is no tar archive"
        );
        Ok(Some(header))
    }

    fn extension(&mut self, header: &Header) -> Result<Vec<u8>> {
        let len = header.entry_size()?;
        ensure!(len <= LONGEST_EXTENSION, "an entry has a header of over 1 MiB");
        let mut bytes = vec![0; len.try_into()?];
        self.archive.read_exact(&mut bytes).context("it is cut short")?;
        self.padding = len.next_multiple_of(BLOCK) - len;
        Ok(bytes)
    }

    fn entry(&mut self, header: &Header, records: &Records) -> Result<Entry> {
        let path = |key, field: &[u8]| {
            PathBuf::from(OsString::from_vec(records.get(key).unwrap_or(field).into()))
        };
        let kind = header.entry_type();
        let is_device = kind.is_character_special() || kind.is_block_special();
        let device = || {
            io::Result::Ok((
                header.device_major()?.unwrap_or(0),
                header.device_minor()?.unwrap_or(0),
            ))
        };
        let properties = Properties {
            permissions: (header.mode()? & 0o7777).try_into()?,
            user: records.number("uid", || header.uid())?.try_into()?,
            group: records.number("gid", || header.gid())?.try_into()?,
            modified: records.time(header)?,
            device: if is_device { device()? } else { (0, 0) },
        };
        let has_data = kind.is_file() || kind.is_contiguous() || kind.is_gnu_sparse();
        let stored = if has_data { records.number("size", || header.entry_size())? } else { 0 };
        let (len, pieces) = self.layout(header, records, stored)?;
        let is_in_order = pieces.windows(2).all(|pair| pair[0].end <= pair[1].start);
        ensure!(
            is_in_order && pieces.last().is_none_or(|it| it.end <= len),
            "a file's holes are damaged"
        );
        self.padding = stored.wrapping_neg() % BLOCK;
        let name_key =
            if records.get("GNU.sparse.name").is_some() { "GNU.sparse.name" } else { "path" };
        Ok(Entry {
            path: path(name_key, &header.path_bytes()),
            kind: if has_data { EntryType::Regular } else { kind },
            target: path("linkpath", &header.link_name_bytes().unwrap_or_default()),
            properties,
            attributes: records.attributes(),
            len,
            pieces,
        })
    }

    /// A file's length and its pieces.
    fn layout(
        &mut self,
        header: &Header,
        records: &Records,
        stored: u64,
    ) -> Result<(u64, Vec<Range<u64>>)> {
        if let Some(gnu) = header.as_gnu().filter(|_| header.entry_type().is_gnu_sparse()) {
            let (mut pieces, mut has_more) = (gnu_pieces(&gnu.sparse)?, gnu.is_extended());
            while has_more && pieces.len() < MOST_PIECES {
                let mut more = GnuExtSparseHeader::new();
                self.archive.read_exact(more.as_mut_bytes())?;
                pieces.extend(gnu_pieces(more.sparse())?);
                has_more = more.is_extended();
            }
            Ok((gnu.real_size()?, pieces))
        } else if records.get("GNU.sparse.major") == Some(b"1") {
            Ok((records.number("GNU.sparse.realsize", || Ok(0))?, self.pax_pieces()?))
        } else if records.get("GNU.sparse.numblocks").is_some() {
            bail!("it has holes in an old format; make it without `--sparse`")
        } else {
            Ok((stored, std::iter::once(0..stored).collect()))
        }
    }

    /// Their count and then their places and lengths come before the data, a number on each line.
    fn pax_pieces(&mut self) -> Result<Vec<Range<u64>>> {
        let mut map_len = 0;
        let mut number = || -> Result<u64> {
            let mut line = String::new();
            map_len += self.archive.by_ref().take(32).read_line(&mut line)? as u64;
            line.trim_end().parse().context("a file's holes are damaged")
        };
        let count = number()?;
        ensure!(count <= MOST_PIECES as u64, "a file has too many holes");
        let pieces = (0..count).map(|_| Ok(piece(number()?, number()?))).collect::<Result<_>>()?;
        io::copy(&mut self.archive.by_ref().take(map_len.wrapping_neg() % BLOCK), &mut io::sink())?;
        Ok(pieces)
    }
}

fn piece(start: u64, len: u64) -> Range<u64> {
    start..start.saturating_add(len)
}

fn gnu_pieces(all: &[GnuSparseHeader]) -> Result<Vec<Range<u64>>> {
    all.iter().filter(|it| !it.is_empty()).map(|it| Ok(piece(it.offset()?, it.length()?))).collect()
}

impl Records {
    /// Each is `LENGTH KEY=VALUE` and a newline, where the length counts all of that.
    fn parse(&mut self, mut bytes: &[u8]) -> Option<()> {
        while !bytes.is_empty() {
            let space = bytes.iter().position(|byte| *byte == b' ')?;
            let len = str::from_utf8(&bytes[..space]).ok()?.parse().ok()?;
            let (record, rest) = bytes.split_at_checked(len)?;
            let mut parts =
                record.get(space + 1..)?.strip_suffix(b"\n")?.splitn(2, |it| *it == b'=');
            self.0.insert(parts.next()?.into(), parts.next()?.into());
            bytes = rest;
        }
        Some(())
    }

    fn get(&self, key: &str) -> Option<&[u8]> {
        self.0.get(key.as_bytes()).map(Vec::as_slice)
    }

    fn number(&self, key: &str, field: impl FnOnce() -> io::Result<u64>) -> Result<u64> {
        Ok(match self.get(key) {
            Some(text) => str::from_utf8(text)?.parse()?,
            None => field()?,
        })
    }

    fn time(&self, header: &Header) -> Result<Time> {
        let Some(text) = self.get("mtime").map(str::from_utf8).transpose()? else {
            return Ok(Time { seconds: header.mtime()?.cast_signed(), nanoseconds: 0 });
        };
        let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
        Ok(Time { seconds: seconds.parse()?, nanoseconds: format!("{fraction:0<9.9}").parse()? })
    }

    /// Without overlayfs's own, which would be orders to the guest's.
    fn attributes(&self) -> Vec<Attribute> {
        let all = self.0.iter().filter_map(|(key, value)| {
            Some(Attribute { name: key.strip_prefix(ATTRIBUTE_KEY)?.into(), value: value.clone() })
        });
        all.filter(|it| !it.name.starts_with(b"trusted.overlay.")).collect()
    }
}
