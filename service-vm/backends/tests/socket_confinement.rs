//! A program of its own, because the filter holds for every thread, and for good.

use backends::Confinement;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketType, socket};

#[test]
fn a_backend_that_may_make_sockets_makes_only_unix_ones() {
    let families = [AddressFamily::UNIX, AddressFamily::INET];
    let attempts = || families.map(|family| socket(family, SocketType::STREAM, None).map(drop));
    assert_eq!(attempts(), [Ok(()); 2]);
    Confinement::CommonCallsAnd(&[libc::SYS_socket]).apply().unwrap();
    assert_eq!(attempts(), [Ok(()), Err(Errno::PERM)]);
}
