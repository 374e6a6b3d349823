//! The net backend, between a hostile driver and any packets.

use backends::answer_net_commands;
use fake_driver::WRITE;
use fake_driver::rigs::{MERGED, NetRig, pattern, queued, ring};

use crate::input::Input;
use crate::ring::{SIZE, add_chain, damage, new_driver, work_until_idle};

const HEADER_LEN: usize = 12;

pub fn run(bytes: &[u8]) {
    let input = &mut Input(bytes);
    let features = input.pick(&[0, MERGED]);
    let mut rig = NetRig::with_event_idx(SIZE, features, input.one_in(2));
    let mut control = new_driver(&rig.window);
    let mut commands = ring(&control);
    while !input.is_empty() {
        match input.below::<u8>(19) {
            0..4 => add_chain(input, &mut rig.rx, &[], WRITE, &[]),
            4..7 => add_chain(input, &mut rig.tx, &[], 0, &[]),
            7 => damage(input, &mut rig.rx),
            8 => damage(input, &mut rig.tx),
            // A full socket drops the packet, as a tap does.
            9..12 => _ = rig.wire.send(&vec![input.any(); packet_len(input)]),
            12 => resume(&mut rig, input.below(2), features, input.one_in(2)),
            16 => {
                let (command, status) = ([4, 0, input.any(), 0], rig.window.writable(1));
                add_chain(input, &mut control, &[rig.window.readable(&command)], 0, &[status]);
            }
            17 => damage(input, &mut control),
            18 => _ = answer_net_commands(&mut commands, |count| count <= 4),
            _ => {
                work_until_idle(&mut rig.net);
                assert!(rig.sent().iter().all(|packet| packet.len() >= HEADER_LEN));
            }
        }
    }
    check_works_after_reset(rig, features);
}

fn packet_len(input: &mut Input) -> usize {
    input.mostly(&[1u16, 12, 72, 1526, 9000]) as usize * input.pick(&[1, 1, 1, 2])
}

fn resume(rig: &mut NetRig, queue: usize, features: u64, is_polled: bool) {
    crate::ring::resume(&mut rig.net, queue, [&rig.rx, &rig.tx][queue], features, is_polled);
}

fn check_works_after_reset(mut rig: NetRig, features: u64) {
    [rig.rx, rig.tx] = [(); 2].map(|()| new_driver(&rig.window));
    (0..2).for_each(|queue| resume(&mut rig, queue, features, false));
    _ = (queued(&rig.tap), rig.sent());
    let (packet, room) = (pattern(60), rig.post(1, 60)[0]);
    rig.tx.add(&[rig.window.readable(&packet)]);
    rig.arrive(&packet);
    assert_eq!(rig.window.read(room)[HEADER_LEN..], packet[HEADER_LEN..]);
    assert_eq!(rig.sent(), [packet]);
}
