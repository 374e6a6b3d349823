#![no_std]

#[cfg(target_os = "none")]
pub mod machine;

/// Xorshift, so that every run misbehaves in the same way.
pub struct Random(pub u64);

impl Random {
    pub fn word(&mut self) -> u64 {
        self.0 ^= self.0 << 13;
        self.0 ^= self.0 >> 7;
        self.0 ^= self.0 << 17;
        self.0
    }

    /// Often small or all ones, as those mean the most to a device.
    pub fn value(&mut self) -> u64 {
        match self.word() % 4 {
            0 => self.word() % 16,
            1 => u64::MAX,
            _ => self.word(),
        }
    }
}
