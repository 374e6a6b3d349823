//! Commands over a serial line that loses bytes, as a real one does.

use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use anyhow::Result;
use sha2::{Digest, Sha256};
use system_plan::Access;
use trestle::build::Output;
use trestle::run::state::State;
use trestle::run::{Machine, qemu};

use crate::{Lab, Test, case};

pub fn tests() -> Vec<Test> {
    vec![case!(Sel4, commands_survive_a_line_that_loses_bytes)]
}

/// Drops eight bytes, a FIFO's worth, at irregular distances of about 700.
fn carry(mut from: UnixStream, mut to: UnixStream, lost: &AtomicUsize) -> Result<()> {
    let (mut buffer, mut countdown) = ([0; 256], 0);
    while let len @ 1.. = from.read(&mut buffer)? {
        let arrives = |_: &u8| {
            countdown =
                if countdown == 0 { 300 + lost.load(Relaxed) * 37 % 800 } else { countdown - 1 };
            lost.fetch_add((countdown < 8).into(), Relaxed);
            countdown >= 8
        };
        to.write_all(&buffer[..len].iter().copied().filter(arrives).collect::<Vec<_>>())?;
    }
    Ok(())
}

fn commands_survive_a_line_that_loses_bytes(lab: &Lab) -> Result<()> {
    static LOST: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];
    let layout = lab.layout(
        "[vm.guest]\nmemory = '64M'\nshell = true\n[vm.other]\nmemory = '64M'\nshell = true",
    )?;
    let output = lab.builder.sel4_image(lab.sdk()?, &layout, Access::AsDeclared)?;
    let mut board = qemu::virt(
        &State::lock(&lab.path("state"))?
            .peripherals(&layout, &trestle::storage::Reimport::Nothing)?,
        1,
    );
    qemu::load_sel4(&mut board, &output.path(Output::SEL4_IMAGE), layout.board.load_address);
    let _board = lab.start_with_socket(board)?;

    let listener = UnixListener::bind(lab.path("lossy"))?;
    let mut machine = Machine::on_serial_port(&lab.path("lossy"), &layout)?;
    Lab::be_patient(&mut machine);
    let (host, board) = (listener.accept()?.0, UnixStream::connect(lab.path("serial"))?);
    for (ends, lost) in
        [(host.try_clone()?, board.try_clone()?), (board, host)].into_iter().zip(&LOST)
    {
        thread::spawn(move || carry(ends.0, ends.1, lost));
    }

    let text: String = (0..2000).map(|number| format!("{number}\n")).collect();
    for vm in ["guest", "other"] {
        let hash = machine.run(vm, &format!("printf '{text}' | tee -a kept | sha256sum"))?;
        assert_eq!(hash, format!("{:x}  -\n", Sha256::digest(&text)));
        // Once: no command ran twice.
        assert_eq!(machine.run(vm, "cat kept")?, text);
    }
    assert!(LOST.iter().all(|lost| lost.load(Relaxed) > 100));
    Ok(())
}
