//! What a board takes and refuses.

use std::sync::LazyLock;

use rsa::RsaPrivateKey;
use rsa::pkcs8::{EncodePublicKey, LineEnding};
use rsa::rand_core::OsRng;
use slots::{HEADER_BYTES, Header, Manifest, Medium, Slot, Target, Updater, keys, sha256};

static KEYS: LazyLock<[RsaPrivateKey; 2]> =
    LazyLock::new(|| [(); 2].map(|()| RsaPrivateKey::new(&mut OsRng, keys::BITS).unwrap()));
const IMAGE: &[u8] = b"a boot image";

fn target(board: &str, firmware: &str) -> Target {
    Target { board: board.into(), firmware: firmware.lines().map(Into::into).collect() }
}

fn update(version: u64, target: Target, key: &RsaPrivateKey) -> Vec<u8> {
    let (image_bytes, image_sha256) = (IMAGE.len() as u64, sha256(IMAGE));
    let fingerprint = keys::fingerprint(&key.to_public_key());
    let manifest = Manifest { target, version, key: fingerprint, image_bytes, image_sha256 };
    let mut header = Header::new(manifest, "go").unwrap();
    header.sign(key).unwrap();
    [&header.to_bytes().unwrap(), IMAGE].concat()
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
        assert_eq!(medium.install(&good(version)[..], &running).unwrap(), version);
    }
    assert_eq!((versions(), medium.pending().unwrap()), ([2, 3], Some(Slot::B)));
    medium.confirm(Slot::B).unwrap();
    medium.install(&good(4)[..], &running).unwrap();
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
        (good(3)[..HEADER_BYTES + 2].into(), "it lacks 10 bytes"),
        ([good(3), vec![0]].concat(), "past its end"),
        (b"text".into(), "it is not an update"),
        (Vec::new(), "it is empty"),
    ] {
        let error = medium.install(&file[..], &running).unwrap_err().to_string();
        assert!(error.contains(reason), "{error}");
        assert_eq!((medium.pending().unwrap(), medium.confirmed().unwrap()), (None, Slot::A));
        assert!(medium.header(Slot::B).is_err());
    }
}

#[test]
fn no_byte_of_an_update_can_change() {
    let ((medium, running), file) = (board(), good(3));
    for index in 0..file.len() {
        let mut damaged = file.clone();
        damaged[index] ^= 1;
        assert!(medium.install(&damaged[..], &running).is_err(), "{index}");
    }
}

#[test]
fn a_header_that_is_whole_but_unsigned_is_refused() {
    let (medium, running) = board();
    let manifest = medium.header(Slot::A).unwrap().manifest;
    let forged = [&Header::new(manifest, "go").unwrap().to_bytes().unwrap(), IMAGE].concat();
    let error = medium.install(&forged[..], &running).unwrap_err();
    assert_eq!(error.to_string(), "it is damaged: its signature is wrong");
}
