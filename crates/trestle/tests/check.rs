//! `check` on a machine that has built nothing.

use std::fs::{self, File};
use std::process::Command;

use system_plan::DEFAULT_SYSTEM;

/// Its output, or its refusal. `ballast` is a file of that many MiB.
fn check(text: &str, ballast: u64, options: &[&str]) -> Result<String, String> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("system.toml"), text).unwrap();
    File::create(folder.path().join("ballast")).unwrap().set_len(ballast << 20).unwrap();
    let mut tool = Command::new(env!("CARGO_BIN_EXE_trestle"));
    // With no PATH, it can fetch and build nothing.
    tool.env_clear().env("XDG_CACHE_HOME", folder.path()).current_dir(&folder);
    let output = tool.arg("check").args(options).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() {
        Ok(text(output.stdout))
    } else {
        Err(text(output.stdout) + &text(output.stderr))
    }
}

fn crowd(guests: u32, memory: &str, more: impl Fn(u32) -> String) -> String {
    (0..guests).map(|it| format!("[vm.g{it}]\nmemory = '{memory}'\n{}\n", more(it))).collect()
}

const BALLAST: &str = "files = { '/ballast' = 'ballast' }";

#[test]
fn the_default_system_fits_every_board_with_no_reservation() {
    for options in [&[][..], &["--board", "rpi4"], &["--board", "rpi4", "--model", "1gb"]] {
        let report = check(DEFAULT_SYSTEM, 0, options).unwrap();
        assert!(!report.contains("Not counted") && !report.contains("cannot"), "{report}");
    }
}

#[test]
fn guests_with_the_same_software_share_it_and_others_do_not() {
    assert!(check(&crowd(6, "164M", |_| BALLAST.into()), 40, &[]).unwrap().contains("fits"));
    let each_its_own = crowd(6, "164M", |it| format!("files = {{ '/{it}' = 'ballast' }}"));
    let refusal = check(&each_its_own, 40, &[]).unwrap_err();
    assert!(refusal.contains("qemu-virt can load 240 MiB"), "{refusal}");
}

#[test]
fn a_vm_that_cannot_unpack_its_files_is_named() {
    let refusal = check(&crowd(1, "64M", |_| BALLAST.into()), 20, &[]).unwrap_err();
    assert!(refusal.contains("system.toml:2: g0 needs 100 MiB of `memory`"), "{refusal}");
    assert!(refusal.contains("unbuilt parts"), "{refusal}");
    assert!(check(&crowd(1, "100M", |_| BALLAST.into()), 20, &[]).is_ok());
}

#[test]
fn the_boot_image_takes_ram_from_the_vms() {
    let system = crowd(1, "1300M", |_| BALLAST.into());
    assert!(check(&system, 1, &[]).is_ok());
    let refusal = check(&system, 100, &[]).unwrap_err();
    assert!(refusal.contains("seL4 and the boot image take 272 MiB"), "{refusal}");
}

#[test]
fn a_service_vm_needs_memory_for_the_memory_that_it_serves() {
    let system = |memory| {
        format!(
            "[service.io]\nmemory = '64M'\n[vm.g]\nmemory = '{memory}'\nshared_memory = 'all'\n\
             device = [{{ type = 'net' }}]"
        )
    };
    let options = ["--board", "rpi4", "--model", "8gb"];
    assert!(check(&system("256M"), 0, &options).is_ok());
    assert!(check(&system("3G"), 0, &options).unwrap_err().contains("io needs"));
}

#[test]
fn a_large_region_of_small_pages_is_refused() {
    let system = |size| {
        crowd(2, "64M", |_| "regions = ['r']".into()) + &format!("[region.r]\nsize = '{size}'")
    };
    assert!(check(&system("256M"), 0, &[]).is_ok());
    assert!(check(&system("255M"), 0, &[]).unwrap_err().contains("a multiple of 2 MiB"));
}

#[test]
fn packages_of_unknown_size_are_named() {
    let report = check(&crowd(1, "64M", |_| "packages = ['gdb', 'fio']".into()), 0, &[]).unwrap();
    assert!(report.contains("only a build can tell their sizes: fio, gdb."), "{report}");
}

#[test]
fn a_system_for_a_larger_pi_than_qemu_has_is_told_so() {
    let report = check(&crowd(1, "2G", |_| String::new()), 0, &["--board", "rpi4"]).unwrap();
    assert!(report.contains("`run-qemu` cannot run it") && report.contains("g0 needs 2 GiB"));
}

#[test]
fn json_has_the_findings_or_the_place_of_the_error() {
    let parse = |text: String| serde_json::from_str::<serde_json::Value>(&text).unwrap();
    let found = parse(check(DEFAULT_SYSTEM, 0, &["--json"]).unwrap());
    assert!(found["ok"] == true && found["vms"][1]["devices"][0]["window"] == 20 << 20, "{found}");
    assert!(found["volumes"][0]["serial"] == "guest.img" && found["warnings"][0].is_null());
    let found = parse(check("[vm.a]\nmemroy = '1G'", 0, &["--json"]).unwrap_err());
    assert!(found["ok"] == false && found["error"]["line"] == 2, "{found}");
}
