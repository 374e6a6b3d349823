//! Each promise in docs/security.md has to name a test that exists.

use trestle::build::sources;

fn is_a_test(name: &str) -> bool {
    let host = ["", "#[ignore = \"needs root and a loop device\"]\n"]
        .map(|condition| format!("#[test]\n{condition}fn {name}("));
    let system = format!("(Sel4, {name}");
    let mut files = sources::under("").filter_map(|(_, bytes)| str::from_utf8(bytes).ok());
    files.any(|text| {
        let is_listed = [")", ","].iter().any(|end| text.contains(&format!("{system}{end}")));
        is_listed || host.iter().any(|form| text.replace("    ", "").contains(form))
    })
}

#[test]
fn every_promise_names_a_test() {
    let page = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/security.md");
    let page = std::fs::read_to_string(page).unwrap();
    let section = page.split("\n## ").find(|section| section.starts_with("Promises")).unwrap();
    let tables = section.split("\n\n").filter_map(|it| it.strip_prefix("| Promise | Test |\n"));
    let rows: Vec<&str> = tables.flat_map(str::lines).filter(|it| it.starts_with("| ")).collect();
    assert!(!rows.is_empty());
    for row in rows {
        let tests = row.rsplit('|').nth(1).unwrap();
        let names: Vec<&str> = tests.split('`').skip(1).step_by(2).collect();
        assert!(!names.is_empty(), "no test is named: {row}");
        names.into_iter().for_each(|name| assert!(is_a_test(name), "there is no test {name}"));
    }
}
