//! `sign DEVICE <MESSAGE` prints the signer's signature in hex. DEVICE is the mailbox's `/dev/uioN`,
//! or `/dev/mem` on a kernel without that driver.

#[path = "../../mailbox.rs"]
mod mailbox;

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::time::Duration;

use mailbox::*;
use memmap2::{MmapOptions, MmapRaw};

const PAGE: u64 = 4096;

struct Page(MmapRaw);

impl Page {
    fn word(&self, offset: u64) -> *mut u32 {
        assert!(offset < PAGE && offset.is_multiple_of(4));
        self.0.as_mut_ptr().wrapping_add(offset as usize).cast()
    }

    fn read(&self, offset: u64) -> u32 {
        // SAFETY: the word is mapped and aligned.
        unsafe { self.word(offset).read_volatile() }
    }

    fn write(&self, offset: u64, value: u32) {
        // SAFETY: as above. This instruction is one that a VMM can decode, for the doorbell's sake.
        unsafe { std::arch::asm!("str {:w}, [{}]", in(reg) value, in(reg) self.word(offset)) }
    }
}

/// The physical addresses of the mailbox and of its doorbell, from the device tree.
fn addresses() -> io::Result<[u64; 2]> {
    let mut nodes =
        fs::read_dir("/sys/firmware/devicetree/base")?.flatten().map(|node| node.path());
    let node = nodes
        .find(|node| fs::read(node.join("linux,uio-name")).is_ok_and(|name| name == b"mailbox\0"));
    let cells =
        fs::read(node.ok_or(io::Error::other("this VM has no region named mailbox"))?.join("reg"))?;
    Ok([0, 2].map(|index| u64::from_be_bytes(cells.as_chunks().0[index])))
}

fn main() -> io::Result<()> {
    let path = std::env::args().nth(1).ok_or(io::Error::other("usage: sign DEVICE <MESSAGE"))?;
    let mut message = Vec::new();
    let len = io::stdin().take(MAX_MESSAGE_BYTES as u64 + 1).read_to_end(&mut message)?;
    if len > MAX_MESSAGE_BYTES {
        return Err(io::Error::other(format!("a message has at most {MAX_MESSAGE_BYTES} bytes")));
    }
    message.resize(len.next_multiple_of(4), 0);

    let (mut device, is_uio) =
        (File::options().read(true).write(true).open(&path)?, path != "/dev/mem");
    // There is one mailbox, so clients take turns.
    device.lock()?;
    let offsets = if is_uio { [0, PAGE] } else { addresses()? };
    let [mailbox, doorbell] = offsets
        .map(|at| MmapOptions::new().offset(at).len(PAGE as usize).map_raw(&device).map(Page));
    let (mailbox, doorbell) = (mailbox?, doorbell?);

    for (word, offset) in message.as_chunks().0.iter().zip((MESSAGE..).step_by(4)) {
        mailbox.write(offset, u32::from_ne_bytes(*word));
    }
    let asked = mailbox.read(ANSWERED).wrapping_add(1);
    mailbox.write(MESSAGE_LEN, len as u32);
    mailbox.write(ASKED, asked);
    doorbell.write(0, 1);
    while mailbox.read(ANSWERED) != asked {
        match is_uio {
            // Unmasks the interrupt, and waits for it.
            true => device
                .write_all(&1u32.to_ne_bytes())
                .and_then(|()| device.read_exact(&mut [0; 4]))?,
            false => std::thread::sleep(Duration::from_millis(1)),
        }
    }
    let signature =
        (SIGNATURE..MESSAGE).step_by(4).flat_map(|offset| mailbox.read(offset).to_ne_bytes());
    writeln!(io::stdout(), "{}", signature.map(|byte| format!("{byte:02x}")).collect::<String>())
}
