//! `unpinned-calls WINDOW IMAGE` wraps an image as `trestle-block` does, and prints what comes of
//! transfers that the module must allow, and of those that it must refuse.
#![expect(unsafe_code, reason = "raw system calls are its job")]

use std::fs::File;
use std::io::{Error, Result};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::ptr::null_mut;

use sel4_virt_sys::module::{IOCTL_TYPE, IOCTL_WRAP_IMAGE, UNPINNED_DEVICE};

const PAGE: usize = 4096;
const READ_WRITE: libc::c_int = libc::PROT_READ | libc::PROT_WRITE;

fn checked<T: PartialOrd + Default>(result: T) -> Result<T> {
    if result < T::default() { Err(Error::last_os_error()) } else { Ok(result) }
}

fn wrap(image: RawFd) -> Result<RawFd> {
    let request = u16::from_be_bytes([IOCTL_TYPE, IOCTL_WRAP_IMAGE]);
    let device = File::open(UNPINNED_DEVICE)?;
    // SAFETY: the argument is a number.
    checked(unsafe { libc::ioctl(device.as_raw_fd(), request.into(), image) })
}

fn read(file: RawFd, buffer: *mut libc::c_void, len: usize) -> Result<isize> {
    // SAFETY: the buffers are mappings that hold no Rust object.
    checked(unsafe { libc::pread(file, buffer, len, 0) })
}

fn write(file: RawFd, buffer: *mut libc::c_void, offset: libc::off_t) -> Result<isize> {
    // SAFETY: the kernel only reads the buffer.
    checked(unsafe { libc::pwrite(file, buffer, PAGE, offset) })
}

fn show<T: std::fmt::Debug>(what: &str, result: Result<T>) {
    println!("{what}: {:?}", result.map_err(|error| error.raw_os_error().unwrap_or(0)));
}

fn main() -> Result<()> {
    let [window, image] = [1, 2].map(|index| std::env::args().nth(index).unwrap_or_default());
    let open = |path, may_write, flags| {
        File::options().read(true).write(may_write).custom_flags(flags).open(path)
    };
    let window = open(&window, true, 0)?;
    // SAFETY: seeking touches no memory.
    let size = checked(unsafe { libc::lseek(window.as_raw_fd(), 0, libc::SEEK_END) })?;
    // The last page, which the guest is not using.
    let offset = size - libc::off_t::try_from(PAGE).map_err(Error::other)?;
    // SAFETY: the kernel picks a free range.
    let map =
        |access, flags, file| unsafe { libc::mmap(null_mut(), PAGE, access, flags, file, offset) };
    let [page, read_only_page] =
        [READ_WRITE, libc::PROT_READ].map(|it| map(it, libc::MAP_SHARED, window.as_raw_fd()));
    let own_page = map(READ_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1);

    let (direct, read_only) =
        (open(&image, true, libc::O_DIRECT)?, open(&image, false, libc::O_DIRECT)?);
    let wrapper = wrap(direct.as_raw_fd())?;
    show("read", read(wrapper, page, PAGE));
    show("write", write(wrapper, read_only_page, 4096));
    show("past the window", read(wrapper, page, 2 * PAGE));
    show("outside a window", read(wrapper, own_page, PAGE));
    show("into a read-only page", read(wrapper, read_only_page, PAGE));
    show("to a read-only image", write(wrap(read_only.as_raw_fd())?, page, 0));
    show("a buffered image", wrap(open(&image, true, 0)?.as_raw_fd()));
    show("a wrapper", wrap(wrapper));
    Ok(())
}
