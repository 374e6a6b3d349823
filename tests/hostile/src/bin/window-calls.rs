//! `window-calls FILE` maps a window as a backend does, and makes the system calls on it that look
//! behind an address for its page.
#![expect(unsafe_code, reason = "raw system calls are its job")]

use std::io::{Error, Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::ptr::null_mut;

const PAGE: usize = 4096;

fn futex(address: usize, operation: libc::c_int, value: u32, seconds: i64) -> Result<i64, Error> {
    let timeout = libc::timespec { tv_sec: seconds, tv_nsec: 1_000_000 };
    // SAFETY: the address is mapped, and the kernel only reads the time-out.
    match unsafe { libc::syscall(libc::SYS_futex, address, operation, value, &timeout) } {
        -1 => Err(Error::last_os_error()),
        result => Ok(result),
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let path = std::env::args().nth(1).unwrap_or_default();
    let mut file = std::fs::File::options().read(true).write(true).open(path)?;
    let size = usize::try_from(file.seek(SeekFrom::End(0))?)?;
    let (access, descriptor) = (libc::PROT_READ | libc::PROT_WRITE, file.as_raw_fd());
    // SAFETY: the kernel picks a free range.
    let map = || unsafe { libc::mmap(null_mut(), size, access, libc::MAP_SHARED, descriptor, 0) };
    // The last page, which the guest is not using.
    let [first, second] = [map(), map()].map(|start| start.addr() + size - PAGE);

    println!("{:?}", futex(first, libc::FUTEX_WAIT, 0, 0).map_err(|error| error.kind()));
    let sleeper = std::thread::spawn(move || futex(first, libc::FUTEX_WAIT, 0, 100));
    while futex(second, libc::FUTEX_WAKE, 1, 0)? == 0 {
        std::thread::sleep(std::time::Duration::from_millis(50));
        assert_eq!(
            futex(second - PAGE, libc::FUTEX_WAKE, 1, 0)?,
            0,
            "another page's futex woke it"
        );
    }
    println!("{:?}", sleeper.join().expect("it does not panic")?);

    // Whether they succeed does not matter, only that they return.
    let (page, mut pipe) = (first as *mut libc::c_void, [0; 2]);
    let buffer = libc::iovec { iov_base: page, iov_len: PAGE };
    // SAFETY: each works on one page of the mapping, or on `pipe`.
    unsafe {
        (0..26).for_each(|advice| _ = libc::madvise(page, PAGE, advice));
        libc::mlock(page, PAGE);
        libc::msync(page, PAGE, libc::MS_SYNC);
        libc::mincore(page, PAGE, pipe.as_mut_ptr().cast());
        libc::pipe(pipe.as_mut_ptr());
        libc::vmsplice(pipe[1], &buffer, 1, libc::SPLICE_F_GIFT);
        libc::mprotect(page, PAGE, libc::PROT_READ);
    }
    std::fs::read("/proc/self/smaps")?;
    println!("all returned");
    Ok(())
}
