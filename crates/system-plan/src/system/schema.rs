//! The system file's JSON Schema, for editors.

use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde_json::Value;

use super::file;

/// A size with its unit, such as "512MiB" or "1.5G". Every unit is a power of two.
#[derive(JsonSchema)]
#[schemars(rename = "Size")]
pub struct SizeText(
    #[schemars(regex(pattern = r"^\s*[0-9.]+\s*[A-Za-z]+\s*$"))]
    #[expect(dead_code, reason = "only its schema is used")]
    String,
);

pub(super) fn restart(_: &mut SchemaGenerator) -> Schema {
    json_schema!({ "enum": ["never", "on-failure", "always"] })
}

/// In draft 7, which editors' TOML extensions read.
pub fn schema() -> Value {
    let settings = SchemaSettings::draft07().with_transform(RecursiveTransform(forbid_null));
    settings.into_generator().into_root_schema_for::<file::System>().to_value()
}

/// TOML has no null: an optional key is left out.
fn forbid_null(schema: &mut Schema) {
    if let Some(Value::Array(types)) = schema.get_mut("type") {
        types.retain(|name| name != "null");
    }
    if let Some(Value::Array(choices)) = schema.get_mut("anyOf") {
        choices.retain(|choice| choice["type"] != "null");
    }
    if schema.get("default").is_some_and(Value::is_null) {
        schema.remove("default");
    }
}
