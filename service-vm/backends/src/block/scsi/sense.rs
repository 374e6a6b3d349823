//! Why a command failed (SPC-3, 4.5).

const MEDIUM_ERROR: u8 = 3;
const ILLEGAL_REQUEST: u8 = 5;
const DATA_PROTECT: u8 = 7;

#[derive(Clone, Copy)]
pub struct Sense {
    key: u8,
    additional_code: u8,
}

impl Sense {
    pub const NONE: Self = Self { key: 0, additional_code: 0 };
    pub const WRITE_ERROR: Self = Self { key: MEDIUM_ERROR, additional_code: 0x0c };
    pub const READ_ERROR: Self = Self { key: MEDIUM_ERROR, additional_code: 0x11 };
    pub const INVALID_OPCODE: Self = Self { key: ILLEGAL_REQUEST, additional_code: 0x20 };
    pub const OUT_OF_RANGE: Self = Self { key: ILLEGAL_REQUEST, additional_code: 0x21 };
    pub const INVALID_FIELD: Self = Self { key: ILLEGAL_REQUEST, additional_code: 0x24 };
    pub const INVALID_PARAMETER: Self = Self { key: ILLEGAL_REQUEST, additional_code: 0x26 };
    pub const SAVING_UNSUPPORTED: Self = Self { key: ILLEGAL_REQUEST, additional_code: 0x39 };
    pub const WRITE_PROTECTED: Self = Self { key: DATA_PROTECT, additional_code: 0x27 };

    /// In the fixed format.
    pub fn data(self) -> [u8; 18] {
        const CURRENT_ERROR: u8 = 0x70;
        const ADDITIONAL_LEN: u8 = 10;
        let Self { key, additional_code: code } = self;
        [CURRENT_ERROR, 0, key, 0, 0, 0, 0, ADDITIONAL_LEN, 0, 0, 0, 0, code, 0, 0, 0, 0, 0]
    }
}
