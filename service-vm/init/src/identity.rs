//! Who a process runs as, and which machine this is.

use std::ffi::CString;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use nix::unistd::{Gid, Group, Uid, User, getgrouplist};
use sha2::{Digest, Sha256};

use crate::children::Children;

const DEFAULT_TLS_KEY: &str = "/etc/ssl/private/ssl-cert-snakeoil.key";

#[derive(Clone)]
pub struct Identity {
    pub user: Uid,
    pub group: Gid,
    pub groups: Vec<Gid>,
    pub home: PathBuf,
}

impl Identity {
    /// From `USER` or `USER:GROUP`, as the OCI image specification has it. A number needs no account.
    pub fn find(text: &str) -> Result<Self> {
        let (name, group) = text.split_once(':').unwrap_or((text, ""));
        let number = name.parse().ok().map(Uid::from_raw);
        let account = number.map_or_else(|| User::from_name(name), User::from_uid).ok().flatten();
        let user = number.or(account.as_ref().map(|account| account.uid));
        let user = user.with_context(|| format!("there is no user {name}"))?;
        let (group, groups) = match (group, &account) {
            ("", None) => (Gid::from_raw(0), Vec::new()),
            ("", Some(it)) => (it.gid, getgrouplist(&CString::new(it.name.clone())?, it.gid)?),
            (name, _) => (find_group(name)?, Vec::new()),
        };
        Ok(Self { user, group, groups, home: account.map_or("/".into(), |account| account.dir) })
    }
}

fn find_group(name: &str) -> Result<Gid> {
    let named = || Some(Group::from_name(name).ok()??.gid);
    let found = name.parse().ok().map(Gid::from_raw).or_else(named);
    found.with_context(|| format!("there is no group {name}"))
}

/// The root is new at each boot, so the id comes from what lasts: the VM's name and the board.
pub fn write_machine_id(hostname: &str) -> Result<()> {
    let board = fs::read("/sys/firmware/devicetree/base/serial-number").unwrap_or_default();
    let hash = Sha256::new().chain_update(hostname).chain_update([0]).chain_update(board);
    crate::application::replace("/etc/machine-id", format!("{:.32x}\n", hash.finalize()))
}

/// Debian's `ssl-cert` makes one as it is installed, which the build has emptied.
pub fn make_default_tls_key(hostname: &str, children: &Children) -> Result<()> {
    let Some(emptied) = fs::metadata(DEFAULT_TLS_KEY).ok().filter(|key| key.len() == 0) else {
        return Ok(());
    };
    let (subject, name) = (format!("/CN={hostname}"), format!("subjectAltName=DNS:{hostname}"));
    let mut openssl = children.command(&["openssl", "req", "-x509", "-noenc", "-quiet"]);
    openssl.args(["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-days", "36500"]);
    openssl.args(["-subj", &subject, "-addext", &name, "-keyout", DEFAULT_TLS_KEY]);
    openssl.args(["-out", "/etc/ssl/certs/ssl-cert-snakeoil.pem"]);
    children.succeed(openssl, &["openssl req"])?;
    Ok(fs::set_permissions(DEFAULT_TLS_KEY, emptied.permissions())?)
}
