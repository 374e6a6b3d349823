//! Debian 13's packages, unpacked without running anything in them.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::excerpt::Excerpt;
use super::inputs::Input;
use crate::host::cache::{Cache, key, remove_folder};
use crate::host::process::{CommandOutcome, command};
use crate::status::Step;

pub const BOARD_ARCHITECTURE: &str = "arm64";
pub const LIBRARIES: &str = "usr/lib/aarch64-linux-gnu";
const SUITE: &str = "trixie";
/// Follows the name of a package that is to come from there.
pub const FROM_BACKPORTS: &str = "/trixie-backports";
/// No program needs these. The two files are copies of this machine's.
const LEFT_OUT: [&str; 8] = [
    "dev",
    "etc/apt",
    "etc/hostname",
    "etc/resolv.conf",
    "usr/share/info",
    "usr/share/man",
    "var/cache/apt",
    "var/lib/apt",
];
/// Trestle's own programs convert no character sets, and show no translations.
const ONLY_FOR_USERS: [&str; 2] = ["usr/lib/aarch64-linux-gnu/gconv", "usr/share/locale"];
/// Has the texts of the licences that copyright files refer to.
const LICENCES: &str = "base-files";
pub const ARCHIVES: &str = "var/cache/apt/archives";
/// What `base-files` would have made.
const MERGED: [&str; 3] = ["bin", "lib", "sbin"];

/// Unpacks `packages` and their dependencies into `root`.
pub fn extract(
    cache: &Cache,
    architecture: &str,
    packages: &[&str],
    root: &Path,
    step: &mut Step,
) -> Result<Vec<Input>> {
    bootstrap(&[], cache, architecture, packages, root, step)?;
    describe_archives(root)
}

fn describe_archives(root: &Path) -> Result<Vec<Input>> {
    archives(root)?.iter().map(|file| describe(file, root)).collect()
}

/// The `.deb` files that [`extract`] has left in `root`.
pub fn archives(root: &Path) -> Result<BTreeSet<PathBuf>> {
    let files = fs::read_dir(root.join(ARCHIVES))?.flatten().map(|file| file.path());
    Ok(files.filter(|file| file.extension().is_some_and(|end| end == "deb")).collect())
}

/// Every name that `packages` can have, with a line for each.
pub fn package_names(cache: &Cache) -> Result<String> {
    let entry = cache.entry(&key("package-names", [SUITE]), |entry| {
        let mut step = Step::begin("getting the list of Debian's packages");
        let (root, mut names) = (entry.join("root"), BTreeSet::new());
        bootstrap(&[], cache, BOARD_ARCHITECTURE, &[LICENCES], &root, &mut step)?;
        for list in fs::read_dir(root.join("var/lib/apt/lists"))?.flatten() {
            if list.file_name().as_encoded_bytes().ends_with(b"_Packages") {
                let text = fs::read_to_string(list.path())?;
                let fields = text.lines().filter_map(|line| line.split_once(": "));
                let lists = fields.filter(|(field, _)| ["Package", "Provides"].contains(field));
                let items = lists.flat_map(|(_, list)| list.split(", "));
                names.extend(
                    items.filter_map(|item| Some(format!("{}\n", item.split(' ').next()?))),
                );
            }
        }
        ensure!(!names.is_empty(), "apt has left no list of packages");
        fs::write(entry.join("names"), String::from_iter(names))?;
        remove_folder(&root)
    })?;
    Ok(fs::read_to_string(entry.join("names"))?)
}

/// Unpacks the source of the package `binary`, with Debian's patches, as the folder `target`.
pub fn source(cache: &Cache, binary: &str, target: &Path, step: &mut Step) -> Result<Vec<Input>> {
    let hooks = [
        r#"--setup-hook=sed -i 'p;s/^deb /deb-src /' "$1/etc/apt/sources.list""#,
        &format!(
            r#"--extract-hook=cd "$1" && APT_CONFIG=$MMDEBSTRAP_APT_CONFIG apt-get source --download-only {binary}"#
        ),
    ];
    let root = target.with_extension("root");
    bootstrap(&hooks, cache, BOARD_ARCHITECTURE, &[binary], &root, step)?;
    let mut files = fs::read_dir(&root)?.flatten().map(|file| file.path());
    let description = files.find(|file| file.extension().is_some_and(|end| end == "dsc"));
    let description = description.with_context(|| format!("apt has left no source of {binary}"))?;
    command("dpkg-source").arg("--extract").args([&description, target]).run_in(step)?;
    let mut inputs = describe_archives(&root)?;
    inputs.retain(|input| input.name == binary);
    remove_folder(&root).map(|()| inputs)
}

fn bootstrap(
    hooks: &[&str],
    cache: &Cache,
    architecture: &str,
    packages: &[&str],
    root: &Path,
    step: &mut Step,
) -> Result<()> {
    let (mut mmdebstrap, pins) = (command("mmdebstrap"), tempfile::NamedTempFile::new()?);
    // This machine's own packages are in no image.
    fs::write(
        &pins,
        if architecture == BOARD_ARCHITECTURE {
            cache.pins.apt_preferences()
        } else {
            String::new()
        },
    )?;
    mmdebstrap.env("TRESTLE_PINS", pins.path());
    mmdebstrap
        .arg(r#"--setup-hook=install -Dm644 "$TRESTLE_PINS" "$1/etc/apt/preferences.d/lock""#);
    mmdebstrap.args(["--variant=extract", "--mode=chrootless", "--architectures", architecture]);
    mmdebstrap.args(["--components=main,non-free-firmware", "--format=directory"]);
    mmdebstrap.args(["--skip=check/chrootless", "--skip=cleanup/apt"]).args(hooks);
    if packages.iter().any(|package| package.ends_with(FROM_BACKPORTS)) {
        // From the same mirror as the rest.
        let add = format!("1{{p;s/ {SUITE} / {SUITE}-backports /}}");
        mmdebstrap.arg(format!("--setup-hook=sed -i '{add}' \"$1/etc/apt/sources.list\""));
    }
    mmdebstrap.arg(format!("--include={}", packages.join(","))).arg(SUITE).arg(root);
    mmdebstrap
        .run_in(step)
        .with_context(|| format!("cannot get {} from Debian", packages.join(", ")))
}

fn describe(archive: &Path, root: &Path) -> Result<Input> {
    let format = "--showformat=${Package}\t${Version}\tDebian: ${source:Package} ${source:Version}";
    let fields = command("dpkg-deb").args(["--show", format]).arg(archive).read()?;
    let [name, version, source] = fields.split('\t').collect::<Vec<_>>()[..].try_into()?;
    let notice = fs::read(root.join(format!("usr/share/doc/{name}/copyright"))).unwrap_or_default();
    let notice = String::from_utf8_lossy(&notice);
    let named: BTreeSet<&str> =
        notice.lines().filter_map(|line| line.strip_prefix("License: ")).map(str::trim).collect();
    let licences = match Vec::from_iter(named).join("; ").replace('\t', " ") {
        licences if licences.is_empty() => "see the package's copyright file".into(),
        licences => licences,
    };
    Ok(Input::new([name, version, &licences, source]))
}

fn remove_all(root: &Path, paths: &[&str]) -> Result<()> {
    paths.iter().map(|path| root.join(path)).try_for_each(|path| match path.is_file() {
        true => Ok(fs::remove_file(path)?),
        false => remove_folder(&path),
    })
}

/// Leaves each package's copyright notice, which has to ship with it.
fn remove_manuals(root: &Path) -> Result<()> {
    for entry in walkdir::WalkDir::new(root.join("usr/share/doc")).min_depth(2).contents_first(true)
    {
        match entry? {
            entry if entry.depth() == 2 && entry.file_name() == "copyright" => {}
            entry if entry.file_type().is_dir() => fs::remove_dir(entry.path())?,
            entry => fs::remove_file(entry.path())?,
        }
    }
    Ok(())
}

/// Makes the same bytes from the same files. `source` is a folder, or `-` for a tar on the input.
pub fn mksquashfs(source: &Path, image: &Path) -> std::process::Command {
    let mut mksquashfs = command("mksquashfs");
    mksquashfs.arg(source).arg(image).env_remove("SOURCE_DATE_EPOCH");
    mksquashfs.args(["-comp", "lz4", "-Xhc", "-no-progress", "-mkfs-time", "0", "-all-time", "0"]);
    mksquashfs
}

pub fn merge_usr(root: &Path) -> Result<()> {
    for name in MERGED.iter().filter(|name| root.join(name).symlink_metadata().is_err()) {
        fs::create_dir_all(root.join("usr").join(name))?;
        symlink(format!("usr/{name}"), root.join(name))?;
    }
    Ok(())
}

/// A root with the board's C library, to compile and link against.
pub fn sysroot(cache: &Cache) -> Result<PathBuf> {
    let packages = ["libc6-dev"];
    let entry = cache.entry(&key("sysroot", [&[SUITE][..], &packages].concat()), |entry| {
        let mut step = Step::begin(format_args!("getting {} from Debian", packages.join(", ")));
        let root = entry.join("root");
        extract(cache, BOARD_ARCHITECTURE, &packages, &root, &mut step)?;
        remove_all(&root, &LEFT_OUT)?;
        merge_usr(&root)
    })?;
    Ok(entry.join("root"))
}

/// Packages as a squashfs.
pub struct Layer {
    pub image: PathBuf,
    pub inputs: Vec<Input>,
}

impl Layer {
    pub fn get(cache: &Cache, packages: &BTreeSet<String>, has_users: bool) -> Result<Self> {
        let packages: Vec<&str> = packages.iter().map(String::as_str).collect();
        let left_out = [&LEFT_OUT[..], if has_users { &[] } else { &ONLY_FOR_USERS }].concat();
        let name = key("layer", [&[SUITE][..], &left_out, &packages].concat());
        let (entry, inputs) = cache.pinned_entry(&name, |entry| {
            let mut step = Step::begin(format_args!("getting {} from Debian", packages.join(", ")));
            let root = entry.join("root");
            let mut whole = [&packages[..], &[LICENCES]].concat();
            whole.retain(|package| Excerpt::parse(package).is_none());
            let mut inputs = extract(cache, BOARD_ARCHITECTURE, &whole, &root, &mut step)?;
            for excerpt in packages.iter().filter_map(|package| Excerpt::parse(package)) {
                inputs.extend(excerpt.add_to(cache, &root, &mut step)?);
            }
            remove_all(&root, &left_out)?;
            remove_manuals(&root)?;
            merge_usr(&root)?;
            let mut pack = mksquashfs(&root, &entry.join("layer"));
            pack.args(["-all-root", "-no-xattrs"]).run_in(&mut step)?;
            remove_folder(&root).map(|()| inputs)
        })?;
        Ok(Self { image: entry.join("layer"), inputs })
    }
}

/// Packages for this machine, which run from the cache whatever its own distribution has.
pub struct HostPackages(PathBuf);

impl HostPackages {
    /// Debian's name for this machine's architecture, its library folder and its dynamic linker.
    const HOST: [&str; 3] = if cfg!(target_arch = "aarch64") {
        ["arm64", "usr/lib/aarch64-linux-gnu", "ld-linux-aarch64.so.1"]
    } else {
        ["amd64", "usr/lib/x86_64-linux-gnu", "ld-linux-x86-64.so.2"]
    };

    pub fn get(cache: &Cache, packages: &[&str]) -> Result<Self> {
        let entry = cache.entry(&key("host-packages", [&[SUITE], packages].concat()), |entry| {
            let mut step = Step::begin(format_args!("getting {} from Debian", packages.join(", ")));
            extract(cache, Self::HOST[0], packages, &entry.join("root"), &mut step).map(drop)
        })?;
        Ok(Self(entry.join("root")))
    }

    pub fn command(&self, program: &str) -> std::process::Command {
        let libraries = self.0.join(Self::HOST[1]);
        let mut linker = command(libraries.join(Self::HOST[2]));
        linker.arg("--library-path").arg(libraries).arg(self.0.join("usr/bin").join(program));
        linker
    }
}
