use std::fs;

use serde_json::Value;

fn validate(text: &str) -> Result<(), String> {
    let (mut compiler, mut schemas) = (boon::Compiler::new(), boon::Schemas::new());
    compiler.add_resource("urn:trestle:system", system_plan::system::schema()).unwrap();
    let schema = compiler.compile("urn:trestle:system", &mut schemas).unwrap();
    schemas
        .validate(&toml::from_str::<Value>(text).unwrap(), schema)
        .map_err(|it| format!("{it:#}"))
}

#[test]
fn every_example_agrees_with_the_schema() {
    let folders = ["images/examples", "images/systems"]
        .map(|it| fs::read_dir(format!("../../{it}")).unwrap());
    let files = folders.into_iter().flatten().map(|file| file.unwrap().path());
    let files = files.filter(|path| path.extension().is_some_and(|end| end == "toml"));
    for file in files.chain(["../../examples/gateway/gateway.toml".into()]) {
        assert_eq!(validate(&fs::read_to_string(&file).unwrap()), Ok(()), "{}", file.display());
    }
}

#[test]
fn the_schema_refuses_wrong_keys_and_values() {
    for line in [
        "memroy = '1G'",
        "memory = '512'",
        "restart = 'often'",
        "services = [{ command = 'a', usr = 'b' }]",
        "device = [{ type = 'blok' }]",
        "device = [{ type = 'net', image = 'a' }]",
        "device = [{ type = 'block', backend = 'passt' }]",
        "device = [{ type = 'vsock', cid = 2 }]",
    ] {
        assert!(validate(&format!("[vm.a]\n{line}")).is_err(), "{line}");
    }
}

#[test]
fn every_key_has_help() {
    let (schema, mut keys) = (system_plan::system::schema(), 0);
    let mut left = vec![&schema];
    while let Some(value) = left.pop() {
        for (key, described) in value["properties"].as_object().into_iter().flatten() {
            assert!(
                described["description"].as_str().is_some_and(|help| !help.is_empty()),
                "{key}"
            );
            keys += 1;
        }
        left.extend(value.as_object().into_iter().flat_map(|it| it.values()));
        left.extend(value.as_array().into_iter().flatten());
    }
    assert!(keys > 100);
}
