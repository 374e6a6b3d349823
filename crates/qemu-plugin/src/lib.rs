//! A QEMU plugin that lets an emulated core sleep while it waits for another in seL4.
//!
//! seL4 hands its kernel lock to waiting cores in strict order, and they spin until then. Each core
//! is a thread of QEMU. If the host has put the next core's thread aside, the others spin away whole
//! time slices of the host's, for each entry to the kernel.
//!
//! This file finds the kernel's waits by their instructions. It changes nothing that the board sees.

#![expect(unsafe_code, reason = "QEMU's interface is C")]

mod waiting;

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicI32, Ordering};

/// Where seL4 16 and 17 have their code when they run as a hypervisor.
const KERNELS: [Range<u64>; 2] = [0x80_0000_0000..0x81_0000_0000, 0xff_c000_0000..0xff_c020_0000];

/// In each turn of the kernel's waiting loops.
const DMB_ISHLD: u32 = 0xd503_39bf;
/// These two go with a store that another core may be waiting for.
const DMB_ISH: u32 = 0xd503_3bbf;
const STLR: u32 = 0x889f_fc00;
const STLR_OPERANDS: u32 = 0x4000_03ff;
/// Leaves the kernel, with the lock given up.
const ERET: u32 = 0xd69f_03e0;

const READS_NO_REGISTERS: c_int = 0;

type Handle = *mut c_void;
type OnExecution = extern "C" fn(core: c_uint, data: Handle);

unsafe extern "C" {
    fn qemu_plugin_register_vcpu_tb_trans_cb(id: u64, callback: extern "C" fn(u64, Handle));
    fn qemu_plugin_tb_vaddr(block: Handle) -> u64;
    fn qemu_plugin_tb_n_insns(block: Handle) -> usize;
    fn qemu_plugin_tb_get_insn(block: Handle, index: usize) -> Handle;
    fn qemu_plugin_insn_haddr(instruction: Handle) -> *const u32;
    fn qemu_plugin_register_vcpu_insn_exec_cb(
        instruction: Handle,
        callback: OnExecution,
        flags: c_int,
        data: Handle,
    );
    fn dlsym(library: Handle, name: *const c_char) -> Handle;
}

#[unsafe(export_name = "qemu_plugin_version")]
static INTERFACE_VERSION: AtomicI32 = AtomicI32::new(1);

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = choose_version;

/// QEMU 8 takes no version above 1, and QEMU 9 none below 2. Our calls are the same in both.
extern "C" fn choose_version() {
    // SAFETY: a null handle searches the whole program, and the name is a C string.
    let new_in_2 = unsafe { dlsym(null_mut(), c"qemu_plugin_num_vcpus".as_ptr()) };
    if !new_in_2.is_null() {
        INTERFACE_VERSION.store(2, Ordering::Relaxed);
    }
}

#[unsafe(no_mangle)]
extern "C" fn qemu_plugin_install(
    id: u64,
    _info: Handle,
    _count: c_int,
    _options: Handle,
) -> c_int {
    // SAFETY: `id` is the one that QEMU has given this plugin.
    unsafe { qemu_plugin_register_vcpu_tb_trans_cb(id, on_translation) };
    0
}

extern "C" fn on_translation(_id: u64, block: Handle) {
    // SAFETY: the block and its instructions are valid during this call. An instruction's host
    // address is null, or that of its four aligned bytes in the board's RAM.
    unsafe {
        let address = qemu_plugin_tb_vaddr(block);
        if !KERNELS.iter().any(|kernel| kernel.contains(&address)) {
            return;
        }
        for index in 0..qemu_plugin_tb_n_insns(block) {
            let instruction = qemu_plugin_tb_get_insn(block, index);
            let callback: OnExecution = match qemu_plugin_insn_haddr(instruction).as_ref() {
                Some(&DMB_ISHLD) => on_spin,
                Some(&DMB_ISH) => on_store,
                Some(word) if word & !STLR_OPERANDS == STLR => on_store,
                Some(&ERET) => on_leave,
                _ => continue,
            };
            qemu_plugin_register_vcpu_insn_exec_cb(
                instruction,
                callback,
                READS_NO_REGISTERS,
                null_mut(),
            );
        }
    }
}

extern "C" fn on_spin(core: c_uint, _: Handle) {
    waiting::spin(core);
}

extern "C" fn on_store(_: c_uint, _: Handle) {
    waiting::note_store();
}

extern "C" fn on_leave(_: c_uint, _: Handle) {
    waiting::leave_kernel();
}
