//! `stepper ROUNDS` steps a child through a routine that often, as an ordinary user's debugger does.
//! For each round it prints the index of each instruction that the child stopped at.
#![expect(unsafe_code, reason = "ptrace, and the routine")]

use std::ptr::null_mut;

/// Where `user_pt_regs` has the PC.
const PC: usize = 32;
const BREAKPOINT: u32 = 0xd420_0000;

// x0 is a page that has not been touched. The routine lies across a page boundary.
std::arch::global_asm!(
    ".balign 4096",
    ".skip 4096 - 4 * 4",
    "routine:",
    "   brk #0",
    "   mov x9, #2",
    "1: subs x9, x9, #1",
    "   b.ne 1b",
    "   str x9, [x0]",
    "   cbnz x9, 1b",
    "   tbz x9, #40, 2f",
    "   udf #0",
    "2: mov x10, x30",
    "   bl 3f",
    "   mov x8, #172", // getpid
    "   svc #0",
    "   adr x9, 3f",
    "   blr x9",
    "   b 4f",
    "3: ret",
    "4: mov x30, x10",
    "   brk #0",
    "   ret",
);

unsafe extern "C" {
    fn routine(page: *mut libc::c_void);
}

struct Child(libc::pid_t);

impl Child {
    fn start() -> Self {
        // SAFETY: there is one thread, and the child only runs the routine on pages of its own.
        unsafe {
            let child = Self(libc::fork());
            if child.0 == 0 {
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                libc::ptrace(libc::PTRACE_TRACEME, 0, 0, 0);
                let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
                loop {
                    routine(libc::mmap(null_mut(), 4096, libc::PROT_WRITE, flags, -1, 0));
                }
            }
            child
        }
    }

    fn request(&self, request: libc::c_int, address: usize, data: *mut libc::iovec) {
        // SAFETY: `data` is null, or describes a buffer of the caller's.
        assert_eq!(unsafe { libc::ptrace(request, self.0, address, data) }, 0);
    }

    fn move_registers(&self, request: libc::c_int, registers: &mut [usize; 34]) {
        let (iov_base, iov_len) = (registers.as_mut_ptr().cast(), size_of_val(registers));
        self.request(request, 1, &mut libc::iovec { iov_base, iov_len });
    }

    /// Returns the registers at the next trap.
    fn wait(&self) -> [usize; 34] {
        let (mut status, mut registers) = (0, [0; _]);
        // SAFETY: it writes one int.
        unsafe { libc::waitpid(self.0, &mut status, 0) };
        assert!(libc::WIFSTOPPED(status) && libc::WSTOPSIG(status) == libc::SIGTRAP, "{status:#x}");
        self.move_registers(libc::PTRACE_GETREGSET, &mut registers);
        registers
    }

    fn skip_breakpoint(&self, mut registers: [usize; 34]) {
        registers[PC] += 4;
        self.move_registers(libc::PTRACE_SETREGSET, &mut registers);
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let rounds: u32 = std::env::args().nth(1).unwrap_or_default().parse()?;
    // SAFETY: these take no pointers.
    assert!(unsafe { libc::setuid(1000) == 0 && libc::prctl(libc::PR_SET_DUMPABLE, 1) == 0 });
    let (child, start) = (Child::start(), routine as *const () as usize);
    for _ in 0..rounds {
        child.skip_breakpoint(child.wait());
        let mut stops = Vec::new();
        let last = loop {
            child.request(libc::PTRACE_SINGLESTEP, 0, null_mut());
            let registers = child.wait();
            stops.push((registers[PC] - start) / 4);
            // SAFETY: the child's code is this program's.
            if unsafe { (registers[PC] as *const u32).read() } == BREAKPOINT {
                break registers;
            }
        };
        println!("{stops:?}");
        child.skip_breakpoint(last);
        child.request(libc::PTRACE_CONT, 0, null_mut());
    }
    Ok(())
}
