//! The board itself, as its caretaker sees it.

mod bundles;
mod duties;
mod logs;
mod status;
mod time;
mod updates;

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result};
pub use bundles::Bundles;
use post::{Access, Notice, Post, flag};
use serde::de::DeserializeOwned;
use service_manifest::{CARETAKER_MANIFEST, Caretaker, DATA_DIRECTORY, RUN_DIRECTORY};
use slots::{UPDATER_MANIFEST, Updater};

const POLL_PAUSE: Duration = Duration::from_millis(200);
/// What is on trial has to stay ready this long, as one that crashes at once has not come up.
const STEADY: Duration = Duration::from_secs(10);

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the running version, the other system slot's, and why the board last restarted
    Status,
    /// Shut the guests down, then the service VMs, and reset the board
    Reboot,
    /// The same, but switch the board off
    Poweroff,
    /// Init runs this once, before any device is served
    #[command(hide = true)]
    Begin,
    /// Init keeps this running
    #[command(hide = true)]
    Attend,
}

pub struct Board {
    manifest: Caretaker,
    /// With `[update]`.
    updater: Option<Updater>,
    post: Post,
    /// One for each VM.
    notices: Vec<&'static Notice>,
}

/// None if there is no such file.
fn read_json<T: DeserializeOwned>(file: impl AsRef<Path>) -> Result<Option<T>> {
    let file = file.as_ref();
    let read = || anyhow::Ok(serde_json::from_slice(&fs::read(file)?)?);
    file.exists().then(read).transpose().with_context(|| file.display().to_string())
}

/// A file of the caretaker's own, on the data disk.
fn lasting(name: &str) -> PathBuf {
    Path::new(DATA_DIRECTORY).join("board").join(name)
}

fn make_folder_of(file: &Path) -> Result<()> {
    Ok(fs::create_dir_all(file.parent().unwrap_or(file))?)
}

/// One that goes when this VM restarts.
fn passing(name: &str) -> Result<PathBuf> {
    let file = Path::new(RUN_DIRECTORY).join("board").join(name);
    make_folder_of(&file).map(|()| file)
}

fn lock(name: &str) -> Result<File> {
    let file = File::create(passing(&format!("{name}.lock"))?)?;
    file.lock()?;
    Ok(file)
}

fn rename_lastingly(from: &Path, to: &Path) -> Result<()> {
    fs::rename(from, to)?;
    Ok(File::open(to.parent().unwrap_or(to))?.sync_all()?)
}

fn replace(file: &Path, contents: &[u8]) -> Result<()> {
    make_folder_of(file)?;
    let draft = file.with_added_extension("new");
    let mut written = File::create(&draft)?;
    written.write_all(contents).and_then(|()| written.sync_all())?;
    rename_lastingly(&draft, file)
}

impl Board {
    /// None unless this service VM is the caretaker.
    pub fn find() -> Result<Option<Self>> {
        let Some(manifest) = read_json::<Caretaker>(CARETAKER_MANIFEST)? else { return Ok(None) };
        let addresses = (0..).map(|vm| manifest.notices + vm * Notice::SIZE);
        let notices = addresses.take(manifest.takes_identity.len());
        Ok(Some(Self {
            notices: notices.map(|it| post::map(it, Access::Write)).collect::<Result<_>>()?,
            post: Post::map(manifest.post)?,
            updater: read_json(UPDATER_MANIFEST)?,
            manifest,
        }))
    }

    pub fn open() -> Result<Self> {
        Self::find()?.context(
            "this needs [update] in the system file, or else `controls_board = true`, \
             and is for the service VM that has `storage`",
        )
    }

    pub fn run(self, command: Command, as_json: bool) -> Result<()> {
        match command {
            Command::Status => return self.show(as_json),
            Command::Reboot => self.stop(flag::REBOOT),
            Command::Poweroff => self.stop(flag::POWER_OFF),
            Command::Begin => self.begin(),
            Command::Attend => return self.attend(),
        }
        Ok(())
    }

    fn is_stopping(&self) -> bool {
        self.post.has(post::status::STOPPING)
    }

    fn stop(&self, request: u32) {
        self.post.say(request);
        while !self.is_stopping() {
            sleep(POLL_PAUSE);
        }
    }

    /// What the caretaker last posted of its clock. None until it has begun.
    fn epoch(&self) -> Option<i64> {
        self.notices[self.manifest.own_index].epoch()
    }
}
