//! A program of its own, because the filter holds for every thread, and for good.

use std::fs::File;
use std::io::ErrorKind::PermissionDenied;
use std::os::unix::net::UnixDatagram;
use std::process::Command;

#[test]
fn a_confined_process_can_open_nothing_and_start_nothing() {
    let attempts = || {
        let results = [
            File::open("/").map(drop),
            UnixDatagram::unbound().map(drop),
            Command::new("true").status().map(drop),
        ];
        results.map(|result| result.map_err(|error| error.kind()))
    };
    assert_eq!(attempts(), [Ok(()); 3]);
    backends::confine().unwrap();
    assert_eq!(attempts(), [Err(PermissionDenied); 3]);
}
