//! What the install scripts of the user's packages leave behind, as a layer above those packages.
//!
//! Emulation is slow, so dpkg installs only the packages that have scripts. It is told that all
//! others are installed, as they are once they have been unpacked.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::debian::{self, BOARD_ARCHITECTURE, Layer};
use super::installer;
use crate::host::cache::{Cache, key, remove_folder};
use crate::host::process::{CommandOutcome, command};
use crate::status::{Step, say};
use crate::storage::ext4::{FileKind, FileSystem, View};
use crate::storage::folder::{self, Body, Item, Owners, TarWriter};

/// Debian's essential packages, which any script may use.
const TOOLS: &str = "base-files base-passwd bash bsdutils coreutils dash debianutils diffutils \
    dpkg findutils grep gzip hostname init-system-helpers libc-bin mawk mount ncurses-bin \
    perl-base sed sysvinit-utils tar util-linux";
const INSTALL: &str = include_str!("install.sh");
/// For what the scripts write. The disk is sparse.
const ROOM: u64 = 2 << 30;
/// Only package managers read these.
const LEFT_OUT: [&str; 5] =
    ["var/lib/dpkg", "var/lib/systemd", "var/cache/debconf", "var/log/dpkg.log", "usr/share/man"];

struct Package {
    archive: PathBuf,
    /// Its control file.
    fields: String,
}

pub fn layer(cache: &Cache, packages: &BTreeSet<String>) -> Result<Layer> {
    let packages: Vec<&str> = packages.iter().map(String::as_str).collect();
    let name = key("installed", [&[TOOLS, INSTALL][..], &LEFT_OUT, &packages].concat());
    let (entry, inputs) = cache.pinned_entry(&name, |entry| {
        let tools = tools(cache)?;
        let mut step = Step::begin(format_args!("installing {}, once", packages.join(", ")));
        let (tree, disk) = (entry.join("tree"), entry.join("disk"));
        fs::create_dir(&tree)?;
        let root = tree.join("packages");
        let inputs = debian::extract(cache, BOARD_ARCHITECTURE, &packages, &root, &mut step)?;
        prepare(&tree, &tools)?;
        let len = volumes::folder::image_len(2 * volumes::folder::measure(&tree)? + ROOM);
        folder::pack(&tree, &disk, len, Owners::Root, &mut step)?;
        remove_folder(&tree)?;
        installer::run(cache, &disk, "/dev/vda", &mut step)?;

        let changes = entry.join("changes.tar");
        write_changes(&FileSystem::open(View::of_file(File::open(&disk)?, 0)?)?, &changes)?;
        let mut pack = debian::mksquashfs("-".as_ref(), &entry.join("layer"));
        pack.args(["-tar", "-root-mode", "755", "-root-uid", "0", "-root-gid", "0"]);
        pack.stdin(File::open(&changes)?).run_in(&mut step)?;
        [disk, changes].iter().try_for_each(fs::remove_file)?;
        Ok(inputs)
    })?;
    Ok(Layer { image: entry.join("layer"), inputs })
}

fn tools(cache: &Cache) -> Result<PathBuf> {
    let entry = cache.entry(&key("install-tools", [TOOLS]), |entry| {
        let mut step = Step::begin("getting Debian's installer");
        let (root, packages) = (entry.join("root"), Vec::from_iter(TOOLS.split(' ')));
        debian::extract(cache, BOARD_ARCHITECTURE, &packages, &root, &mut step)?;
        let unused = ["dev", "usr/share/doc", "usr/share/locale", "usr/share/man", "var/lib/apt"];
        unused.iter().try_for_each(|folder| remove_folder(&root.join(folder)))?;
        debian::merge_usr(&root)
    })?;
    Ok(entry.join("root"))
}

/// Lays out what `install.sh` expects.
fn prepare(tree: &Path, tools: &Path) -> Result<()> {
    let (root, archives) = (tree.join("packages"), tree.join("archives"));
    fs::create_dir(&archives)?;
    let mut installed = read_packages(tools)?;
    for (name, package) in read_packages(&root)? {
        if package.needs_dpkg(&name)? {
            package.write_uncompressed(&archives.join(format!("{name}.deb")))?;
            installed.remove(&name);
        } else {
            installed.insert(name, package);
        }
    }
    ["dev", "var/cache/apt", "var/lib/apt"]
        .iter()
        .try_for_each(|it| remove_folder(&root.join(it)))?;
    write_status(&root.join("var/lib/dpkg"), &installed)?;
    // No script may start its daemon.
    write_script(&root.join("usr/sbin/policy-rc.d"), "#!/bin/sh\nexit 101\n")?;

    command("cp").args(["--archive", "--link"]).arg(tools).arg(tree.join("tools")).read()?;
    remove_folder(&tree.join("tools").join(debian::ARCHIVES))?;
    ["bin", "lib", "usr"]
        .iter()
        .try_for_each(|it| symlink(format!("tools/{it}"), tree.join(it)))?;
    fs::create_dir(tree.join("dev"))?;
    write_script(&tree.join(installer::SCRIPT), INSTALL)
}

fn write_script(path: &Path, text: &str) -> Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    fs::write(path, text)?;
    Ok(fs::set_permissions(path, fs::Permissions::from_mode(0o755))?)
}

fn read_packages(root: &Path) -> Result<BTreeMap<String, Package>> {
    let read = |archive: PathBuf| {
        let fields = command("dpkg-deb").arg("--field").arg(&archive).read()?;
        let name = fields.lines().find_map(|line| line.strip_prefix("Package: "));
        Ok((name.context("a package has no name")?.to_owned(), Package { archive, fields }))
    };
    debian::archives(root)?.into_iter().map(read).collect()
}

fn write_status(database: &Path, installed: &BTreeMap<String, Package>) -> Result<()> {
    fs::create_dir_all(database.join("info"))?;
    let mut status = String::new();
    for (name, Package { fields, .. }) in installed {
        status += &format!("{}\nStatus: install ok installed\n\n", fields.trim_end());
        fs::write(database.join(format!("info/{name}.list")), "")?;
    }
    Ok(fs::write(database.join("status"), status)?)
}

impl Package {
    /// Debian Policy has essential packages work without their scripts. The C library is as good
    /// as essential.
    fn needs_dpkg(&self, name: &str) -> Result<bool> {
        if name == "libc6" || self.fields.lines().any(|line| line == "Essential: yes") {
            return Ok(false);
        }
        let listing = command("dpkg-deb").arg("--info").arg(&self.archive).read()?;
        Ok(listing.split_whitespace().any(|word| ["preinst", "postinst"].contains(&word)))
    }

    fn write_uncompressed(&self, copy: &Path) -> Result<()> {
        let parts = tempfile::tempdir_in(copy.parent().unwrap_or(copy))?;
        fs::write(parts.path().join("debian-binary"), "2.0\n")?;
        for (option, name) in [("--ctrl-tarfile", "control.tar"), ("--fsys-tarfile", "data.tar")] {
            let part = File::create(parts.path().join(name))?;
            command("dpkg-deb").arg(option).arg(&self.archive).stdout(part).read()?;
        }
        let mut ar = command("aarch64-linux-gnu-ar");
        ar.current_dir(&parts).arg("rcSD").arg(copy);
        ar.args(["debian-binary", "control.tar", "data.tar"]).read().map(drop)
    }
}

/// Leaves out the files that dpkg has written just as they were.
fn write_changes(disk: &FileSystem, archive: &Path) -> Result<()> {
    let changes = disk.find("changes".as_ref())?.context("the installer has left no changes")?;
    let (mut writer, mut written) = (TarWriter::create(archive)?, BTreeSet::new());
    folder::each_in_tree(disk, &changes, &mut |mut item| {
        item.attributes.retain(|it| !it.name.starts_with(b"trusted.overlay."));
        let is_wanted = match &item.body {
            _ if item.path.as_os_str().is_empty() => false,
            _ if LEFT_OUT.iter().any(|path| item.path.starts_with(path)) => false,
            Body::HardLink(first) => written.contains(first),
            Body::File(content) => !is_as_unpacked(disk, &item, content)?,
            Body::Folder | Body::Link(_) | Body::Special => true,
        };
        if is_wanted {
            empty_if_private_key(&mut item)?;
            writer.add(&item)?;
            written.insert(item.path);
        }
        Ok(())
    })?;
    writer.finish(|| Ok(())).map(drop)
}

fn is_as_unpacked(disk: &FileSystem, item: &Item, content: &View) -> Result<bool> {
    let before = disk.find(&Path::new("packages").join(&item.path))?;
    let Some(before) = before.filter(|it| it.kind == FileKind::File && it.len == content.len())
    else {
        return Ok(false);
    };
    let now = item.properties;
    Ok((now.user, now.group, now.permissions) == (0, 0, before.properties()?.permissions)
        && item.attributes.is_empty()
        && disk.content(&before)?.read_all()? == content.read_all()?)
}

/// Every board gets this image. Init makes ssl-cert's key again at each boot.
fn empty_if_private_key(item: &mut Item) -> Result<()> {
    let Body::File(content) = &mut item.body else { return Ok(()) };
    let is_key = |line: &str| line.starts_with("-----BEGIN ") && line.ends_with("PRIVATE KEY-----");
    if String::from_utf8_lossy(&content.read_all()?).lines().any(is_key) {
        *content = View::of_file(tempfile::tempfile()?, 0)?;
        let path = item.path.display();
        say(format_args!("/{path} is left empty, as every board would have the same private key"));
    }
    Ok(())
}
