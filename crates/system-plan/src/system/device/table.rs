//! A device's table in the system file. Its keys depend on its type, so they are read one by one.

use std::collections::BTreeSet;

use serde::de::DeserializeOwned;
use toml::Value;

use crate::device_type::ValueType;
use crate::error::{Source, choices, in_plain_words};
use crate::system::file::DeviceKeys;
use crate::{Error, Spanned};

pub struct Table<'a> {
    pub source: &'a Source,
    pub type_name: Spanned<String>,
    keys: DeviceKeys,
}

impl<'a> Table<'a> {
    pub fn new(source: &'a Source, keys: Spanned<DeviceKeys>) -> Result<Self, Error> {
        let type_name = Spanned::new(keys.span(), String::new());
        let table = Self { source, type_name, keys: keys.into_inner() };
        let type_name = table.get("type")?.ok_or_else(|| table.error("a device needs `type`"))?;
        Ok(Self { type_name, ..table })
    }

    /// An error about the device as a whole.
    pub fn error(&self, message: impl std::fmt::Display) -> Error {
        self.source.at(&self.type_name, message)
    }

    pub fn has(&self, key: &str) -> bool {
        self.keys.contains_key(key)
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<Spanned<T>>, Error> {
        let Some(value) = self.keys.get(key) else { return Ok(None) };
        match T::deserialize(value.get_ref().clone()) {
            Ok(typed) => Ok(Some(Spanned::new(value.span(), typed))),
            Err(error) => {
                Err(self.source.at(value, format!("`{key}`: {}", in_plain_words(error.message()))))
            }
        }
    }

    pub fn value<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, Error> {
        Ok(self.get(key)?.map(Spanned::into_inner))
    }

    /// A list of texts, each with the place of the whole.
    pub fn texts(&self, key: &str) -> Result<Vec<Spanned<String>>, Error> {
        let Some(list) = self.get::<Vec<String>>(key)? else { return Ok(Vec::new()) };
        Ok(list.get_ref().iter().map(|text| Spanned::new(list.span(), text.clone())).collect())
    }

    /// The keys in `tolerated` are allowed too, but never suggested.
    pub fn allow_only(&self, known: &[&str], tolerated: &[&str]) -> Result<(), Error> {
        let is_allowed = |key: &str| known.contains(&key) || tolerated.contains(&key);
        let unknown = self.keys.keys().filter(|key| !is_allowed(key.get_ref()));
        let Some(key) = unknown.min_by_key(|key| key.span().start) else { return Ok(()) };
        let hint = choices(key.get_ref(), known.iter().copied());
        Err(self.source.at(key, format!("a {} device has no `{key}`; {hint}", self.type_name)))
    }

    /// The value of one of the type's own keys, or else `default`, as the text of its placeholder.
    pub fn own_key(
        &self,
        key: &str,
        value_type: &ValueType,
        default: Option<String>,
    ) -> Result<String, Error> {
        let given = match value_type {
            ValueType::Text { .. } | ValueType::I2cClients => self.value::<String>(key)?,
            // With or without quotes.
            _ => self
                .value::<Value>(key)?
                .map(|it| it.as_str().map_or(it.to_string(), |text| text.trim().into())),
        };
        let text = given.or(default);
        let text = text.ok_or_else(|| self.error(format!("this device needs `{key}`")))?;
        let number = text.parse::<i64>().ok();
        let rule = match value_type {
            _ if text.contains('\0') => "have no NUL".into(),
            ValueType::Text { starts_with: Some(start), .. } if !text.starts_with(start) => {
                format!("start with {start}")
            }
            ValueType::Text { max_bytes: Some(max), .. } if !(1..=*max).contains(&text.len()) => {
                format!("have 1 to {max} bytes")
            }
            ValueType::Number { min, max } if number.is_none_or(|it| it < *min || it > *max) => {
                format!("be a number from {min} to {max}")
            }
            ValueType::OneOf(numbers) if number.is_none_or(|it| !numbers.contains(&it)) => {
                format!("be one of {numbers:?}")
            }
            ValueType::I2cClients => match check_i2c_clients(&text) {
                Ok(()) => return Ok(text),
                Err(rule) => rule,
            },
            ValueType::Text { .. } => return Ok(text),
            _ => return Ok(number.unwrap_or_default().to_string()),
        };
        let span = self.keys.get(key).map_or(self.type_name.span(), Spanned::span);
        Err(self.source.error(Some(span), format!("`{key}` must {rule}")))
    }
}

/// Returns the rule that `text` breaks.
fn check_i2c_clients(text: &str) -> Result<(), String> {
    const FORM: &str = "be an adapter's name and then addresses, such as \"my adapter:32:80\"";
    let (mut names, mut addresses) = (BTreeSet::new(), BTreeSet::new());
    for adapter in text.trim().split(',') {
        let parts = adapter.split_once(':').filter(|(name, _)| !name.trim().is_empty());
        let (name, clients) = parts.ok_or(FORM)?;
        if !names.insert(name.trim()) {
            return Err(format!("name the adapter `{}` only once", name.trim()));
        }
        for client in clients.split(':') {
            let Ok(address @ 0..=127) = client.parse::<u8>() else {
                return Err(format!("have decimal addresses from 0 to 127, not `{client}`"));
            };
            // The guest sees one bus, however many adapters there are.
            if !addresses.insert(address) {
                return Err(format!("have the address {address} only once"));
            }
        }
    }
    Ok(())
}
