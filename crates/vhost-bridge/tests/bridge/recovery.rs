//! Backends that die, hang or never start.

use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use sel4_virt_sys::feature;
use service_manifest::{Carries, Hang, Recovery, ServedDevice};
use vhost::vhost_user::message::FrontendReq::{self, *};
use virtio_mmio_front::register as reg;

use crate::support::fake::{self, Fake, PROTOCOL_FEATURES};
use crate::support::{MIB, PATIENCE, PROGRAMS, Rig, custom, disk, queues, stand_in};

const IMPATIENT: Hang = Hang { request_seconds: 0, ping_seconds: None };
const SHORT_DEADLINE: Duration = Duration::from_secs(1);

fn in_order_disk() -> ServedDevice {
    let disk = disk("disk", MIB);
    ServedDevice { launch: stand_in(60).launch, recovery: Recovery::Resume, ..disk }
}

fn mute_at(request: FrontendReq, deadline: Duration) -> (Rig, Fake) {
    let mut rig = Rig::new();
    let fake = Fake::listen(&rig);
    fake.state().mute_at = Some(request);
    rig.serve(stand_in(0), deadline);
    (rig, fake)
}

#[test]
fn a_backend_that_cannot_start_fails_the_device() {
    for command in [&["/nonexistent"][..], &["false"], &[]] {
        let mut rig = Rig::serving(custom(command, 0));
        rig.reset();
        rig.expect_failure();
    }
}

#[test]
fn a_backend_that_never_listens_fails_the_device() {
    let mut rig = Rig::new();
    rig.serve(custom(&["sleep", "600"], 0), SHORT_DEADLINE);
    rig.expect_failure();
}

#[test]
fn a_mute_backend_fails_the_device() {
    mute_at(GET_FEATURES, SHORT_DEADLINE).0.expect_failure();
}

#[test]
fn a_missing_acknowledgement_fails_the_device() {
    mute_at(SET_BACKEND_REQ_FD, SHORT_DEADLINE).0.expect_failure();
}

#[test]
fn a_mute_backend_stalls_no_other_device() {
    let (mute, _fake) = mute_at(GET_FEATURES, 10 * PATIENCE);
    fake::device().0.start();
    assert!(mute.link.front_end().read().is_err());
}

#[test]
fn a_reset_tries_a_failed_backend_again() {
    let (mut rig, fake) = mute_at(GET_FEATURES, SHORT_DEADLINE);
    rig.expect_failure();
    fake.state().mute_at = None;
    rig.start();
}

#[test]
fn a_backend_that_ignores_sigterm_is_killed_before_a_reset_completes() {
    let mut rig = Rig::serving(disk("d", MIB));
    rig.start();
    let (backend, _) = rig.backend();
    kill(backend, Signal::SIGSTOP).unwrap();
    rig.reset();
    assert!(kill(backend, None).is_err());
}

#[test]
fn a_reconnect_repeats_the_handshake_with_the_protocol_features_bit() {
    let (mut rig, fake) = fake::device();
    rig.start();
    let first = fake.requests();
    fake.hang_up();
    rig.expect_interrupt(reg::USED_BUFFER);
    assert_eq!(fake.requests(), first);
    assert_eq!(fake.body::<u64>(SET_FEATURES), feature::VERSION_1 | PROTOCOL_FEATURES);
}

#[test]
fn an_in_order_backend_resumes_at_the_used_index() {
    let (mut rig, fake) = fake::device_with(in_order_disk(), |_| {});
    rig.start();
    rig.set_indices(9, 5);
    fake.hang_up();
    rig.expect_interrupt(reg::USED_BUFFER);
    assert_eq!(fake.body::<[u32; 2]>(SET_VRING_BASE), [0, 5]);
}

fn stateful() -> ServedDevice {
    ServedDevice { recovery: Recovery::None, ..stand_in(8) }
}

fn file_server() -> (Rig, Fake) {
    let mut rig = Rig::new();
    let fake = Fake::listen(&rig);
    rig.serve(stateful(), PATIENCE);
    rig.start();
    (rig, fake)
}

#[test]
fn a_backend_that_holds_state_is_not_replaced_even_when_idle() {
    let (mut rig, fake) = file_server();
    fake.hang_up();
    rig.expect_failure();
}

#[test]
fn a_backend_that_leaves_requests_unanswered_is_replaced() {
    let mut rig = Rig::new();
    let fake = Fake::listen(&rig);
    rig.serve(ServedDevice { hang: IMPATIENT, ..in_order_disk() }, PATIENCE);
    rig.start();
    rig.set_indices(9, 5);
    rig.expect_interrupt(reg::USED_BUFFER);
    assert_eq!(fake.body::<[u32; 2]>(SET_VRING_BASE), [0, 5]);
}

#[test]
fn a_new_bridge_resumes_a_running_session() {
    let (mut rig, fake) = fake::device_with(in_order_disk(), |_| {});
    rig.start();
    rig.set_indices(9, 5);
    // A bridge's death would end its backend, and so that one's lease.
    std::fs::remove_file(rig.directory.path().join("run/guest.0.lease")).unwrap();
    rig.serve(in_order_disk(), PATIENCE);
    rig.expect_interrupt(reg::USED_BUFFER);
    assert_eq!(fake.body::<[u32; 2]>(SET_VRING_BASE), [0, 5]);
}

#[test]
fn a_new_bridge_does_not_guess_at_a_backends_state() {
    let (mut rig, _fake) = file_server();
    rig.serve(stateful(), PATIENCE);
    rig.expect_failure();
}

#[test]
fn a_reset_waits_for_the_children_of_a_backend_too() {
    let child_is_wanted = tempfile::NamedTempFile::new().unwrap();
    let wanted = child_is_wanted.path().display();
    let script = format!(
        "if [ -e {wanted} ]; then (trap '' TERM; exec sleep 600) & echo $! >>{{run}}/children; fi
         exec {PROGRAMS}/stand-in --socket {{socket}}"
    );
    let (mut rig, _fake) = fake::device_with(custom(&["sh", "-c", &script], 8), |_| {});
    rig.start();
    let children = std::fs::read_to_string(rig.directory.path().join("run/guest.0/children"));
    let child = Pid::from_raw(children.unwrap().lines().last().unwrap().parse().unwrap());
    assert!(kill(child, None).is_ok());
    // A child of the next backend would outlive the test, and hold its output open.
    drop(child_is_wanted);
    rig.reset();
    assert!(kill(child, None).is_err());
}

#[test]
fn a_backend_that_hangs_each_time_fails_the_device() {
    let device = ServedDevice { queues: queues(Carries::Requests), hang: IMPATIENT, ..stand_in(8) };
    let (mut rig, _fake) = fake::device_with(device, |_| {});
    rig.start();
    rig.set_indices(9, 5);
    rig.expect_failure();
}

#[test]
fn a_backend_that_is_owed_nothing_still_has_to_answer_the_bridge() {
    let hang = Hang { request_seconds: 30, ping_seconds: Some(1) };
    let (mut rig, fake) = fake::device_with(ServedDevice { hang, ..stateful() }, |_| {});
    rig.start();
    fake.state().mute_at = Some(GET_FEATURES);
    rig.expect_failure();
}
