//! Errors that point at a line of the system file.

use std::fmt;
use std::ops::Range;

use crate::Spanned;

#[derive(Debug)]
pub struct Error {
    pub file: String,
    /// Its number, from 1, and its text.
    pub line: Option<(usize, String)>,
    pub message: String,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.line {
            None => write!(f, "{}: {}", self.file, self.message),
            Some((number, text)) => {
                write!(f, "{}:{number}: {}\n    {text}", self.file, self.message)
            }
        }
    }
}

impl std::error::Error for Error {}

/// A system file's name and text.
#[derive(Clone, Debug)]
pub(crate) struct Source {
    pub name: String,
    pub text: String,
}

impl Source {
    pub fn error(&self, span: Option<Range<usize>>, message: impl fmt::Display) -> Error {
        let line = span.and_then(|span| self.text.get(..span.start)).map(|before| {
            let index = before.matches('\n').count();
            let text: String =
                self.text.lines().nth(index).unwrap_or("").chars().take(200).collect();
            (index + 1, text.trim().into())
        });
        Error { file: self.name.clone(), line, message: message.to_string() }
    }

    pub fn at<T>(&self, value: &Spanned<T>, message: impl fmt::Display) -> Error {
        self.error(Some(value.span()), message)
    }
}

/// Suggests the likeliest of `known`, or else lists them.
pub(crate) fn choices<'a>(wrong: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let known: Vec<&str> = known.into_iter().collect();
    let likeness = |name: &&&str| strsim::jaro(&wrong.to_lowercase(), name);
    match known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))) {
        Some(best) if likeness(&best) > 0.8 => format!("did you mean `{best}`?"),
        Some(_) => format!("the choices are `{}`", known.join("`, `")),
        None => "there are none".into(),
    }
}

/// The same where there are too many to list.
pub(crate) fn suggestion<'a>(wrong: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let distances = known.into_iter().map(|name| (strsim::osa_distance(wrong, name), name));
    let nearest = distances.min().filter(|(distance, _)| *distance <= 2);
    nearest.map(|(_, name)| format!("; did you mean `{name}`?")).unwrap_or_default()
}

/// Rewords what serde says of a value of the wrong type, as it uses Rust's names for types.
pub(crate) fn in_plain_words(message: &str) -> String {
    // What toml says where it looked for one of several words.
    if message == "wanted string or table" {
        return "expected a word in quotes".into();
    }
    if let Some((wrong, rest)) =
        message.strip_prefix("unknown field `").and_then(|it| it.split_once('`'))
    {
        return format!(
            "unknown field `{wrong}`; {}",
            choices(wrong, rest.split('`').skip(1).step_by(2))
        );
    }
    let parts = |prefix| message.strip_prefix(prefix)?.rsplit_once(", expected ");
    let Some((found, wanted)) = parts("invalid type: ").or_else(|| parts("invalid value: ")) else {
        return message.into();
    };
    let (kind, value) = found.split_once(['`', '"']).unwrap_or((found, ""));
    let value = value.strip_suffix(['`', '"']).unwrap_or(value);
    let wanted = match (wanted.trim_start_matches("a nonzero "), kind) {
        ("u8" | "u16" | "u32" | "u64", "integer ") => {
            let is_small = value == "0" || value.starts_with('-');
            return format!("{value} is too {}", if is_small { "small" } else { "large" });
        }
        ("u8" | "u16" | "u32" | "u64", _) => "a whole number",
        ("a sequence", _) => "a list in square brackets",
        ("a map", _) => "a table",
        ("a boolean", _) => "true or false",
        ("a string", _) => "a string in quotes",
        _ => wanted,
    };
    let found = match kind {
        "sequence" => "a list".into(),
        "map" => "a table".into(),
        "string " => format!("the string \"{value}\""),
        "integer " | "floating point " | "boolean " => value.into(),
        _ => found.into(),
    };
    format!("expected {wanted}, not {found}")
}
