//! The promises that docs/security.md makes about the size of things.

use trestle::build::sources;

/// Every crate of ours that the protection domains link, with what it links in turn.
fn linked_by(name: &str, found: &mut Vec<String>) {
    let Some((_, manifest)) = sources::under(&format!("crates/{name}/Cargo.toml")).next() else {
        return;
    };
    if !found.iter().any(|known| known == name) {
        found.push(name.into());
        let dependencies =
            str::from_utf8(manifest).unwrap().split("[dev-dependencies]").next().unwrap();
        dependencies
            .lines()
            .filter_map(|line| line.split(['.', ' ']).next())
            .for_each(|name| linked_by(name, found));
    }
}

#[test]
fn the_trusted_rust_has_under_6000_lines() {
    let mut crates = Vec::new();
    linked_by("pds", &mut crates);
    assert!(crates.iter().any(|name| name == "virtio-mmio-front"));
    let count = |(_, text): sources::File| {
        let before_tests =
            str::from_utf8(text).unwrap().lines().take_while(|&line| line != "#[cfg(test)]");
        before_tests.filter(|line| !line.trim().is_empty()).count()
    };
    let lines: usize = crates
        .iter()
        .map(|name| sources::under(&format!("crates/{name}/src/")).map(count).sum::<usize>())
        .sum();
    println!("{lines} lines in {crates:?}");
    assert!(lines < 6000, "{lines}");
}
