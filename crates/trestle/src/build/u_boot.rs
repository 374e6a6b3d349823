//! The U-Boot of a system with `[update]`. Debian's own for the Pi cannot check a signature, so this
//! is built from Debian's source.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use rsa::traits::PublicKeyParts;
use rsa::{BigUint, RsaPublicKey};
use slots::{KEY_NAME, keys};

use super::boot_files::edit_tree;
use super::inputs::Input;
use super::linux::{Config, cross_make};
use super::{debian, sources};
use crate::host::cache::{Cache, key};
use crate::host::process::CommandOutcome;
use crate::host::tools::{self, Tool};
use crate::status::Step;

/// A lock file pins the source by this package's version.
const PACKAGE: &str = "u-boot-rpi";
const PROGRAM: &str = "u-boot-nodtb.bin";
const TOOLS: &[Tool] =
    &[("dpkg-source", "dpkg-dev"), ("/usr/include/openssl/evp.h", "libssl-dev"), tools::BZIP2];

/// A file of `images/u-boot`. It is empty if there is none.
pub fn own_file(name: &str) -> &'static [u8] {
    sources::under(&format!("images/u-boot/{name}")).next().map_or(&[], |(_, bytes)| bytes)
}

/// The program, without a device tree.
pub fn get(cache: &Cache, board: &str, defconfig: &str) -> Result<(PathBuf, Vec<Input>)> {
    let changes = [own_file("common.config"), own_file(&format!("{board}.config"))].concat();
    let name = key("u-boot", [defconfig.as_bytes(), &changes]);
    let (entry, inputs) = cache.pinned_entry(&name, |entry| {
        tools::install(cache, &[TOOLS])?;
        let (source, inputs) = cache.pinned_entry("u-boot-source", |entry| {
            let mut step = Step::begin("getting U-Boot's source from Debian");
            debian::source(cache, PACKAGE, &entry.join("source"), &mut step)
        })?;
        let objects = tempfile::tempdir_in(entry)?;
        let mut step = Step::begin(format_args!("building U-Boot for {board}, once"));
        let mut make = |target: &str| {
            let mut make = cross_make(&source.join("source"), objects.path());
            make.env("SOURCE_DATE_EPOCH", "0").arg(target).run_in(&mut step)
        };
        make(defconfig)?;
        let config = objects.path().join(".config");
        fs::write(&config, [fs::read(&config)?, changes.clone()].concat())?;
        make("olddefconfig")?;
        // An option that stayed on could be a way past the signature.
        let wanted = Config::parse(str::from_utf8(&changes)?);
        if let Some(line) = Config::parse(&fs::read_to_string(config)?).first_lacking(&wanted) {
            bail!("U-Boot did not accept {line}");
        }
        make(PROGRAM)?;
        fs::copy(objects.path().join(PROGRAM), entry.join(PROGRAM))?;
        Ok(inputs)
    })?;
    Ok((entry.join(PROGRAM), inputs))
}

/// Gives U-Boot, through its device tree, its command and the key that every script must have.
pub fn lock_down(tree: &Path, boot_command: &str, key: &RsaPublicKey) -> Result<()> {
    let node = format!("/signature/key-{KEY_NAME}");
    let edit = |kind: &str, node: &str, name: &str, values: Vec<String>| {
        [vec![format!("-pt{kind}"), node.into(), name.into()], values].concat()
    };
    let text = |name, value: &str| edit("s", &node, name, vec![value.into()]);
    let number = |name, value: &BigUint, len: usize| {
        let mut bytes = value.to_bytes_le();
        bytes.resize(len, 0);
        edit("bx", &node, name, bytes.iter().rev().map(|byte| format!("{byte:x}")).collect())
    };
    // U-Boot multiplies in Montgomery's form, and is given these two constants for that.
    let (one, word) = (BigUint::from(1u8), BigUint::from(1u64 << 32));
    let r_squared = (one << (2 * keys::BITS)) % key.n();
    // By Euler's theorem.
    let inverse = (key.n() % &word).modpow(&BigUint::from(u32::MAX >> 1), &word);
    let edits = vec![
        edit("s", "/config", "bootcmd", vec![boot_command.into()]),
        text("required", "image"),
        text("algo", &format!("sha256,rsa{}", keys::BITS)),
        text("key-name-hint", KEY_NAME),
        number("rsa,num-bits", &BigUint::from(keys::BITS), 4),
        number("rsa,modulus", key.n(), keys::BITS / 8),
        number("rsa,exponent", key.e(), 8),
        number("rsa,r-squared", &r_squared, keys::BITS / 8),
        number("rsa,n0-inverse", &(word - inverse), 4),
    ];
    edit_tree(tree, &edits)
}
