//! Placeholders, such as `{socket}`, in a device type's description.

use std::collections::BTreeMap;

/// By name, without the braces.
pub type Values = BTreeMap<String, String>;

/// Replaces each placeholder that has a value. Other braces stay, and so do any inside a value.
pub fn expand(template: &str, values: &Values) -> String {
    let mut pieces = template.split('{');
    let mut text = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        match piece
            .split_once('}')
            .and_then(|(name, rest)| Some([values.get(name)?.as_str(), rest]))
        {
            Some(parts) => text.extend(parts),
            None => text.extend(["{", piece]),
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_stays_text_and_other_braces_are_kept() {
        let values = [("tag", "{socket}"), ("socket", "/s")].map(|(a, b)| (a.into(), b.into()));
        let expanded = expand(r#"{"path":"{socket}"} {tag} {other} {"#, &values.into());
        assert_eq!(expanded, r#"{"path":"/s"} {socket} {other} {"#);
    }
}
