//! Finding the Microkit SDK, or downloading it as released.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use sha2::{Digest, Sha256};
use vm_config::pd::Invocations;

use super::cache::{Cache, key};
use super::process::{CommandOutcome, command};
use super::tools;
use crate::build::inputs::Input;
use crate::status::Step;

pub const VERSION: &str = "2.3.0";
pub const FOLDER: &str = "microkit-sdk-2.3.0";

/// A published archive.
pub struct Release {
    pub file_name: String,
    pub url: String,
    pub sha256: String,
}

impl Release {
    pub fn for_this_machine() -> Self {
        let (platform, sha256) = if cfg!(target_arch = "aarch64") {
            ("aarch64", "98a18bd5d90386c7a72a541083a8e1a3129ae83bf27d71c65759b36344718841")
        } else {
            ("x86-64", "e12e507f72c87cbf5c514df9e9b0c66103b42298852f44c045d5729ea3de4f89")
        };
        let file_name = format!("{FOLDER}-linux-{platform}.tar.gz");
        let official =
            format!("https://github.com/seL4/microkit/releases/download/{VERSION}/{file_name}");
        let url = std::env::var("MICROKIT_SDK_URL").unwrap_or(official);
        Self { file_name, url, sha256: sha256.into() }
    }

    /// Unpacks it into the cache, from a copy that the user has put there or else from its URL.
    pub fn install(&self, cache: &Cache) -> Result<PathBuf> {
        let by_hand = cache.root().join(&self.file_name);
        let installed = cache.entry(FOLDER, |folder| {
            let download = tempfile::NamedTempFile::new_in(folder)?;
            let archive =
                if by_hand.exists() { &by_hand } else { self.download(cache, download.path())? };
            let mut hash = Sha256::new();
            std::io::copy(&mut File::open(archive)?, &mut hash)?;
            let hash = format!("{:x}", hash.finalize());
            ensure!(hash == self.sha256, "the archive's SHA-256 is {hash}, not {}", self.sha256);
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
        let place = cache.root().join(&self.file_name);
        format!(
            "Get {}\nand save it as {}, or set MICROKIT_SDK to an unpacked SDK.",
            self.url,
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

#[derive(Clone, Debug)]
pub struct Sdk(PathBuf);

impl Sdk {
    /// The SDK that is on this machine already, if any.
    pub fn find(cache: &Cache) -> Option<Result<Self>> {
        let named = std::env::var_os("MICROKIT_SDK").filter(|folder| !folder.is_empty());
        let cached = || Some(cache.root().join(FOLDER)).filter(|folder| folder.exists());
        named.map(PathBuf::from).or_else(cached).map(Self::at)
    }

    pub fn get(cache: &Cache) -> Result<Self> {
        Self::find(cache).unwrap_or_else(|| Self::at(Release::for_this_machine().install(cache)?))
    }

    pub fn at(folder: PathBuf) -> Result<Self> {
        let version = fs::read_to_string(folder.join("VERSION"))
            .with_context(|| format!("{} is not a Microkit SDK", folder.display()))?;
        let version = version.trim();
        ensure!(version == VERSION, "{} is Microkit {version}, not {VERSION}", folder.display());
        Ok(Self(folder.canonicalize()?))
    }

    pub fn folder(&self) -> &Path {
        &self.0
    }

    pub fn tool(&self) -> std::process::Command {
        let mut tool = command(self.0.join("bin/microkit"));
        tool.env("MICROKIT_SDK", &self.0);
        tool
    }

    /// The part of it that a build uses. Its version ends in a hash of that.
    pub fn input(&self, board: &str, config: &str) -> Result<Input> {
        let programs =
            walkdir::WalkDir::new(self.0.join(format!("board/{board}/{config}/elf"))).min_depth(1);
        let programs =
            programs.sort_by_file_name().into_iter().map(|file| Ok(fs::read(file?.path())?));
        let version = key(VERSION, programs.collect::<Result<Vec<_>>>()?);
        let licences = "GPL-2.0-only for seL4; BSD-2-Clause";
        Ok(Input::new([
            &format!("microkit-sdk/{board}/{config}"),
            &version,
            licences,
            "https://github.com/seL4/microkit",
        ]))
    }

    pub fn invocations(&self, board: &str, config: &str) -> Result<Invocations> {
        let file = self.0.join("board").join(board).join(config).join("invocations_all.json");
        let json = fs::read(file).with_context(|| {
            format!("the SDK in {} has no {config} kernel for {board}", self.0.display())
        })?;
        Ok(serde_json::from_slice(&json)?)
    }
}
