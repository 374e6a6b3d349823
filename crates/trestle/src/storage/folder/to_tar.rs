//! Writing exported files into a pax archive, with GNU tar's records for attributes and holes.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::Result;
use tar::{EntryType, Header};

use super::item::{Body, Item};
use crate::storage::ext4::{FileKind, Time, View};

const TAR_BLOCK: usize = 512;
/// What a header's octal fields can hold. More goes into a record.
const LARGEST_ID: u64 = (1 << 21) - 1;
const LARGEST_NUMBER: u64 = (1 << 33) - 1;

pub struct TarWriter {
    file: BufWriter<File>,
    has_left_out_sockets: bool,
}

impl TarWriter {
    /// Only its owner can read it, as it has the guest's private files too.
    pub fn create(path: &Path) -> Result<Self> {
        let file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
        Ok(Self { file: BufWriter::with_capacity(1 << 20, file), has_left_out_sockets: false })
    }

    pub fn add(&mut self, item: &Item) -> Result<()> {
        let Some(kind) = entry_type(item) else {
            self.has_left_out_sockets = true;
            return Ok(());
        };
        let mut entry = Entry::of(item, kind)?;
        let mut path = Path::new(".").join(&item.path);
        let (mut map, mut parts) = (Vec::new(), Vec::new());
        if let Body::File(content) = &item.body {
            let ranges = content.stored_ranges().into_iter();
            parts = ranges
                .map(|it| content.part(it.start, it.end - it.start))
                .collect::<Result<_>>()?;
            if parts.iter().map(View::len).sum::<u64>() < content.len() {
                map = entry.describe_holes(&path, content);
                // A reader that knows no holes must not take the map for the file.
                path = path
                    .with_file_name("GNUSparseFile.0")
                    .join(path.file_name().unwrap_or_default());
            }
        }
        let len = map.len() as u64 + parts.iter().map(View::len).sum::<u64>();
        entry.set_path(&path, map.is_empty());
        let header_len = entry.records.unless_at_most(LARGEST_NUMBER, "size", len);
        entry.header.set_size(header_len);
        self.write_head(entry)?;
        self.file.write_all(&map)?;
        for part in parts {
            io::copy(&mut part.reader(), &mut self.file)?;
        }
        self.pad(len)
    }

    fn write_head(&mut self, Entry { mut header, records }: Entry) -> Result<()> {
        if !records.0.is_empty() {
            let mut extension = Header::new_ustar();
            extension.set_path("PaxHeader")?;
            extension.set_entry_type(EntryType::XHeader);
            extension.set_size(records.0.len() as u64);
            extension.set_cksum();
            self.file.write_all(extension.as_bytes())?;
            self.file.write_all(&records.0)?;
            self.pad(records.0.len() as u64)?;
        }
        header.set_cksum();
        Ok(self.file.write_all(header.as_bytes())?)
    }

    fn pad(&mut self, len: u64) -> Result<()> {
        let padding = len.next_multiple_of(TAR_BLOCK as u64) - len;
        Ok(self.file.write_all(&[0; TAR_BLOCK][..padding.try_into()?])?)
    }

    /// `publish` moves the file into place. Returns a line about what was not kept.
    pub fn finish(mut self, publish: impl FnOnce() -> Result<()>) -> Result<Option<String>> {
        self.file.write_all(&[0; 2 * TAR_BLOCK])?;
        self.file.into_inner()?.sync_all()?;
        publish()?;
        Ok(self.has_left_out_sockets.then(|| "not kept: sockets, which no tar can hold".into()))
    }
}

fn entry_type(item: &Item) -> Option<EntryType> {
    Some(match item.kind {
        FileKind::Socket => return None,
        _ if matches!(item.body, Body::HardLink(_)) => EntryType::Link,
        FileKind::File => EntryType::Regular,
        FileKind::Folder => EntryType::Directory,
        FileKind::Link => EntryType::Symlink,
        FileKind::Fifo => EntryType::Fifo,
        FileKind::CharacterDevice => EntryType::Char,
        FileKind::BlockDevice => EntryType::Block,
    })
}

struct Entry {
    header: Header,
    records: Records,
}

impl Entry {
    /// With neither path nor size.
    fn of(Item { body, properties, attributes, .. }: &Item, kind: EntryType) -> Result<Self> {
        let (mut header, mut records) = (Header::new_ustar(), Records(Vec::new()));
        header.set_entry_type(kind);
        header.set_mode(properties.permissions.into());
        header.set_uid(records.unless_at_most(LARGEST_ID, "uid", properties.user.into()));
        header.set_gid(records.unless_at_most(LARGEST_ID, "gid", properties.group.into()));
        header.set_device_major(properties.device.0)?;
        header.set_device_minor(properties.device.1)?;
        let seconds =
            u64::try_from(properties.modified.seconds).ok().filter(|it| *it <= LARGEST_NUMBER);
        header.set_mtime(seconds.unwrap_or(0));
        if seconds.is_none() || properties.modified.nanoseconds != 0 {
            records.add_text("mtime", decimal(properties.modified));
        }
        let link_field = &mut header.as_old_mut().linkname;
        match body {
            Body::Link(target) => records.fill(link_field, "linkpath", target),
            Body::HardLink(first) => {
                records.fill(link_field, "linkpath", &Path::new(".").join(first))
            }
            _ => {}
        }
        for attribute in attributes {
            let mut key = b"SCHILY.xattr.".to_vec();
            for byte in &attribute.name {
                match byte {
                    b'%' | b'=' => write!(key, "%{byte:02X}")?,
                    _ => key.push(*byte),
                }
            }
            records.add(&key, &attribute.value);
        }
        Ok(Self { header, records })
    }

    fn set_path(&mut self, path: &Path, is_real: bool) {
        let field = &mut self.header.as_old_mut().name;
        // A record of a made-up path would compete with that of the real one.
        let records = if is_real { &mut self.records } else { &mut Records(Vec::new()) };
        records.fill(field, "path", path);
    }

    /// Returns the map that goes before the data, in GNU tar's sparse format 1.0.
    fn describe_holes(&mut self, path: &Path, content: &View) -> Vec<u8> {
        self.records.add_text("GNU.sparse.major", 1);
        self.records.add_text("GNU.sparse.minor", 0);
        self.records.add(b"GNU.sparse.name", path.as_os_str().as_bytes());
        self.records.add_text("GNU.sparse.realsize", content.len());
        let mut ranges = content.stored_ranges();
        ranges.push(content.len()..content.len());
        let lines =
            ranges.iter().map(|range| format!("{}\n{}\n", range.start, range.end - range.start));
        let mut map = format!("{}\n{}", ranges.len(), String::from_iter(lines)).into_bytes();
        map.resize(map.len().next_multiple_of(TAR_BLOCK), 0);
        map
    }
}

/// The tar crate's own take only UTF-8 for a key, and an attribute's name can be any bytes.
struct Records(Vec<u8>);

impl Records {
    fn add(&mut self, key: &[u8], value: &[u8]) {
        let rest = [b" ", key, b"=", value, b"\n"].concat();
        // The length counts its own digits.
        let with_digits_of = |len: usize| rest.len() + len.to_string().len();
        self.0.extend_from_slice(with_digits_of(with_digits_of(rest.len())).to_string().as_bytes());
        self.0.extend_from_slice(&rest);
    }

    fn add_text(&mut self, key: &str, value: impl Display) {
        self.add(key.as_bytes(), value.to_string().as_bytes());
    }

    /// Returns what goes into the header.
    fn unless_at_most(&mut self, largest: u64, key: &str, number: u64) -> u64 {
        if number > largest {
            self.add_text(key, number);
        }
        number.min(largest)
    }

    /// Puts as much as fits into a header's field, and all into a record if that is more.
    fn fill(&mut self, field: &mut [u8], key: &str, path: &Path) {
        let path = path.as_os_str().as_bytes();
        let len = path.len().min(field.len());
        field[..len].copy_from_slice(&path[..len]);
        if len < path.len() {
            self.add(key.as_bytes(), path);
        }
    }
}

fn decimal(time: Time) -> String {
    const BILLION: i128 = 1_000_000_000;
    let all = i128::from(time.seconds) * BILLION + i128::from(time.nanoseconds);
    format!("{}{}.{:09}", if all < 0 { "-" } else { "" }, all.abs() / BILLION, all.abs() % BILLION)
}
