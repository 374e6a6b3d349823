//! Moving a qcow2 image's data to a raw file, with qemu-img.

use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::json;
use volumes::{Successor, Volume};

use super::free_range;
use crate::change::Change;

/// The status of `qemu-img check` for an image that wastes room, and is sound.
const ONLY_LEAKS: i32 = 3;

/// A line of `qemu-img map`.
#[derive(Clone, Copy, Deserialize)]
struct Extent {
    start: u64,
    length: u64,
    data: bool,
    /// In the qcow2 file. Compressed data has none.
    offset: Option<u64>,
}

impl Change<'_> {
    pub(super) fn move_qcow2(&mut self, old: &Volume, mut successor: Successor) -> Result<()> {
        let (source, target) = (self.store.path(&old.file), self.store.path(&successor.file));
        let image = File::options().read(true).write(true).open(&source)?;
        volumes::qcow2::disk_size(&image)?;
        let start = format!("--start-offset={}", successor.moved);
        let map = qemu_img(&["map", "--output=json", &start, &qcow2(&source, None)])?;
        let mut extents: Vec<Extent> = serde_json::from_slice(&map)?;
        extents.retain(|extent| extent.data && extent.length > 0);
        extents.reverse();

        while let batch = next_batch(&mut extents, self.batch_bytes()?)
            && let Some((first, last)) = batch.first().zip(batch.last())
        {
            let range = first.start..last.start + last.length;
            let to = part(&range, json!({ "driver": "file", "filename": target }));
            let from = qcow2(&source, Some(&range));
            qemu_img(&["convert", "-n", "--target-is-zero", "-t", "none", &from, &to])?;
            File::open(&target)?.sync_all()?;
            successor.moved = range.end;
            self.volume(&old.id)?.successor = Some(successor.clone());
            self.commit()?;
            for (offset, len) in batch.iter().filter_map(|it| Some((it.offset?, it.length))) {
                free_range(&image, offset, len)?;
            }
        }
        Ok(())
    }
}

/// Fails if the image could not be converted. An attachment is refused for that, and not broken.
pub fn check_qcow2(path: &Path) -> Result<()> {
    volumes::qcow2::disk_size(&File::open(path)?)?;
    qemu_img(&["check", &qcow2(path, None)]).map(drop)
}

/// Takes up to `room` bytes from the end of `extents`, which is the start of the disk.
fn next_batch(extents: &mut Vec<Extent>, mut room: u64) -> Vec<Extent> {
    let mut batch = Vec::new();
    while room > 0
        && let Some(extent) = extents.pop()
    {
        let length = extent.length.min(room);
        batch.push(Extent { length, ..extent });
        room -= length;
        if length < extent.length {
            let (start, offset) = (extent.start + length, extent.offset.map(|it| it + length));
            extents.push(Extent { start, offset, length: extent.length - length, ..extent });
        }
    }
    batch
}

/// As JSON, so that no character of a path means anything, and no format is guessed.
fn qcow2(path: &Path, range: Option<&Range<u64>>) -> String {
    let file = json!({ "driver": "file", "filename": path });
    let image = json!({ "driver": "qcow2", "file": file });
    range.map_or_else(|| format!("json:{image}"), |range| part(range, image.clone()))
}

fn part(range: &Range<u64>, whole: serde_json::Value) -> String {
    let size = range.end - range.start;
    format!(
        "json:{}",
        json!({ "driver": "raw", "offset": range.start, "size": size, "file": whole })
    )
}

fn qemu_img(arguments: &[&str]) -> Result<Vec<u8>> {
    let output = Command::new("qemu-img").args(arguments).output();
    let output =
        output.ok().context("converting it takes qemu-utils in the service VM's `packages`")?;
    let has_succeeded = matches!(output.status.code(), Some(0 | ONLY_LEAKS));
    ensure!(has_succeeded, "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(output.stdout)
}
