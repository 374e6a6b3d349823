//! Keeps a guest to its own IP addresses, so that it cannot draw a neighbour's traffic to itself.
//!
//! A filter in the kernel checks each frame. The guard follows the DHCP server's replies to the
//! guest, and writes that filter anew when the lease changes.

mod bpf;
mod lease;
mod rules;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;
use lease::Lease;
use nix::ifaddrs::getifaddrs;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use rules::{REFUSAL_BYTES, Rules};
use sel4_virt_sys::Memo;
use service_manifest::Net;

use crate::sys;

const FRAMES_IN_A_TURN: usize = 16;

/// Every guard's lease, with its network. The first holder keeps an address, as a DHCP server gives
/// it to whoever claims to be the same client.
fn leased() -> MutexGuard<'static, BTreeSet<(String, Ipv4Addr)>> {
    static LEASED: Mutex<BTreeSet<(String, Ipv4Addr)>> = Mutex::new(BTreeSet::new());
    LEASED.lock().unwrap_or_else(PoisonError::into_inner)
}

pub struct Guard<'a> {
    net: &'a Net,
    mac: [u8; 6],
    lease: Option<Lease>,
    sightings: OwnedFd,
    expiry: TimerFd,
    /// One refusal is logged for each lease.
    has_complained: bool,
}

impl<'a> Guard<'a> {
    pub fn new(net: &'a Net, mac: [u8; 6]) -> Result<Self> {
        let flags = SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC;
        let sightings = socket(AddressFamily::Packet, SockType::Raw, flags, None)?;
        let flags = TimerFlags::TFD_NONBLOCK | TimerFlags::TFD_CLOEXEC;
        let expiry = TimerFd::new(ClockId::CLOCK_MONOTONIC, flags)?;
        let guard = Self { net, mac, lease: None, sightings, expiry, has_complained: false };
        if !net.allows_any_ip {
            interfaces::close(&net.tap)?;
        }
        guard.apply()?;
        sys::watch_interface(&guard.sightings, interfaces::index(&net.tap)?)?;
        Ok(guard)
    }

    pub fn watched(&self) -> [RawFd; 2] {
        [self.sightings.as_raw_fd(), self.expiry.as_fd().as_raw_fd()]
    }

    /// The memo keeps the lease across restarts of the service VM. Returns anything to log.
    pub fn attend(&mut self, memo: &mut Memo) -> Result<Option<String>> {
        let mut remark = None;
        if memo.lease != self.lease_words() {
            let [address, seconds] = memo.lease;
            let lease = Lease { address: address.into(), seconds };
            remark = self.change_lease(Some(lease).filter(|_| seconds != 0))?;
        }
        if self.expiry.wait().is_ok() {
            self.change_lease(None)?;
        }
        let mut frame = [0; 2048];
        for _ in 0..FRAMES_IN_A_TURN {
            let Ok(len) = nix::unistd::read(&self.sightings, &mut frame) else { break };
            let latest = match Lease::granted_by(&frame[..len]) {
                Some(lease) => self.change_lease(Some(lease))?,
                None if len == REFUSAL_BYTES => self.complain()?,
                None => None,
            };
            remark = latest.or(remark);
        }
        memo.lease = self.lease_words();
        Ok(remark)
    }

    fn lease_words(&self) -> [u32; 2] {
        self.lease.map_or([0; _], |lease| [lease.address.to_bits(), lease.seconds])
    }

    fn change_lease(&mut self, lease: Option<Lease>) -> Result<Option<String>> {
        let [old, new] = [self.lease, lease].map(|lease| lease.map(|lease| lease.address));
        let entry = |address| (self.net.bridge.clone(), address);
        if let Some(address) = new.filter(|_| new != old)
            && (self.is_reserved(address)? || !leased().insert(entry(address)))
        {
            return Ok(Some(format!(
                "the guest may not use its lease of {address}: another VM has that"
            )));
        }
        self.lease = lease;
        let time = Duration::from_secs(lease.map_or(0, |lease| lease.seconds.into()));
        self.expiry.set(Expiration::OneShot(time.into()), TimerSetTimeFlags::empty())?;
        if new != old {
            self.has_complained = false;
            self.apply()?;
            old.map(|address| leased().remove(&entry(address)));
        }
        Ok(None)
    }

    fn is_reserved(&self, address: Ipv4Addr) -> Result<bool> {
        let own = getifaddrs()?.filter(|interface| interface.interface_name == self.net.bridge);
        let mut own = own.filter_map(|interface| Some(interface.address?.as_sockaddr_in()?.ip()));
        Ok(self.net.others_addresses.contains(&address) || own.any(|own| own == address))
    }

    fn complain(&mut self) -> Result<Option<String>> {
        if std::mem::replace(&mut self.has_complained, true) {
            return Ok(None);
        }
        self.apply()?;
        let remark = "dropped a frame that is not from the guest's own address, or that only a router \
                      may send; see `address` and `any_ip` in the system file";
        Ok(Some(remark.into()))
    }

    fn apply(&self) -> Result<()> {
        let leased = self.lease.map(|lease| lease.address);
        let rules = Rules {
            mac: self.mac,
            addresses: self.net.address.into_iter().chain(leased).collect(),
        };
        let is_filtered = !self.net.allows_any_ip;
        if is_filtered {
            interfaces::admit_only(&self.net.tap, &rules.admission())?;
        }
        Ok(sys::attach_filter(
            &self.sightings,
            &rules.sightings(is_filtered && !self.has_complained),
        )?)
    }
}
