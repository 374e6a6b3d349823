//! Giving one card an identity of its own.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use service_manifest::{IdentityFiles, NAME_FILE};
use slots::{Identity, Medium, Slot};
use system_plan::system::is_plain_name;
use vm_control::Notice;
use walkdir::WalkDir;

use crate::status::say;

const MOST_BYTES: usize = Notice::IDENTITY_BYTES;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("parts").required(true).multiple(true))]
pub struct Arguments {
    /// A card with system slots, its image, or the emulated board's .trestle/qemu-virt.slots
    card: PathBuf,
    /// A host name: letters, digits and hyphens
    #[arg(long, group = "parts", value_parser = read_name)]
    name: Option<String>,
    /// Give a VM this folder's contents, as /etc/identity
    #[arg(long, group = "parts", value_name = "VM:FOLDER", value_parser = split_files)]
    files: Vec<(String, PathBuf)>,
}

/// RFC 1123, 2.1.
fn read_name(name: &str) -> Result<String, &'static str> {
    let is_plain = name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '-');
    let is_name = is_plain && (1..64).contains(&name.len()) && name.trim_matches('-') == name;
    is_name.then(|| name.into()).ok_or("write up to 63 letters and digits, with any hyphens inside")
}

fn split_files(text: &str) -> Result<(String, PathBuf), &'static str> {
    let parts = text.split_once(':').filter(|(vm, _)| is_plain_name(vm.trim()));
    let (vm, folder) = parts.ok_or("write a VM's name and a folder, such as app:cards/17")?;
    Ok((vm.trim().into(), folder.into()))
}

/// A link gives the file that it leads to.
fn read_folder(folder: &Path) -> Result<IdentityFiles> {
    ensure!(folder.metadata()?.is_dir(), "it is not a folder");
    let (mut files, mut total) = (IdentityFiles::new(), 0);
    for entry in WalkDir::new(folder).follow_links(true) {
        let entry = entry?;
        let name = entry.path().strip_prefix(folder)?;
        let name = name.to_str().with_context(|| format!("the name {name:?} is not UTF-8"))?;
        ensure!(name != NAME_FILE, "`{NAME_FILE}` is kept for the card's name");
        if entry.file_type().is_dir() {
            continue;
        }
        ensure!(entry.file_type().is_file(), "{name} is not a regular file");
        total += entry.metadata()?.len() + name.len() as u64;
        ensure!(total <= MOST_BYTES as u64, "a VM can have {} KiB", MOST_BYTES >> 10);
        files.insert(name.into(), fs::read(entry.path()).context(name.to_owned())?);
    }
    Ok(files)
}

impl Arguments {
    pub fn run(self) -> Result<()> {
        let mut identity = Identity { name: self.name, ..Identity::default() };
        for (vm, folder) in self.files {
            let files = read_folder(&folder).with_context(|| folder.display().to_string())?;
            ensure!(identity.files.insert(vm.clone(), files).is_none(), "--files names {vm} twice");
            let fits = identity.part_for(&vm)?.len() <= MOST_BYTES;
            ensure!(fits, "{}: a VM can have {} KiB", folder.display(), MOST_BYTES >> 10);
        }
        let card = self.card.display();
        let medium = File::options().read(true).write(true).open(&self.card).map(Medium);
        let medium = medium.with_context(|| format!("cannot open {card}"))?;
        ensure!(
            Slot::ALL.iter().any(|&slot| medium.header(slot).is_ok()),
            "{card} has no system slots; name the whole card of a system with [update]"
        );
        medium.set_identity(&identity)?;
        say(format_args!("{card} has its identity, in place of any earlier one"));
        Ok(())
    }
}
