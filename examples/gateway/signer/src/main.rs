//! A protection domain that signs what is in its mailbox, with a key that no VM maps.
#![no_std]
#![no_main]

#[path = "../../mailbox.rs"]
mod mailbox;

use ed25519_dalek::{Signer, SigningKey};
use mailbox::*;
use microkit_rt::memory::{self, Registers};
use microkit_rt::{Channel, Handler};

const CLIENT: Channel = Channel(0);

// The system file names these, and the build sets each to an address.
#[unsafe(no_mangle)]
static mut MAILBOX: u64 = 1;
#[unsafe(no_mangle)]
static mut KEY: u64 = 1;

microkit_rt::protection_domain!(Notary::new());

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    microkit_rt::cpu::abort()
}

struct Notary {
    mailbox: Registers,
    key: SigningKey,
}

impl Notary {
    fn new() -> Self {
        // SAFETY: a page is mapped at each, and nobody writes the key's.
        let (mailbox, seed) = unsafe {
            (
                Registers::new((&raw const MAILBOX).read_volatile()),
                memory::constant((&raw const KEY).read_volatile(), 32),
            )
        };
        Self { mailbox, key: SigningKey::try_from(seed).expect("it has 32 bytes") }
    }
}

impl Handler for Notary {
    fn notified(&mut self, _channels: u64) {
        let asked = self.mailbox.read(ASKED);
        // A copy, as a message that changed while it was being signed would give the key away.
        let mut message = [0; MAX_MESSAGE_BYTES];
        let len = message.len().min(self.mailbox.read(MESSAGE_LEN) as usize);
        for (word, offset) in message.as_chunks_mut().0.iter_mut().zip((MESSAGE..).step_by(4)) {
            *word = self.mailbox.read(offset).to_ne_bytes();
        }
        let signature = self.key.sign(&message[..len]).to_bytes();
        for (word, offset) in signature.as_chunks().0.iter().zip((SIGNATURE..).step_by(4)) {
            self.mailbox.write(offset, u32::from_ne_bytes(*word));
        }
        self.mailbox.write(ANSWERED, asked);
        CLIENT.notify();
    }
}
