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

/// Returns a file for each of its queues. The interface lasts for as long as those are open, and no
/// frame comes from it before they are used.
pub fn create(net: &Net, guest_mac: [u8; 6]) -> Result<Vec<File>> {
    let queues = (0..net.queue_pairs).map(|_| open_queue(net)).collect::<Result<_>>()?;
    interfaces::set_mac(&net.tap, ADDRESS)?;
    interfaces::set_mtu(&net.tap, net.mtu)?;
    interfaces::join(&net.tap, &net.bridge)?;
    interfaces::pin_mac(&net.tap, guest_mac)?;
    if !net.allows_any_mac {
        interfaces::lock(&net.tap)?;
    }
    Ok(queues)
}

fn open_queue(net: &Net) -> Result<File> {
    let mut options = File::options();
    options.read(true).write(true).custom_flags(libc::O_NONBLOCK);
    let tap = options.open("/dev/net/tun").context("cannot open /dev/net/tun")?;
    sys::create_tap(&tap, &net.tap, net.queue_pairs > 1).context("cannot create it")?;
    sys::set_tap_header_size(&tap, HEADER_SIZE.into()).context("cannot set its header size")?;
    Ok(tap)
}
