//! PSCI 1.1 calls (Arm DEN 0022).

use crate::low32;

pub const VERSION: i64 = 0x1_0001;
pub const SUCCESS: i64 = 0;
pub const NOT_SUPPORTED: i64 = -1;
pub const INVALID_PARAMETERS: i64 = -2;
pub const ALREADY_ON: i64 = -4;
pub const INVALID_ADDRESS: i64 = -9;
pub const AFFINITY_ON: i64 = 0;
pub const AFFINITY_OFF: i64 = 1;
const NO_TRUSTED_OS: i64 = 2;

const USES_64_BITS: u32 = 1 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    /// A call that only has a result.
    Answer(i64),
    CpuOff,
    CpuOn {
        target: u64,
        entry: u64,
        context: u64,
    },
    AffinityInfo {
        target: u64,
    },
    SystemOff,
    SystemReset,
    WarmReset,
}

impl Call {
    /// Decodes x0 to x3.
    pub fn decode(registers: [u64; 4]) -> Self {
        let function = low32(registers[0]);
        let narrow = |value| if function & USES_64_BITS == 0 { low32(value).into() } else { value };
        let [_, first, second, third] = registers.map(narrow);
        match function {
            0x8400_0000 => Self::Answer(VERSION),
            // A suspend may end at any moment, so at once.
            0x8400_0001 | 0xc400_0001 => Self::Answer(SUCCESS),
            0x8400_0002 => Self::CpuOff,
            0x8400_0003 | 0xc400_0003 => {
                Self::CpuOn { target: first, entry: second, context: third }
            }
            0x8400_0004 | 0xc400_0004 if second == 0 => Self::AffinityInfo { target: first },
            0x8400_0006 => Self::Answer(NO_TRUSTED_OS),
            0x8400_0008 => Self::SystemOff,
            0x8400_0009 => Self::SystemReset,
            0x8400_000a if first == 0x8400_000a => Self::Answer(SUCCESS),
            0x8400_000a => match Self::decode([first, 0, 0, 0]) {
                Self::Answer(NOT_SUPPORTED) => Self::Answer(NOT_SUPPORTED),
                _ => Self::Answer(SUCCESS),
            },
            0x8400_0012 | 0xc400_0012 if low32(first) == 0 => Self::WarmReset,
            0x8400_0004 | 0xc400_0004 | 0x8400_0012 | 0xc400_0012 => {
                Self::Answer(INVALID_PARAMETERS)
            }
            _ => Self::Answer(NOT_SUPPORTED),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn features_names_exactly_the_calls_that_exist() {
        let exists = |&number: &u64| {
            Call::decode([0x8400_000a, 0x8400_0000 + number, 0, 0]) == Call::Answer(SUCCESS)
        };
        assert!((0..32).filter(exists).eq([0, 1, 2, 3, 4, 6, 8, 9, 10, 18]));
    }

    #[test]
    fn a_32_bit_call_ignores_the_upper_halves() {
        let call = Call::decode([0x8400_0003, 7 << 32 | 1, 2, 3]);
        assert_eq!(call, Call::CpuOn { target: 1, entry: 2, context: 3 });
    }
}
