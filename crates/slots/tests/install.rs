//! What a board takes and refuses.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;

use anyhow::Result;
use flate2::Compression;
use flate2::write::ZlibEncoder;
use rsa::RsaPrivateKey;
use rsa::pkcs8::{EncodePublicKey, LineEnding};
use rsa::rand_core::OsRng;
use slots::{
    HEADER_BYTES, Header, Identity, Incoming, Manifest, Medium, Slot, Target, Updater, keys,
    sha256, verity,
};

static KEYS: LazyLock<[RsaPrivateKey; 2]> =
    LazyLock::new(|| [(); 2].map(|()| RsaPrivateKey::new(&mut OsRng, keys::BITS).unwrap()));
const IMAGE: &[u8] = b"a boot image";

fn target(board: &str, firmware: &str) -> Target {
    Target { board: board.into(), firmware: firmware.lines().map(Into::into).collect() }
}

/// Two blocks, and their tree.
fn root(filler: u8) -> (Vec<u8>, service_manifest::Verity) {
    let (mut file, mut packed) = (tempfile::tempfile().unwrap(), Vec::new());
    file.write_all(&[filler; 8192]).unwrap();
    let verity = verity::seal(&file, 8192).unwrap();
    file.rewind().unwrap();
    let mut encoder = ZlibEncoder::new(&mut packed, Compression::default());
    io::copy(&mut file, &mut encoder).unwrap();
    encoder.finish().unwrap();
    (packed, verity)
}

fn update(version: u64, target: Target, key: &RsaPrivateKey) -> Vec<u8> {
    let (packed, verity) = root(1);
    let manifest = Manifest {
        target,
        version,
        key: keys::fingerprint(&key.to_public_key()),
        image_bytes: IMAGE.len() as u64,
        image_sha256: sha256(IMAGE),
        roots: [("app".into(), verity)].into(),
        bundle: None,
    };
    let mut header = Header::new(manifest, "go").unwrap();
    header.sign(key).unwrap();
    [&header.to_bytes().unwrap(), IMAGE, &packed].concat()
}

struct Saved(File);

impl AsRef<File> for Saved {
    fn as_ref(&self) -> &File {
        &self.0
    }
}

/// Returns the root that the board has kept.
fn install(medium: &Medium, file: &[u8], running: &Updater) -> Result<Vec<u8>> {
    let mut kept = Vec::new();
    let save = |_: &str, root: &mut dyn Read| {
        let mut file = tempfile::tempfile()?;
        io::copy(root, &mut file)?;
        file.rewind()?;
        Ok(Saved(file))
    };
    medium.install(&mut Incoming::open(file, running)?, |update| {
        update.take_roots(save, |_, mut saved| Ok(saved.0.read_to_end(&mut kept).map(drop)?))
    })?;
    Ok(kept)
}

fn good(version: u64) -> Vec<u8> {
    update(version, target("pi", "a=1"), &KEYS[0])
}

/// It has confirmed version 2.
fn board() -> (Medium, Updater) {
    let medium = Medium(tempfile::tempfile().unwrap());
    medium.start_with(&good(2)).unwrap();
    let public_key = KEYS[0].to_public_key().to_public_key_pem(LineEnding::CRLF).unwrap();
    let target = target("pi", "a=1\nb=1");
    (medium, Updater { device: String::new(), target, version: 2, public_key })
}

#[test]
fn updates_take_turns_in_the_slot_that_is_not_confirmed() {
    let (medium, running) = board();
    let versions = || Slot::ALL.map(|slot| medium.header(slot).unwrap().manifest.version);
    for version in [2, 3] {
        assert_eq!(install(&medium, &good(version), &running).unwrap()[..8192], [1; 8192]);
    }
    assert_eq!((versions(), medium.pending().unwrap()), ([2, 3], Some(Slot::B)));
    medium.confirm(Slot::B).unwrap();
    install(&medium, &good(4), &running).unwrap();
    assert_eq!((versions(), medium.pending().unwrap()), ([4, 3], Some(Slot::A)));
}

#[test]
fn each_refusal_has_its_reason_and_leaves_nothing_to_try() {
    let (medium, running) = board();
    for (file, reason) in [
        (good(1), "it is version 1, and the board has confirmed version 2"),
        (update(3, target("virt", ""), &KEYS[0]), "it is for virt, and this is pi"),
        (update(3, target("pi", "c=1"), &KEYS[0]), "it needs `c=1`"),
        (update(3, target("pi", ""), &KEYS[1]), "it is signed with the key"),
        (good(3)[..HEADER_BYTES + 2].into(), "it is cut short"),
        (good(3)[..good(3).len() - 9].into(), "cut short"),
        ([&good(3)[..HEADER_BYTES], IMAGE, &root(2).0].concat(), "not those that were signed"),
        ([good(3), vec![0]].concat(), "past its end"),
        (b"text".into(), "it is not an update"),
        (Vec::new(), "it is empty"),
    ] {
        let error = install(&medium, &file, &running).unwrap_err().to_string();
        assert!(error.contains(reason), "{error}");
        assert_eq!((medium.pending().unwrap(), medium.confirmed().unwrap()), (None, Slot::A));
        assert!(medium.header(Slot::B).is_err());
    }
}

#[test]
fn no_byte_of_an_update_can_change() {
    let ((medium, running), file) = (board(), good(3));
    let root = install(&medium, &file, &running).unwrap();
    for index in 0..file.len() {
        let mut damaged = file.clone();
        damaged[index] ^= 1;
        // A zlib stream has some bits that mean nothing.
        let is_spare = |kept| index >= HEADER_BYTES + IMAGE.len() && kept == root;
        assert!(install(&medium, &damaged, &running).map_or(true, is_spare), "{index}");
    }
}

#[test]
fn a_header_that_is_whole_but_unsigned_is_refused() {
    let (medium, running) = board();
    let manifest = medium.header(Slot::A).unwrap().manifest;
    let forged = [&Header::new(manifest, "go").unwrap().to_bytes().unwrap(), IMAGE].concat();
    let error = install(&medium, &forged, &running).unwrap_err();
    assert_eq!(error.to_string(), "it is damaged: its signature is wrong");
}

#[test]
fn the_most_roots_fit_a_header() {
    let mut manifest = board().0.header(Slot::A).unwrap().manifest;
    let verity = service_manifest::Verity { data_bytes: 1 << 40, ..root(1).1 };
    manifest.roots = (0..23).map(|guest| (format!("{guest:24}"), verity.clone())).collect();
    Header::new(manifest, &"x".repeat(3000)).unwrap().to_bytes().unwrap();
}

#[test]
fn an_identity_outlasts_an_update_and_damage_to_it_is_noticed() {
    let (medium, running) = board();
    assert_eq!(medium.identity().unwrap(), Identity::default());
    let files = BTreeMap::from([("app".into(), [("key".into(), b"secret".into())].into())]);
    let identity = Identity { name: Some("gate-17".into()), files };
    medium.set_identity(&identity).unwrap();
    install(&medium, &good(3), &running).unwrap();
    assert_eq!(medium.identity().unwrap(), identity);
    medium.0.write_all_at(b"G", (1 << 20) + 58).unwrap();
    assert_eq!(medium.identity().unwrap_err().to_string(), "its identity is damaged");
}
