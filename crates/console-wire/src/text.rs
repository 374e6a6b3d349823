//! A short string that needs no heap.

use core::fmt::{self, Write};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Text {
    bytes: [u8; Text::CAPACITY],
    len: usize,
}

impl Text {
    pub const CAPACITY: usize = 320;

    /// As much of `words` as fits.
    pub fn of(words: impl fmt::Display) -> Self {
        let mut text = Self { bytes: [0; _], len: 0 };
        _ = write!(text, "{words}");
        text
    }

    pub fn as_str(&self) -> &str {
        str::from_utf8(&self.bytes[..self.len]).unwrap_or_default()
    }
}

impl Write for Text {
    fn write_str(&mut self, words: &str) -> fmt::Result {
        let len = words.floor_char_boundary(Self::CAPACITY - self.len);
        self.bytes[self.len..][..len].copy_from_slice(&words.as_bytes()[..len]);
        self.len += len;
        if len == words.len() { Ok(()) } else { Err(fmt::Error) }
    }
}

impl fmt::Display for Text {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl fmt::Debug for Text {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Debug::fmt(self.as_str(), f)
    }
}

impl Serialize for Text {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        <&str>::deserialize(deserializer).map(Self::of)
    }
}
