use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::Command;

use sha2::{Digest, Sha256};
use tempfile::TempDir;
use trestle::host::cache::Cache;
use trestle::host::sdk::{FOLDER, Release};

fn archive() -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join(FOLDER)).unwrap();
    fs::write(folder.path().join(FOLDER).join("VERSION"), "2.4.0\n").unwrap();
    Command::new("tar").current_dir(&folder).args(["-cz", FOLDER]).output().unwrap().stdout
}

/// A release of `good` whose server promises that many bytes, and sends `body`.
fn serve(good: &[u8], body: &[u8]) -> (Release, Cache, TempDir) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/sdk.tar.gz", listener.local_addr().unwrap());
    let header = format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", good.len());
    let response = [header.as_bytes(), body].concat();
    std::thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        BufReader::new(&stream).lines().find(|line| line.as_ref().unwrap().is_empty());
        stream.write_all(&response).unwrap();
    });
    let sha256 = Some(format!("{:x}", Sha256::digest(good)));
    let folder = tempfile::tempdir().unwrap();
    (
        Release { file_name: "sdk.tar.gz".into(), url, sha256 },
        Cache::at(folder.path()).unwrap(),
        folder,
    )
}

#[track_caller]
fn assert_refused(good: &[u8], body: &[u8], cause: &str) {
    let (release, cache, _folder) = serve(good, body);
    let error = release.install(&cache).unwrap_err().to_string();
    let place = cache.root().join("sdk.tar.gz").display().to_string();
    assert!([cause, &release.url, &place].iter().all(|part| error.contains(part)), "{error}");
    let left: Vec<_> =
        fs::read_dir(cache.root()).unwrap().map(|entry| entry.unwrap().file_name()).collect();
    assert_eq!(left, ["locks"]);
}

#[test]
fn a_good_download_is_unpacked_into_the_cache() {
    let good = archive();
    let (release, cache, _folder) = serve(&good, &good);
    assert_eq!(release.install(&cache).unwrap(), cache.root().join(FOLDER));
    assert_eq!(fs::read_to_string(cache.root().join(FOLDER).join("VERSION")).unwrap(), "2.4.0\n");
}

#[test]
fn a_corrupt_download_is_refused() {
    let good = archive();
    let mut corrupt = good.clone();
    corrupt[40] ^= 1;
    assert_refused(&good, &corrupt, "SHA-256");
}

#[test]
fn a_download_cut_short_is_refused() {
    let good = archive();
    assert_refused(&good, &good[..good.len() / 2], "(18)");
}

#[test]
fn an_archive_put_in_the_cache_by_hand_is_used() {
    let good = archive();
    let (release, cache, _folder) = serve(&good, &[]);
    fs::write(cache.root().join("sdk.tar.gz"), &good).unwrap();
    assert!(release.install(&cache).unwrap().join("VERSION").exists());
}

#[test]
fn an_archive_that_cannot_be_checked_is_left_to_the_user() {
    let good = archive();
    let (release, cache, _folder) = serve(&good, &good);
    let error = Release { sha256: None, ..release }.install(&cache).unwrap_err().to_string();
    let place = cache.root().join(FOLDER);
    assert!(error.contains("no SHA-256") && error.contains(place.to_str().unwrap()), "{error}");
    assert!(!place.exists());
}
