//! `scribbler ROUNDS ADDRESS...` writes at random all over these pages of physical memory.
#![expect(unsafe_code, reason = "writing to memory that is not ours is its job")]

use std::os::fd::AsRawFd;

use hostile::Random;

const WORDS: usize = 1024;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let numbers =
        std::env::args().skip(1).map(|word| word.parse()).collect::<Result<Vec<i64>, _>>()?;
    let memory = std::fs::File::options().read(true).write(true).open("/dev/mem")?;
    let (access, descriptor) = (libc::PROT_READ | libc::PROT_WRITE, memory.as_raw_fd());
    // SAFETY: the kernel picks a free range.
    let map = |&address| unsafe {
        libc::mmap(std::ptr::null_mut(), 4 * WORDS, access, libc::MAP_SHARED, descriptor, address)
    };
    let (pages, mut random): (Vec<_>, _) = (numbers[1..].iter().map(map).collect(), Random(1));
    assert!(!pages.contains(&libc::MAP_FAILED));
    for _ in 0..numbers[0] {
        for page in &pages {
            // Mostly the signals and the sequence, at the start of each half.
            let reach = if random.word() % 2 == 0 { 8 } else { WORDS / 2 };
            let word = usize::try_from(random.word())? % reach
                + usize::try_from(random.word() % 2)? * WORDS / 2;
            // SAFETY: the word is inside the mapping.
            unsafe {
                page.cast::<u32>()
                    .add(word)
                    .write_volatile(u32::try_from((random.value() >> 32) ^ (random.word() % 4))?)
            };
        }
        // Going idle makes the VMM pass on whatever the signals now say.
        std::thread::sleep(std::time::Duration::from_micros(100));
    }
    Ok(())
}
