//! Sizes as people write them. Every unit is a power of two: `512M`, `512MB` and `512 MiB` agree.

use std::fmt;
use std::str::FromStr;

use serde::de::{self, Deserialize, Deserializer, Visitor};

const PREFIXES: [&str; 5] = ["", "K", "M", "G", "T"];
const LIMIT: u128 = 8 << 40;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(pub u64);

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let malformed = || format!("`{text}` is not a size; write one like \"512MiB\" or \"1.5G\"");
        let upper = text.trim().to_uppercase();
        let (number, unit) = upper.split_at(upper.find(char::is_alphabetic).ok_or_else(malformed)?);
        let prefix = unit.strip_suffix('B').unwrap_or(unit);
        let prefix = prefix.strip_suffix('I').filter(|rest| !rest.is_empty()).unwrap_or(prefix);
        let power = PREFIXES.iter().position(|&known| known == prefix).ok_or_else(malformed)?;
        let (whole, fraction) = number.trim().split_once('.').unwrap_or((number.trim(), ""));
        let digits: u64 = format!("{whole}{fraction}").parse().map_err(|_| malformed())?;
        let scale = u32::try_from(fraction.len()).ok().and_then(|len| 10u128.checked_pow(len));
        match (u128::from(digits) << (10 * power)).div_ceil(scale.ok_or_else(malformed)?) {
            bytes @ 1..=LIMIT => u64::try_from(bytes).map(Self).map_err(|_| malformed()),
            _ => Err(format!("`{text}` is not between 1 byte and 8 TiB")),
        }
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let is_whole = |&power: &usize| self.0 != 0 && self.0.is_multiple_of(1 << (10 * power));
        match (1..PREFIXES.len()).rfind(is_whole) {
            Some(power) => f.pad(&format!("{} {}iB", self.0 >> (10 * power), PREFIXES[power])),
            None => f.pad(&format!("{} bytes", self.0)),
        }
    }
}

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Text;

        impl Visitor<'_> for Text {
            type Value = Size;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a size with its unit, in quotes, such as \"512MiB\"")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Size, E> {
                text.parse().map_err(E::custom)
            }
        }

        deserializer.deserialize_str(Text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_read_as_people_mean_them() {
        for text in ["512M", "512 MiB", "512mb", " 512Mi ", "0.5G", "524288k", "512\u{a0}MB"] {
            assert_eq!(text.parse(), Ok(Size(512 << 20)), "{text}");
        }
    }

    #[test]
    fn ambiguous_and_absurd_sizes_are_refused() {
        for text in ["512", "1,5G", "G", "-1G", "0M", "1GiBs", "1iB", "9T", "1e3M", "1.2.3M"] {
            assert!(text.parse::<Size>().unwrap_err().contains(text), "{text}");
        }
    }
}
