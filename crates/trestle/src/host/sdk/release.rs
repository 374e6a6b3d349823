//! Downloading the default Microkit SDK, as released.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use sha2::{Digest, Sha256};

use super::{FOLDER, VERSION};
use crate::host::cache::Cache;
use crate::host::process::{CommandOutcome, command};
use crate::host::tools;
use crate::status::Step;

/// A published archive.
pub struct Release {
    pub file_name: String,
    pub url: String,
    /// Without one, the user has to check and unpack the archive.
    pub sha256: Option<String>,
}

impl Release {
    pub fn for_this_machine() -> Self {
        let (platform, sha256) = if cfg!(target_arch = "aarch64") {
            ("aarch64", None)
        } else {
            ("x86-64", Some("10bc305713965a01e52b6c7567cea4952b0cc4dde4befa2e6e72b8dce2715f6b"))
        };
        let file_name = format!("{FOLDER}-linux-{platform}.tar.gz");
        let official =
            format!("https://github.com/seL4/microkit/releases/download/{VERSION}/{file_name}");
        let url = std::env::var("MICROKIT_SDK_URL").unwrap_or(official);
        Self { file_name, url, sha256: sha256.map(String::from) }
    }

    /// Unpacks it into the cache, from a copy that the user has put there or else from its URL.
    pub fn install(&self, cache: &Cache) -> Result<PathBuf> {
        let by_hand = cache.root().join(&self.file_name);
        let installed = cache.entry(FOLDER, |folder| {
            let expected =
                self.sha256.as_ref().context("Trestle has no SHA-256 for this archive")?;
            let download = tempfile::NamedTempFile::new_in(folder)?;
            let archive =
                if by_hand.exists() { &by_hand } else { self.download(cache, download.path())? };
            let mut hash = Sha256::new();
            std::io::copy(&mut File::open(archive)?, &mut hash)?;
            let hash = format!("{:x}", hash.finalize());
            ensure!(hash == *expected, "the archive's SHA-256 is {hash}, not {expected}");
            let mut tar = command("tar");
            tar.args(["--extract", "--gzip", "--no-same-owner", "--strip-components=1", "--file"]);
            tar.arg(archive).current_dir(folder).read().map(drop)
        });
        installed.map_err(|error| {
            anyhow!(
                "the Microkit SDK {VERSION} could not be had: {error:#}\n{}",
                self.instructions(cache)
            )
        })
    }

    pub fn instructions(&self, cache: &Cache) -> String {
        let (action, name) = match self.sha256 {
            Some(_) => ("save it as", self.file_name.as_str()),
            None => ("unpack it, once you have checked its signature, as", FOLDER),
        };
        let (url, place) = (&self.url, cache.root().join(name));
        format!(
            "Get {url}\nand {action} {}, or set MICROKIT_SDK to an unpacked SDK.",
            place.display()
        )
    }

    fn download<'a>(&self, cache: &Cache, target: &'a Path) -> Result<&'a Path> {
        tools::install(cache, &[tools::DOWNLOAD_TOOLS])?;
        let _step = Step::begin(format_args!("downloading the Microkit SDK {VERSION}"));
        let mut curl = command("curl");
        curl.args(["--fail", "--location", "--silent", "--show-error", "--connect-timeout", "20"]);
        curl.args(["--speed-limit", "1", "--speed-time", "60", "--output"]).arg(target);
        curl.arg("--url").arg(&self.url).read().map(|_| target)
    }
}
