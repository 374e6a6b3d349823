use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// virtio-blk's limit.
const SERIAL_BYTES: usize = 20;
const SERIAL_HASH_BYTES: usize = 6;
const MAX_BASE_BYTES: usize = 200;
const ROOTS: &str = ".trestle-roots/";
const SEALED_ENDING: &str = ".sealed";

/// What the system file calls a disk or a folder: its whole path, so that `alice/data` and
/// `bob/data` differ, and in one spelling, so that `./data/` and `data` do not.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Name(String);

impl FromStr for Name {
    type Err = String;

    fn from_str(path: &str) -> Result<Self, String> {
        let parts: Vec<&str> = path.split('/').filter(|part| !["", "."].contains(part)).collect();
        let has_base = parts.last().is_some_and(|it| *it != ".." && it.len() <= MAX_BASE_BYTES);
        if !has_base || path.contains(char::is_control) {
            return Err(format!("the path must end in a name of at most {MAX_BASE_BYTES} bytes"));
        }
        let root = if path.starts_with('/') { "/" } else { "" };
        Ok(Self(format!("{root}{}", parts.join("/"))))
    }
}

impl Name {
    /// Of the disk that the tool builds from a guest's `container` or `root`.
    pub fn of_root(guest: &str) -> Self {
        Self(format!("{ROOTS}{guest}.root"))
    }

    /// With `[update]` a root is *sealed* with a hash tree, and each version is a volume of its own.
    pub fn of_sealed_root(hash: &str) -> Self {
        Self(format!("{ROOTS}{hash:.32}{SEALED_ENDING}"))
    }

    pub fn is_sealed_root(&self) -> bool {
        self.is_root() && self.0.ends_with(SEALED_ENDING)
    }

    /// Such a disk has nothing that a guest wrote, so the tool replaces and deletes it unasked.
    pub fn is_root(&self) -> bool {
        self.0.starts_with(ROOTS)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The last part of the path.
    pub fn base(&self) -> &str {
        self.0.rsplit('/').next().unwrap_or_default()
    }

    /// The disk's serial number: the name itself if udev would leave that as it is, or else its
    /// start, a `+` and a hash.
    pub fn serial(&self) -> String {
        if self.0.len() <= SERIAL_BYTES && self.0.chars().all(is_plain) {
            return self.0.clone();
        }
        let hash = Sha256::digest(&self.0);
        let hash: String = hash[..SERIAL_HASH_BYTES].iter().map(|it| format!("{it:02x}")).collect();
        format!("{}+{hash}", plain_start(self.base(), SERIAL_BYTES - hash.len() - 1))
    }
}

fn is_plain(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || "._-".contains(letter)
}

/// The first letters of `text` that mean nothing to any tool.
pub(crate) fn plain_start(text: &str, len: usize) -> String {
    text.chars().filter(|&letter| is_plain(letter)).take(len).collect()
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn name(path: &str) -> Name {
        path.parse().unwrap()
    }

    #[test]
    fn spellings_of_one_path_are_one_name() {
        for path in ["./a/data", "a//data/", "a/./data/."] {
            assert_eq!(name(path).as_str(), "a/data");
        }
        assert_eq!(name("//a/data").as_str(), "/a/data");
        assert!(["", ".", "/", "a/..", "a\nb"].iter().all(|path| path.parse::<Name>().is_err()));
    }

    #[test]
    fn names_that_start_or_end_alike_have_different_serials() {
        let long = "a".repeat(SERIAL_BYTES);
        let paths = ["d.img", "a/d.img", "b/d.img", "d .img", &long, &format!("{long}1"), "é", "è"];
        let serials: BTreeSet<String> = paths.iter().map(|path| name(path).serial()).collect();
        assert_eq!(serials.len(), paths.len());
        assert!(serials.iter().all(|serial| serial.len() <= SERIAL_BYTES));
    }

    /// Guests find their disks by these, so they may never change.
    #[test]
    fn serials_are_fixed() {
        assert_eq!(name("data.img").serial(), "data.img");
        assert_eq!(name("alice/data.img").serial(), "data.im+79f06d1559cf");
    }
}
