//! Shell scripts in `alsa-utils/` stand in for `aplay` and `arecord`.

use std::fs;
use std::time::{Duration, Instant};

use fake_driver::rigs::{pattern, wait_until};

use crate::guest::{Guest, backend, words};

const PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/alsa-utils:/usr/bin:/bin");

const CONTROL: usize = 0;
const PLAYBACK: u32 = 0;
const CAPTURE: u32 = 1;

const PCM_INFO: u32 = 0x100;
const SET_PARAMETERS: u32 = 0x101;
const PREPARE: u32 = 0x102;
const RELEASE: u32 = 0x103;
const START: u32 = 0x104;
const STOP: u32 = 0x105;
const OK: u32 = 0x8000;
const BAD_MESSAGE: u32 = 0x8001;
const NOT_SUPPORTED: u32 = 0x8002;
const IO_ERROR: u32 = 0x8003;

/// Two channels of 16 bits at 48 kHz, and 25 ms of that.
const STEREO: u32 = u32::from_le_bytes([2, 5, 7, 0]);
const PERIOD_LEN: u32 = 4800;

struct Card(Guest<4>);

impl Card {
    fn new() -> Self {
        Self::start("hw:1,0", PATH)
    }

    fn start(pcm: &str, path: &str) -> Self {
        Self(Guest::start(backend("sound").args(["--pcm", pcm]).env("PATH", path)))
    }

    fn control(&mut self, request: &[u32]) -> u32 {
        u32::from_le_bytes(self.0.queues[CONTROL].ask(&[&words(request)], 4).try_into().unwrap())
    }

    fn set_format(&mut self, stream: u32, format: u32) -> u32 {
        self.control(&[SET_PARAMETERS, stream, 4 * PERIOD_LEN, PERIOD_LEN, 0, format])
    }

    fn prepare(&mut self, stream: u32) {
        assert_eq!([self.set_format(stream, STEREO), self.control(&[PREPARE, stream])], [OK; 2]);
    }

    fn play(&mut self, samples: &[u8]) {
        self.0.queues[2].offer(&[&words(&[PLAYBACK]), samples], 8);
    }

    fn playback_status(&mut self) -> u32 {
        u32::from_le_bytes(*self.0.queues[2].reply().first_chunk().unwrap())
    }

    fn file(&self, name: &str) -> Vec<u8> {
        fs::read(self.0.backend.directory.path().join(name)).unwrap_or_default()
    }
}

#[test]
fn there_is_one_stream_each_way() {
    let mut card = Card::new();
    let reply = card.0.queues[CONTROL].ask(&[&words(&[PCM_INFO, 0, 2, 32])], 68);
    assert_eq!((&reply[..4], reply[4 + 24], reply[36 + 24]), (&words(&[OK])[..], 0, 1));
    assert_eq!(card.control(&[PCM_INFO, 1, u32::MAX, 32]), BAD_MESSAGE);
}

#[test]
fn requests_out_of_turn_or_range_are_refused() {
    let mut card = Card::new();
    for request in [&[PREPARE, PLAYBACK][..], &[START, PLAYBACK], &[STOP, CAPTURE], &[PREPARE]] {
        assert_eq!(card.control(request), BAD_MESSAGE, "{request:x?}");
    }
    assert_eq!(card.set_format(2, STEREO), BAD_MESSAGE);
    assert_eq!(card.set_format(PLAYBACK, STEREO & !0xff), NOT_SUPPORTED);
    card.play(&[0; 4]);
    assert_eq!(card.playback_status(), BAD_MESSAGE);
}

#[test]
fn a_clip_takes_its_time_and_arrives_whole() {
    let (mut card, clip) = (Card::new(), pattern(20 * PERIOD_LEN as usize));
    card.prepare(PLAYBACK);
    clip.chunks(PERIOD_LEN as usize).for_each(|period| card.play(period));
    let start = Instant::now();
    assert_eq!(card.control(&[START, PLAYBACK]), OK);
    assert_eq!([(); 20].map(|()| card.playback_status()), [OK; 20]);
    assert!(start.elapsed() > Duration::from_millis(495));
    assert_eq!([STOP, RELEASE].map(|code| card.control(&[code, PLAYBACK])), [OK; 2]);
    wait_until(|| !card.file("arguments").is_empty());
    assert!(card.file("played") == clip);
    let expected = b"--device=plug:\"hw:1,0\" --format=S16_LE --rate=48000 --channels=2\n";
    assert!(card.file("arguments").ends_with(expected));
    card.0.await_sleep();
}

#[test]
fn release_returns_pending_buffers_before_its_answer() {
    let mut card = Card::new();
    card.prepare(PLAYBACK);
    (0..3).for_each(|_| card.play(&[1; 400]));
    card.0.await_sleep();
    assert_eq!(card.0.queues[2].driver.used_index(), 0);
    assert_eq!(card.control(&[RELEASE, PLAYBACK]), OK);
    assert_eq!(card.0.queues[2].driver.used_index(), 3);
}

#[test]
fn a_missing_player_is_an_io_error() {
    let mut card = Card::start("hw:1,0", "/nonexistent");
    card.prepare(PLAYBACK);
    assert_eq!(card.control(&[START, PLAYBACK]), OK);
    card.play(&[1; 400]);
    assert_eq!(card.playback_status(), IO_ERROR);
}

#[test]
fn capture_gives_silence_and_then_what_is_recorded() {
    let mut card = Card::new();
    card.prepare(CAPTURE);
    assert_eq!(card.control(&[START, CAPTURE]), OK);
    let mut record = || card.0.queues[3].ask(&[&words(&[CAPTURE])], PERIOD_LEN + 8);
    let period =
        |samples: &[u8]| [samples.repeat(PERIOD_LEN as usize / 4), words(&[OK, 0])].concat();
    wait_until(|| record() != period(&[0; 4]));
    assert!(record() == period(b"abc\n"));
}

#[test]
fn only_playback_opens_a_pcm_that_writes_a_file() {
    let cases = [
        ("hw:1,0", "hw:1,0"),
        ("tee:hw:1,played,raw", "hw:1"),
        ("tee:SLAVE='hw:1,0',FILE=played", "hw:1,0"),
    ];
    for (pcm, captured) in cases {
        let mut card = Card::start(pcm, PATH);
        [PLAYBACK, CAPTURE].into_iter().for_each(|stream| card.prepare(stream));
        assert_eq!([card.control(&[START, CAPTURE]), card.control(&[RELEASE, PLAYBACK])], [OK; 2]);
        for (file, expected) in [("arguments", pcm), ("capture-arguments", captured)] {
            wait_until(|| card.file(file).ends_with(b"\n"));
            let arguments = String::from_utf8(card.file(file)).unwrap();
            assert!(arguments.contains(&format!("--device=plug:\"{expected}\" ")), "{arguments}");
        }
    }
}

#[test]
fn a_pcm_with_nothing_behind_it_captures_only_silence() {
    let files = ["file:played,raw", "plug:'file:FILE=played'", "tee:'file:played,raw',copy"];
    for pcm in ["null", "tee:FILE=played,SLAVE=hw:1"].into_iter().chain(files) {
        let mut card = Card::start(pcm, PATH);
        card.prepare(CAPTURE);
        assert_eq!(card.control(&[START, CAPTURE]), OK);
        let silence = [vec![0; PERIOD_LEN as usize], words(&[OK, 0])].concat();
        for _period in 0..4 {
            assert!(
                card.0.queues[3].ask(&[&words(&[CAPTURE])], PERIOD_LEN + 8) == silence,
                "{pcm}"
            );
        }
        assert_eq!(card.file("capture-arguments"), b"", "{pcm}");
    }
}
