//! A tap interface on a Linux bridge.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixDatagram;

use anyhow::{Context, Result};

use crate::sys::{self, InterfaceRequest as Request, interface_ioctl};

/// The size of `virtio_net_hdr` under VERSION_1.
const HEADER_SIZE: libc::c_int = 12;
/// A Linux bridge takes the lowest address among its ports, so this one never changes it.
const ADDRESS: [u8; 6] = [0xfe, 0xff, 0xff, 0xff, 0xff, 0xff];

/// The interface lasts for as long as the file is open.
pub fn create(name: &str, bridge: &str) -> Result<File> {
    let mut options = File::options();
    options.read(true).write(true).custom_flags(libc::O_NONBLOCK);
    let tap = options.open("/dev/net/tun").context("cannot open /dev/net/tun")?;
    let mode = u16::try_from(libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR)?;
    interface_ioctl(&tap, Request::CreateTap, name, &mode.to_ne_bytes())
        .context("cannot create it")?;
    sys::set_tap_header_size(&tap, HEADER_SIZE).context("cannot set its header size")?;

    // Any socket carries interface requests.
    let socket = UnixDatagram::unbound()?;
    let ask = |request, name, value: &[u8]| interface_ioctl(&socket, request, name, value);
    let address = [&libc::ARPHRD_ETHER.to_ne_bytes()[..], &ADDRESS].concat();
    ask(Request::SetAddress, name, &address).context("cannot set its address")?;
    ask(Request::GetIndex, name, &[])
        .and_then(|index| ask(Request::AddToBridge, bridge, &index))
        .with_context(|| format!("cannot add it to {bridge}"))?;
    let [first, second, ..] = ask(Request::GetFlags, name, &[]).context("cannot read its flags")?;
    let flags = u16::from_ne_bytes([first, second]) | u16::try_from(libc::IFF_UP)?;
    ask(Request::SetFlags, name, &flags.to_ne_bytes()).context("cannot bring it up")?;
    Ok(tap)
}
