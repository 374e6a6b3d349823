//! The boards' UARTs. The firmware or the loader has set the baud rate.

use console_wire::Serial;
use microkit_rt::memory::Registers;
use pds::mapped;
use vm_config::pd::Uart;

/// A bit in a status register, and the value that it has when the UART is ready.
struct Ready(u32, bool);

/// Where one kind of UART keeps the few things that we use.
struct Layout {
    data: u64,
    status: u64,
    can_receive: Ready,
    can_send: Ready,
    interrupt_enable: u64,
    receive_interrupts: u32,
    send_interrupts: u32,
}

const PL011: Layout = Layout {
    data: 0x00,
    status: 0x18,
    can_receive: Ready(1 << 4, false),
    can_send: Ready(1 << 5, false),
    interrupt_enable: 0x38,
    receive_interrupts: 1 << 4 | 1 << 6,
    send_interrupts: 1 << 5,
};

/// The BCM2711's mini UART. Its datasheet has the two interrupt bits the wrong way round, and
/// omits the third, without which it does not interrupt on receiving.
const BCM_MINI: Layout = Layout {
    data: 0x00,
    status: 0x14,
    can_receive: Ready(1 << 0, true),
    can_send: Ready(1 << 5, true),
    interrupt_enable: 0x04,
    receive_interrupts: 1 << 0 | 1 << 2,
    send_interrupts: 1 << 1,
};

pub struct Driver {
    registers: Registers,
    layout: &'static Layout,
}

impl Driver {
    pub fn new(uart: Uart) -> Self {
        let (address, layout) = match uart {
            Uart::Pl011 { address } => (address, &PL011),
            Uart::BcmMini { address } => (address, &BCM_MINI),
        };
        Self { registers: mapped::device(address), layout }
    }

    pub fn interrupt_on(&self, receive: bool, send: bool) {
        let receive = if receive { self.layout.receive_interrupts } else { 0 };
        let send = if send { self.layout.send_interrupts } else { 0 };
        self.registers.write(self.layout.interrupt_enable, receive | send);
    }

    fn is(&self, &Ready(bit, when): &Ready) -> bool {
        (self.registers.read(self.layout.status) & bit != 0) == when
    }
}

impl Serial for Driver {
    fn receive(&mut self) -> Option<u8> {
        let ready = self.is(&self.layout.can_receive);
        ready.then(|| self.registers.read(self.layout.data).to_le_bytes()[0])
    }

    fn send(&mut self, byte: u8) -> bool {
        let ready = self.is(&self.layout.can_send);
        if ready {
            self.registers.write(self.layout.data, byte.into());
        }
        ready
    }
}
