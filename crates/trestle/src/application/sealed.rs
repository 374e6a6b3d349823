//! With `[update]`, a root is *sealed*: a hash tree follows its image, and the guest's initramfs has
//! the tree's top hash.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::Result;
use service_manifest::Verity;
use system_plan::System;
use system_plan::system::Application;
use walkdir::WalkDir;

use crate::host::cache::{Cache, key};
use crate::host::files::replace;
use crate::run::state::{read_json, write_json};
use crate::status::Step;

#[derive(Clone)]
pub struct Sealed {
    pub image: PathBuf,
    pub verity: Verity,
}

/// What decides an application's image, beside the contents of its source.
fn recipe(application: &Application) -> Result<String> {
    let source = application.source.get_ref().canonicalize()?;
    let has_command = application.container.as_ref().map(|it| !it.process.command.is_empty());
    Ok(format!("{} {has_command:?} {source:?}", env!("CARGO_PKG_VERSION")))
}

/// It changes with anything in the source, even an owner or a mode, and is quick to take.
pub fn fingerprint(application: &Application) -> Result<String> {
    let mut facts = vec![recipe(application)?];
    for entry in WalkDir::new(application.source.get_ref().canonicalize()?).sort_by_file_name() {
        let found = entry?.metadata()?;
        facts.push(format!("{:?}", (found.ino(), found.len(), found.ctime(), found.ctime_nsec())));
    }
    Ok(key("source", facts))
}

impl Sealed {
    /// The cache keeps the latest image of each source.
    pub fn get(cache: &Cache, system: &System, application: &Application) -> Result<Self> {
        let sealed = Self::find_or_make(cache, application);
        Ok(sealed.map_err(|error| system.error_in(application, format_args!("{error:#}")))?)
    }

    fn find_or_make(cache: &Cache, application: &Application) -> Result<Self> {
        let (folder, _lock) = cache.workshop(&key("root", [recipe(application)?]))?;
        let (image, record) = (folder.join("image"), folder.join("image.json"));
        let now = (fingerprint(application)?, std::env::var("SOURCE_DATE_EPOCH").ok());
        match read_json::<((String, Option<String>), Verity)>(&record)? {
            Some((before, verity)) if before == now => return Ok(Self { image, verity }),
            Some(_) => fs::remove_file(&record)?,
            None => {}
        }
        let source = application.source.get_ref().display();
        let (mut step, draft) =
            (Step::begin(format_args!("sealing {source}")), folder.join("draft"));
        super::write_image(application, &draft, &mut step)?;
        let file = File::options().read(true).write(true).open(&draft)?;
        let verity = slots::verity::seal(&file, file.metadata()?.len())?;
        replace(&image, |new| Ok(fs::rename(&draft, new)?))?;
        write_json(&record, &(now, &verity))?;
        Ok(Self { image, verity })
    }
}
