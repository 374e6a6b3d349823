//! The signature in `signed/` was made with OpenSSL. If it stops verifying, so do users'.

use fake_guest::manager::{managed, order};
use fake_guest::{Guest, KERNEL};
use vm_control::signature::MAGIC;
use vm_control::{Order, Refusal, State, Verb};

const KEY: [u8; 32] = *include_bytes!("signed/key.raw");
const SIGNATURE_FILE: &[u8] = include_bytes!("signed/image.sig");

/// The kernel, the initrd, the command line and their signature.
type Image = [Vec<u8>; 4];

fn signed() -> Image {
    let signature = SIGNATURE_FILE.strip_prefix(MAGIC).unwrap();
    [[&KERNEL[..], b"code"].concat(), b"initrd".into(), b"quiet".into(), signature.into()]
}

fn slot(key: [u8; 32]) -> Guest<'static> {
    Guest::with(managed(4096, Some(key)))
}

fn start(guest: &mut Guest, [parts @ .., signature]: Image) -> Result<State, Refusal> {
    for (part, bytes) in (0..).zip(parts) {
        bytes.chunks(50).for_each(|piece| _ = guest.load(part, piece).unwrap());
    }
    guest.obey(Order { signature: signature.try_into().unwrap(), ..order(Verb::StartLoaded) })
}

#[track_caller]
fn assert_refused(key: [u8; 32], image: Image) {
    let mut guest = slot(key);
    assert_eq!(start(&mut guest, image), Err(Refusal::BadSignature));
    assert!(guest.vm.kernel.loads.is_empty());
}

#[test]
fn an_image_that_was_signed_once_keeps_running() {
    assert_eq!(start(&mut slot(KEY), signed()), Ok(State::Running));
}

#[test]
fn a_flipped_bit_at_either_end_of_any_part_or_of_the_signature_is_refused() {
    for part in 0..4 {
        for byte in [0, signed()[part].len() - 1] {
            let mut image = signed();
            image[part][byte] ^= 1;
            assert_refused(KEY, image);
        }
    }
}

#[test]
fn a_byte_moved_from_one_part_to_the_next_is_refused() {
    for part in 0..2 {
        let mut image = signed();
        let byte = image[part].pop().unwrap();
        image[part + 1].insert(0, byte);
        assert_refused(KEY, image);
    }
}

#[test]
fn a_signature_is_refused_under_another_key() {
    let mut negated = KEY;
    negated[31] ^= 0x80;
    assert_refused(negated, signed());
}

#[test]
fn bytes_added_after_a_signed_image_has_run_are_refused() {
    let mut guest = slot(KEY);
    start(&mut guest, signed()).and(guest.tell(Verb::Stop)).unwrap();
    guest.wait(fake_guest::TICKS_PER_SECOND);
    let [.., signature] = signed();
    let more = [vec![], vec![], b" init=/bin/sh".into(), signature];
    assert_eq!(start(&mut guest, more), Err(Refusal::BadSignature));
}

#[test]
fn a_signed_image_runs_once_a_wrong_one_is_unloaded() {
    let mut guest = slot(KEY);
    guest.load(0, b"wrong").and(guest.tell(Verb::Unload)).unwrap();
    assert_eq!(start(&mut guest, signed()), Ok(State::Running));
}
