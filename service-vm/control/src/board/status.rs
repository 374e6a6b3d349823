//! `trestlectl board status`.

use std::fs;
use std::io::{Write, stdout};
use std::path::Path;

use anyhow::Result;
use post::status::ON_TRIAL;
use serde_json::json;
use service_manifest::{IDENTITY_DIRECTORY, NAME_FILE};

use super::Board;
use super::logs::Start;

impl Board {
    /// The version in the slot that does not run, and what has become of it.
    fn other_slot(&self) -> Result<(Option<u64>, &'static str)> {
        let (medium, other) = (self.medium()?, self.running().other());
        let version = medium.header(other).ok().map(|header| header.manifest.version);
        let state = match self.is_confirmed()? {
            _ if version.is_none() => "empty",
            _ if medium.pending()? == Some(other) => "pending",
            false if self.post.has(ON_TRIAL) => "confirmed",
            false => "damaged",
            true if medium.last_installed()? == Some(other) => "failed",
            true => "former",
        };
        Ok((version, state))
    }

    pub(super) fn show(&self, as_json: bool) -> Result<()> {
        let (mut facts, mut text) = (json!({}), String::new());
        if let Some(updater) = &self.updater {
            let (version, slot) = (updater.version, format!("{:?}", self.running()));
            let state = if self.is_confirmed()? { "confirmed" } else { "on trial" };
            let (other_version, other_state) = self.other_slot()?;
            let name = fs::read_to_string(Path::new(IDENTITY_DIRECTORY).join(NAME_FILE)).ok();
            let name = name.as_deref().map(str::trim);
            let other = other_version.map(|it| format!("version {it}, ")).unwrap_or_default();
            text.extend(name.as_ref().map(|name| format!("name:    {name}\n")));
            text += &format!("running: version {version}, {state}, in slot {slot}\n");
            text += &format!("other:   {other}{other_state}\n");
            facts = json!({
                "name": name, "board": updater.target.board, "version": version, "slot": slot,
                "state": state, "other": { "version": other_version, "state": other_state },
            });
        }
        let cause = Start::read().map_or("the cause is not on record".into(), |it| it.cause);
        text += &format!("started: {cause}");
        facts["started"] = cause.into();
        Ok(writeln!(stdout(), "{}", if as_json { facts.to_string() } else { text })?)
    }
}
