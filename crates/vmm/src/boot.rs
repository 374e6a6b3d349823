//! Loading a guest.

use alloc::vec::Vec;

use vm_config::{BootError, BootLayout, VmConfig, device_tree};

/// Runs in a vCPU before the guest does, and clears the registers that can hold the last occupant's
/// data. A `CLEAR_VECTOR` for each vector register follows, and then `STUB`.
const CLEAR_REGISTERS: [u32; 17] = [
    0xd2a0_0603, // mov  x3, #0x300000
    0xd518_1043, // msr  cpacr_el1, x3
    0xd503_3fdf, // isb
    0xd51b_441f, // msr  fpcr, xzr
    0xd51b_443f, // msr  fpsr, xzr
    0xd51b_d05f, // msr  tpidr_el0, xzr
    0xd51b_d07f, // msr  tpidrro_el0, xzr
    0xd518_d09f, // msr  tpidr_el1, xzr
    0xd518_d03f, // msr  contextidr_el1, xzr
    0xd518_201f, // msr  ttbr0_el1, xzr
    0xd518_203f, // msr  ttbr1_el1, xzr
    0xd518_403f, // msr  elr_el1, xzr
    0xd518_401f, // msr  spsr_el1, xzr
    0xd518_521f, // msr  esr_el1, xzr
    0xd518_601f, // msr  far_el1, xzr
    0xd518_741f, // msr  par_el1, xzr
    0xd518_411f, // msr  sp_el0, xzr
];
/// `movi v0.2d, #0`
const CLEAR_VECTOR: u32 = 0x6f00_e400;

/// Runs with the CPU interface in x1 and the entry point in x2. It ends any interrupt that the last
/// occupant left active. Only code in the vCPU can do that, or drop the running priority.
const STUB: [u32; 17] = [
    0x5280_4007, // mov  w7, #0x200
    0xb900_0027, // str  w7, [x1]          GICC_CTLR.EOImode, so that GICC_DIR works
    0x5280_1003, // mov  w3, #128          INTERRUPT_LINES
    0x7100_0463, // subs w3, w3, #1
    0xb910_0023, // str  w3, [x1, #0x1000] GICC_DIR
    0x54ff_ffc1, // b.ne .-8
    0xb900_d03f, // str  wzr, [x1, #0xd0]  GICC_APR0
    0xb900_043f, // str  wzr, [x1, #4]     GICC_PMR
    0xb900_003f, // str  wzr, [x1]         GICC_CTLR
    0xd508_871f, // tlbi vmalle1
    0xd508_751f, // ic   iallu
    0xd503_3f9f, // dsb  sy
    0xd503_3fdf, // isb
    0xaa02_03e8, // mov  x8, x2
    0xaa1f_03e1, // mov  x1, xzr
    0xaa1f_03e2, // mov  x2, xzr
    0xd61f_0100, // br   x8
];

#[derive(Clone, Copy)]
pub struct Images<'a> {
    pub kernel: &'a [u8],
    pub initrd: &'a [u8],
}

/// Hands each part to `write` with its guest-physical address, which is inside the VM's RAM.
pub fn load(
    vm: &VmConfig,
    images: Images,
    seed: Option<[u8; 32]>,
    mut write: impl FnMut(u64, &[u8]),
) -> Result<BootLayout, BootError> {
    let Images { kernel, initrd } = images;
    let layout = BootLayout::new(vm.ram, kernel, kernel.len() as u64, initrd.len() as u64)?;
    let tree = device_tree(vm, &layout, seed).expect("the plan has built this tree once already");
    write(layout.device_tree, &tree);
    let code = CLEAR_REGISTERS.into_iter().chain((0..32).map(|n| CLEAR_VECTOR | n)).chain(STUB);
    write(layout.stub, &code.flat_map(u32::to_le_bytes).collect::<Vec<_>>());
    write(layout.kernel, kernel);
    write(layout.initrd.base, initrd);
    Ok(layout)
}
