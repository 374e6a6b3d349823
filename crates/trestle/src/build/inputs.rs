//! What goes into an image from outside the system's own folder.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::host::process::CommandOutcome;

/// The file in a cache entry that lists what it was made from.
const RECORD: &str = "inputs";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Input {
    pub name: String,
    pub version: String,
    pub licences: String,
    pub source: String,
}

impl Input {
    /// A Rust library is pinned by the lock file of the program that links it.
    const LIBRARY: &str = "crate:";

    pub fn new([name, version, licences, source]: [&str; 4]) -> Self {
        Self {
            name: name.into(),
            version: version.into(),
            licences: licences.into(),
            source: source.into(),
        }
    }

    pub fn needs_pin(&self) -> bool {
        !self.name.starts_with(Self::LIBRARY)
    }

    /// The compiler, whose standard library is in every program.
    pub fn rust(mut rustc: Command) -> Result<Self> {
        let version = rustc.arg("--version").read()?;
        let version = version.split(' ').nth(1).unwrap_or_default();
        Ok(Self::new([
            "rust",
            version,
            "MIT OR Apache-2.0; MIT for musl",
            "https://github.com/rust-lang/rust",
        ]))
    }

    /// All from crates.io that `cargo`'s packages link, given its arguments for them.
    pub fn libraries(cargo_tree: &mut Command) -> Result<Vec<Self>> {
        cargo_tree.args([
            "--locked",
            "--edges=normal,no-proc-macro",
            "--prefix=none",
            "--format={p}\t{l}\t",
        ]);
        let listing = cargo_tree.read()?;
        let library = |line: &str| {
            let mut fields = line.split('\t');
            // A package in a folder has its path after its version.
            let (name, version) =
                fields.next()?.split_once(" v").filter(|(_, rest)| !rest.contains(' '))?;
            Some(Self::new([
                &format!("{}{name}", Self::LIBRARY),
                version,
                fields.next()?,
                &format!("crates.io: {name} {version}"),
            ]))
        };
        Ok(listing.lines().filter_map(library).collect())
    }
}

/// One line for each, with tabs between its fields.
pub fn to_text<'a>(inputs: impl IntoIterator<Item = &'a Input>) -> String {
    let lines = inputs
        .into_iter()
        .map(|it| format!("{}\t{}\t{}\t{}\n", it.name, it.version, it.licences, it.source));
    lines.collect::<BTreeSet<_>>().into_iter().collect()
}

pub fn record(entry: &Path, inputs: &[Input]) -> Result<()> {
    Ok(fs::write(entry.join(RECORD), to_text(inputs))?)
}

pub fn recorded(entry: &Path) -> Result<Vec<Input>> {
    let input =
        |line: &str| Some(Input::new(line.split('\t').collect::<Vec<_>>().try_into().ok()?));
    Ok(fs::read_to_string(entry.join(RECORD))?.lines().filter_map(input).collect())
}
