// What a vCPU runs before the guest's own code, with the GIC's CPU interface in x1, the guest's entry
// point in x2, and in x3 whether to clear the physical timer. It removes all that the last occupant
// left, much of which only the vCPU can reach.
.pushsection .rodata.stub, "a"
.arch_extension fp
.arch_extension simd
.balign 4
.global VCPU_STUB
VCPU_STUB:
    cbz x3, 1f
    msr cntp_ctl_el0, xzr
    msr cntp_cval_el0, xzr
1:  mov x3, #3 << 20
    msr cpacr_el1, x3
    isb
.irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31
    movi v\n\().2d, #0
.endr
.irp register, fpcr, fpsr, tpidr_el0, tpidrro_el0, tpidr_el1, contextidr_el1, sp_el0, vbar_el1
    msr \register, xzr
.endr
.irp register, ttbr0_el1, ttbr1_el1, tcr_el1, mair_el1, amair_el1, par_el1, csselr_el1, actlr_el1
    msr \register, xzr
.endr
.irp register, elr_el1, spsr_el1, esr_el1, far_el1, afsr0_el1, afsr1_el1, cntv_cval_el0, cntkctl_el1
    msr \register, xzr
.endr
    mov x3, #0
    mov sp, x3

    // End every interrupt. GICC_DIR works only with GICC_CTLR.EOImode.
    mov w3, #1 << 9
    str w3, [x1]
    mov w3, #{lines}
1:  sub w3, w3, #1
    str w3, [x1, #0x1000]
    cbnz w3, 1b
    // GICC_APR0, GICC_ABPR, GICC_BPR, GICC_PMR and GICC_CTLR
.irp offset, 0xd0, 0x1c, 0x08, 0x04, 0x00
    str wzr, [x1, #\offset]
.endr

    tlbi vmalle1
    ic iallu
    dsb sy
    isb
    mov x8, x2
    mov x1, #0
    mov x2, #0
    br x8
.org VCPU_STUB + 512
.popsection
