//! What a backend is sent, and what of it reaches the guest.

use std::io::Read;

use sel4_virt_sys::{Health, feature};
use vhost::vhost_user::message::FrontendReq::*;
use virtio_mmio_front::register as reg;

use crate::support::fake::{self, PROTOCOL, PROTOCOL_FEATURES};
use crate::support::{WINDOW, ring, stand_in};

#[test]
fn a_backend_with_all_64_feature_bits_leaks_none() {
    let (mut rig, _fake) = fake::device_with(stand_in(0), |state| state.features = !0);
    rig.reset();
    assert_eq!(rig.offer().features, feature::CARRIED);
}

#[test]
fn only_implemented_protocol_features_are_negotiated() {
    let (mut rig, fake) = fake::device_with(stand_in(0), |state| state.protocol = !0);
    rig.reset();
    assert_eq!(fake.body::<u64>(SET_PROTOCOL_FEATURES), PROTOCOL);
}

#[test]
fn access_platform_is_never_passed_on() {
    let (mut rig, fake) = fake::device_with(stand_in(0), |state| state.features = !0);
    rig.start();
    rig.forge(|session| session.features |= feature::ACCESS_PLATFORM);
    assert_eq!(rig.offer().health, Health::SERVING);
    assert_eq!(fake.body::<u64>(SET_FEATURES), feature::CARRIED | PROTOCOL_FEATURES);
}

#[test]
fn a_ring_is_started_in_order_and_then_kicked_once() {
    let (mut rig, fake) = fake::device();
    rig.start();
    let requests = fake.requests();
    let start = [
        SET_FEATURES,
        SET_MEM_TABLE,
        SET_VRING_NUM,
        SET_VRING_BASE,
        SET_VRING_ADDR,
        SET_VRING_CALL,
        SET_VRING_KICK,
        SET_VRING_ENABLE,
    ];
    assert!(requests.ends_with(&start), "{requests:?}");
    let mut kicks = [0; 8];
    fake.state().kick.as_ref().unwrap().read_exact(&mut kicks).unwrap();
    assert_eq!(u64::from_ne_bytes(kicks), 1);
}

#[test]
fn ring_addresses_are_user_addresses() {
    let (mut rig, fake) = fake::device();
    rig.start();
    let [_, guest, size, user, offset] = fake.body::<[u64; 5]>(SET_MEM_TABLE);
    assert_eq!((guest, size, offset), (WINDOW.base, WINDOW.size, 0));
    assert_ne!(user, guest);
    let [_, addresses @ ..] = fake.body::<[u64; 4]>(SET_VRING_ADDR);
    let parts = [ring(0).descriptors, ring(0).used, ring(0).available];
    assert_eq!(addresses, parts.map(|part| part - guest + user));
}

#[test]
fn a_backend_without_protocol_features_is_sent_none_of_their_messages() {
    let (mut rig, fake) =
        fake::device_with(stand_in(0), |state| state.features = feature::VERSION_1);
    rig.start();
    assert_eq!(fake.body::<u64>(SET_FEATURES), feature::VERSION_1);
    let requests = fake.requests();
    assert!(requests.contains(&SET_VRING_KICK));
    assert!(!requests.contains(&GET_PROTOCOL_FEATURES) && !requests.contains(&SET_VRING_ENABLE));
}

#[test]
fn a_ring_starts_and_stops_without_disturbing_the_others() {
    let (mut rig, fake) = fake::device();
    rig.start();
    fake.state().messages.clear();
    rig.write_ring(1, ring(1));
    rig.settle();
    rig.write(reg::QUEUE_READY, 0);
    assert!(fake.requests().ends_with(&[SET_VRING_ENABLE, SET_VRING_ENABLE, GET_VRING_BASE]));
    assert!(fake.state().messages.iter().all(|(_, body)| body.first() == Some(&1)));
}

#[test]
fn a_config_change_is_acknowledged_and_interrupts_the_guest() {
    let (mut rig, fake) = fake::device();
    rig.start();
    let generation = rig.page.get(reg::CONFIG_GENERATION);
    fake.state().config[4] = 9;
    let [_, _, len, low, high] = fake.announce_config_change();
    assert_eq!((len, low, high), (8, 0, 0));
    rig.expect_interrupt(reg::CONFIG_CHANGE);
    assert_eq!(rig.page.get(reg::CONFIG + 4), 9);
    assert_ne!(rig.page.get(reg::CONFIG_GENERATION), generation);
}

#[test]
fn a_config_write_can_be_read_back_at_once() {
    let (mut rig, _fake) = fake::device();
    rig.reset();
    rig.write(reg::CONFIG + 4, 0x1234_5678);
    assert_eq!(rig.page.get(reg::CONFIG + 4), 0x1234_5678);
}

#[test]
fn a_write_beyond_the_config_space_is_answered_but_not_sent() {
    let (mut rig, fake) = fake::device();
    rig.reset();
    rig.write(reg::CONFIG + 6, 1);
    assert!(!fake.requests().contains(&SET_CONFIG));
}

#[test]
fn a_ring_outside_the_window_never_reaches_the_backend() {
    let (mut rig, fake) = fake::device();
    rig.start();
    fake.state().messages.clear();
    rig.forge(|session| session.rings[1] = ring(1000));
    assert_eq!((rig.offer().health, fake.requests()), (Health::FAILED, vec![]));
}

#[test]
fn features_that_were_not_offered_fail_the_device() {
    let (mut rig, _fake) = fake::device();
    rig.start();
    rig.forge(|session| session.features |= feature::EVENT_IDX);
    assert_eq!(rig.offer().health, Health::FAILED);
}
