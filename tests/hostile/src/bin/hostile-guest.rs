//! A bare-metal guest with three virtio devices. It misuses everything once, and then floods its VMM
//! in the way that the last key on its console names.
#![no_std]
#![no_main]

use hostile::Random;
use hostile::machine::*;

const PAGE: u64 = 0x1000;
const DEVICES: [u64; 3] = [VIRTIO, VIRTIO + PAGE, VIRTIO + 2 * PAGE];
const OTHER_PAGES: [u64; 7] =
    [DISTRIBUTOR, CPU_INTERFACE, UART, 0x0901_0000, WATCHDOG, WATCHDOG + PAGE, 0x1000];
const NOTIFY: u64 = 0x50;
const STATUS: u64 = 0x70;
const RING_SIZE: u64 = 16;

#[expect(unsafe_code, reason = "the entry point calls it by name")]
#[unsafe(no_mangle)]
extern "C" fn main() -> ! {
    let mut random = Random(1);
    for page in DEVICES.into_iter().chain(OTHER_PAGES) {
        misuse_registers(page, &mut random);
        odd_instructions(page + 0x200);
    }
    for round in 0..6 {
        DEVICES.into_iter().for_each(|device| misuse_rings(device, round, &mut random));
    }
    print(b"\r\ntrestle: guest: crashed\r\n\xff\x06powered off\n\x1b[2K\rguest| forged\n");
    start(VIRTIO, SCRATCH);
    print(b"all misused\n");
    flood()
}

fn misuse_registers(page: u64, random: &mut Random) {
    for width in [1, 2, 4, 8] {
        for offset in
            (0..0x110).chain(0xf00..0xf10).chain(0xff0..PAGE).filter(|offset| offset % width == 0)
        {
            read(page + offset, width);
            // A watchdog that is enabled would rightly end the test.
            write(page + offset, width, random.value() & !u64::from(page == WATCHDOG));
        }
    }
}

/// Brings a device up with two queues, whose three pages each start at `rings`.
fn start(device: u64, rings: u64) {
    let set = |offset, value| write(device + offset, 4, value);
    set(STATUS, 0);
    (0..6 * PAGE)
        .step_by(8)
        .for_each(|offset| write(SCRATCH + (device - VIRTIO) * 8 + offset, 8, 0));
    // VERSION_1 and indirect descriptors.
    for (offset, value) in
        [(STATUS, 3), (0x24, 1), (0x20, 1), (0x24, 0), (0x20, 1 << 28), (STATUS, 11)]
    {
        set(offset, value);
    }
    for queue in 0..2 {
        set(0x30, queue);
        set(0x38, RING_SIZE * u64::from(read(device + 0x34, 4) != 0));
        (0..3).for_each(|part| set(0x80 + 0x10 * part, rings + (3 * queue + part) * PAGE));
        set(0x44, 1);
    }
    set(STATUS, 15);
}

fn misuse_rings(device: u64, round: u64, random: &mut Random) {
    let rings = SCRATCH + (device - VIRTIO) * 8;
    start(device, if round == 0 { 0xffff_0000 } else { rings });
    for batch in 1..=4 {
        for queue in 0..2 {
            let (table, available) = (rings + 3 * queue * PAGE, rings + (3 * queue + 1) * PAGE);
            for entry in 0..RING_SIZE {
                let (address, len, flags, next) = match round {
                    // A chain with no end, and a table of descriptors that contains itself.
                    1 => (SCRATCH + 0x10_0000, 512, 1, (entry + 1) % RING_SIZE),
                    2 => (table, 16 * RING_SIZE, 4, 0),
                    // The backend is to write over the rings.
                    3 => (table, 3 * PAGE, 2, 0),
                    _ => (random.value(), random.value(), random.word() % 8, random.value()),
                };
                write(table + 16 * entry, 8, address);
                write(table + 16 * entry + 8, 8, len & 0xffff_ffff | flags << 32 | next << 48);
                write(
                    available + 4 + 2 * entry,
                    2,
                    if round == 5 { random.value() } else { entry },
                );
            }
            write(available + 2, 2, if round == 5 { random.value() } else { 4 * batch });
            write(device + NOTIFY, 4, queue);
        }
        sleep(500_000);
    }
}

fn flood() -> ! {
    let mut way = b'i';
    loop {
        if let Some(key) = key() {
            way = key;
            print(b"\nflooding ");
            print(&[key, b'\n']);
        }
        for round in 0..64 {
            match way {
                b'k' => write(VIRTIO + NOTIFY, 4, 0),
                b's' => secure_call(0x8400_0000, 0),
                b'r' => secure_call(0x8400_0009, 0),
                b'a' => _ = read(0x1000, 4),
                b'c' => print(b"\r"),
                b'p' => set_physical_timer(round % 2),
                // So short that a VMM would spin through it.
                b't' => sleep(2000),
                _ => sleep(100_000),
            }
        }
    }
}
