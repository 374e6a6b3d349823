//! A raw socket on one of the service VM's CAN interfaces.

#![expect(unsafe_code, reason = "rustix has neither CAN's address nor its options")]

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;

use libc::{c_int, socklen_t};
use nix::errno::Errno;
use rustix::net::{AddressFamily, Protocol, SocketFlags, SocketType, netdevice, sockopt};

/// The kernel gives as much of this as it allows. It holds frames while the backend is not running.
const RECEIVE_BUFFER_LEN: usize = 4 << 20;

pub struct Bus {
    /// It does not block, and does not receive the frames that it sent.
    pub socket: File,
    pub carries_fd: bool,
}

impl Bus {
    pub fn open(interface: &str) -> io::Result<Self> {
        let raw = libc::CAN_RAW.cast_unsigned().try_into().ok().map(Protocol::from_raw);
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let socket = rustix::net::socket_with(AddressFamily::CAN, SocketType::RAW, flags, raw)?;
        let index = netdevice::name_to_index(&socket, interface)?;
        let mtu = fs::read_to_string(format!("/sys/class/net/{interface}/mtu"))?;
        let carries_fd = mtu.trim().parse::<usize>().map_err(io::Error::other)? >= libc::CANFD_MTU;
        sockopt::set_socket_recv_buffer_size(&socket, RECEIVE_BUFFER_LEN)?;

        let (fd, wants_fd) = (socket.as_raw_fd(), c_int::from(carries_fd));
        let (level, option) = (libc::SOL_CAN_RAW, libc::CAN_RAW_FD_FRAMES);
        let len = len_of(&wants_fd)?;
        // SAFETY: the pointer and the length are those of `wants_fd`.
        Errno::result(unsafe {
            libc::setsockopt(fd, level, option, (&raw const wants_fd).cast(), len)
        })?;

        // SAFETY: the address is made of integers.
        let mut address: libc::sockaddr_can = unsafe { std::mem::zeroed() };
        address.can_family = AddressFamily::CAN.as_raw();
        address.can_ifindex = index.cast_signed();
        // SAFETY: the pointer and the length are those of `address`.
        Errno::result(unsafe { libc::bind(fd, (&raw const address).cast(), len_of(&address)?) })?;
        Ok(Self { socket: socket.into(), carries_fd })
    }
}

fn len_of<T>(value: &T) -> io::Result<socklen_t> {
    size_of_val(value).try_into().map_err(io::Error::other)
}
