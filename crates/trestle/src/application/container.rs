//! The one arm64 image in a Docker or OCI archive.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use service_manifest::{Argv, Process, Readiness};
use sha2::{Digest, Sha256};

use super::bundle::Bundle;
use super::tree::Tree;
use crate::host::decompress;
use crate::status::Step;

const DOCKER_INDEX: &str = "manifest.json";
const OCI_INDEX: &str = "index.json";
const PLATFORM: &str = "linux/arm64";

/// The paths of an image's parts in the archive, as Docker lists them.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Parts {
    config: String,
    layers: Vec<String>,
}

/// An OCI index has `manifests`, and a manifest the other two.
#[derive(Deserialize)]
struct Manifest {
    manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

#[derive(Deserialize)]
struct Descriptor {
    digest: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Image {
    os: String,
    architecture: String,
    config: Option<Config>,
    rootfs: Layers,
}

#[derive(Default, Deserialize)]
struct Layers {
    /// The digest of each, once it is uncompressed.
    diff_ids: Option<Vec<String>>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Config {
    user: Option<String>,
    env: Option<Vec<String>>,
    entrypoint: Option<Argv>,
    cmd: Option<Argv>,
    working_dir: Option<String>,
    stop_signal: Option<String>,
    healthcheck: Option<HealthCheck>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct HealthCheck {
    test: Option<Argv>,
}

pub struct Container {
    bundle: Bundle,
    /// Each one's path and digest, from the lowest.
    layers: Vec<(String, String)>,
    pub process: Process,
}

impl Descriptor {
    fn path(&self) -> String {
        format!("blobs/{}", self.digest.replace(':', "/"))
    }
}

impl Container {
    pub fn open(source: &Path, work: &Path) -> Result<Self> {
        let bundle = Bundle::open(source, work)?;
        let (mut suitable, mut others) = (BTreeMap::new(), BTreeSet::new());
        for parts in list_images(&bundle)? {
            let (image, digest) = read_checked::<Image>(&bundle, &parts.config)?;
            match format!("{}/{}", image.os, image.architecture) {
                platform if platform == PLATFORM => {
                    _ = suitable.insert(digest, (image, parts.layers))
                }
                // What a builder says of an image is itself an image, for no platform.
                platform if platform == "unknown/unknown" => {}
                platform => _ = others.insert(platform.escape_debug().to_string()),
            }
        }
        ensure!(suitable.len() < 2, "it has {} images; save just one", suitable.len());
        let Some((image, paths)) = suitable.into_values().next() else {
            ensure!(!others.is_empty(), "it has no image");
            let found = Vec::from_iter(others).join(" and ");
            bail!(
                "it is for {found}, and the board is arm64; build it with `--platform {PLATFORM}`"
            );
        };
        let digests = image.rootfs.diff_ids.unwrap_or_default();
        ensure!(digests.len() == paths.len(), "it is damaged: its lists of layers differ");
        paths.iter().try_for_each(|path| bundle.get(path).map(drop))?;
        let process = image.config.unwrap_or_default().process();
        Ok(Self { bundle, layers: paths.into_iter().zip(digests).collect(), process })
    }

    pub fn apply_layers(&self, tree: &mut Tree, step: &mut Step) -> Result<()> {
        for (number, (path, expected)) in (1..).zip(&self.layers) {
            let outcome =
                decompress::read(self.bundle.get(path)?.reader(), step, |contents, step| {
                    let mut layer =
                        BufReader::with_capacity(1 << 20, Hashed(contents, Sha256::new()));
                    tree.apply(&mut layer, true, step)?;
                    io::copy(&mut layer, &mut io::sink()).context("it is damaged")?;
                    let digest = format!("sha256:{:x}", layer.into_inner().1.finalize());
                    ensure!(digest == *expected, "it is damaged: its checksum is wrong");
                    Ok(())
                });
            outcome.with_context(|| format!("layer {number}"))?;
        }
        Ok(())
    }
}

/// Newer versions of Docker write both indexes, and only one may list every platform.
fn list_images(bundle: &Bundle) -> Result<Vec<Parts>> {
    let [is_dockers, is_oci] = [DOCKER_INDEX, OCI_INDEX].map(|name| bundle.find(name).is_some());
    ensure!(
        is_dockers || is_oci,
        "it is not from `docker save` or `podman save`; a plain root file system goes in `root`"
    );
    ensure!(
        bundle.find("version").is_none(),
        "it has the format docker-dir; use docker-archive or oci-dir"
    );
    let mut images: Vec<Parts> = if is_dockers { bundle.json(DOCKER_INDEX)?.0 } else { Vec::new() };
    let (mut left, mut seen) =
        (Vec::from_iter(is_oci.then(|| OCI_INDEX.to_owned())), BTreeSet::new());
    while let Some(path) = left.pop() {
        let (Manifest { manifests, config, layers }, _) = read_checked(bundle, &path)?;
        // An index also lists the platforms that were not saved.
        let listed = manifests.iter().flatten().map(Descriptor::path);
        left.extend(listed.filter(|path| bundle.find(path).is_some() && seen.insert(path.clone())));
        let layers = layers.iter().flatten().map(Descriptor::path).collect();
        images.extend(config.map(|config| Parts { config: config.path(), layers }));
    }
    Ok(images)
}

/// Also returns its digest. A file that is named for its digest must have that one.
fn read_checked<T: serde::de::DeserializeOwned>(
    bundle: &Bundle,
    path: &str,
) -> Result<(T, String)> {
    let (parsed, bytes) = bundle.json(path)?;
    let digest = format!("{:x}", Sha256::digest(bytes));
    let name = path.rsplit(['/', ':']).next().unwrap_or_default().trim_end_matches(".json");
    ensure!(name.len() != digest.len() || name == digest, "it is damaged: a checksum is wrong");
    Ok((parsed, digest))
}

impl Config {
    fn process(self) -> Process {
        let is_set = |text: &String| !text.is_empty();
        let variables = self.env.iter().flatten().filter_map(|line| line.split_once('='));
        let test = self.healthcheck.and_then(|check| check.test).unwrap_or_default();
        let ready = match test.split_first() {
            Some((kind, words)) if kind == "CMD" && !words.is_empty() => Some(words.into()),
            Some((kind, line)) if kind == "CMD-SHELL" => {
                Some(vec!["/bin/sh".into(), "-c".into(), line.join(" ")])
            }
            _ => None,
        };
        Process {
            environment: variables.map(|(name, value)| (name.into(), value.into())).collect(),
            command: [self.entrypoint, self.cmd].into_iter().flatten().flatten().collect(),
            user: self.user.filter(is_set),
            folder: self.working_dir.filter(is_set),
            ready: ready.map(Readiness::Command),
            stop_signal: self.stop_signal.filter(is_set),
        }
    }
}

struct Hashed<R>(R, Sha256);

impl<R: Read> Read for Hashed<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|&len| self.1.update(&buffer[..len]))
    }
}
