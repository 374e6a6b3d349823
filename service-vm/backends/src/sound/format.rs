//! The sample formats that both streams offer.

use std::time::Duration;

/// Virtio's number, ALSA's name, and the bytes in a sample.
const ENCODINGS: [(u8, &str, u32); 6] = [
    (4, "U8", 1),
    (5, "S16_LE", 2),
    (11, "S24_3LE", 3),
    (15, "S24_LE", 4),
    (17, "S32_LE", 4),
    (19, "FLOAT_LE", 4),
];
/// In the order of virtio's numbers.
const RATES: [u32; 13] =
    [5512, 8000, 11025, 16000, 22050, 32000, 44100, 48000, 64000, 88200, 96000, 176_400, 192_000];
pub const MAX_CHANNELS: u8 = 6;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Format {
    encoding: &'static str,
    sample_len: u32,
    rate: u32,
    channels: u8,
}

impl Format {
    pub fn encoding_mask() -> u64 {
        ENCODINGS.iter().map(|(number, ..)| 1 << number).sum()
    }

    pub fn rate_mask() -> u64 {
        (1 << RATES.len()) - 1
    }

    pub fn from_virtio(channels: u8, encoding: u8, rate: u8) -> Option<Self> {
        let &(_, encoding, sample_len) = ENCODINGS.iter().find(|it| it.0 == encoding)?;
        let rate = *RATES.get(usize::from(rate))?;
        (1..=MAX_CHANNELS).contains(&channels).then_some(Self {
            encoding,
            sample_len,
            rate,
            channels,
        })
    }

    pub fn duration_of(self, len: usize) -> Duration {
        let bytes_per_second = self.sample_len * u32::from(self.channels) * self.rate;
        Duration::from_secs(len as u64) / bytes_per_second
    }

    /// Eight-bit samples are unsigned, so their silence is half way up.
    pub fn silence(self) -> u8 {
        if self.sample_len == 1 { 0x80 } else { 0 }
    }

    /// As `aplay` and `arecord` take it.
    pub fn arguments(self) -> [String; 3] {
        [
            format!("--format={}", self.encoding),
            format!("--rate={}", self.rate),
            format!("--channels={}", self.channels),
        ]
    }
}
