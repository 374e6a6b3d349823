//! A tap interface on a Linux bridge.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;

use anyhow::{Context, Result};
use service_manifest::Net;

use crate::sys;

/// The size of `virtio_net_hdr` under VERSION_1.
const HEADER_SIZE: u8 = 12;
/// A Linux bridge takes the lowest address among its ports, so this one never changes it.
const ADDRESS: [u8; 6] = [0xfe, 0xff, 0xff, 0xff, 0xff, 0xff];

/// The interface lasts for as long as the file is open. No frame comes from it before that is used.
pub fn create(net: &Net, guest_mac: [u8; 6]) -> Result<File> {
    let mut options = File::options();
    options.read(true).write(true).custom_flags(libc::O_NONBLOCK);
    let tap = options.open("/dev/net/tun").context("cannot open /dev/net/tun")?;
    sys::create_tap(&tap, &net.tap).context("cannot create it")?;
    sys::set_tap_header_size(&tap, HEADER_SIZE.into()).context("cannot set its header size")?;
    interfaces::set_mac(&net.tap, ADDRESS)?;
    interfaces::set_mtu(&net.tap, net.mtu)?;
    interfaces::join(&net.tap, &net.bridge)?;
    interfaces::pin_mac(&net.tap, guest_mac)?;
    if !net.allows_any_mac {
        interfaces::lock(&net.tap)?;
    }
    Ok(tap)
}
