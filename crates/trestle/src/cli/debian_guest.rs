use std::path::PathBuf;

use anyhow::Result;

use crate::build::Builder;
use crate::debian_guest::{self, FILES};
use crate::host::cache::Cache;
use crate::status::say;

#[derive(clap::Args)]
pub struct Arguments {
    /// Where the files go; none is overwritten
    #[arg(default_value = "debian")]
    folder: PathBuf,
    /// A Debian package to install besides the base system
    #[arg(long, value_name = "NAME")]
    package: Vec<String>,
}

impl Arguments {
    pub fn run(self) -> Result<()> {
        debian_guest::check_folder(&self.folder)?;
        debian_guest::write(&Builder::new(Cache::open()?)?, &self.package, &self.folder)?;
        say(format_args!("wrote {} in {}", FILES.join(", "), self.folder.display()));
        say("root has no password, and so can log in only on the console or with an ssh key");
        Ok(())
    }
}
