// Each core runs this at EL2, between Microkit's loader and seL4 16, with seL4's arguments in x0 to x5.
// That kernel neither traps nor switches these registers, so a guest could stop the board with them.
.equ COUNTER_COUNT, 0x1f
.equ TRAP_MONITOR, 3 << 5
.equ TRAP_DEBUG, 7 << 9

    mrs x9, mdcr_el2
    and x9, x9, #COUNTER_COUNT
    mov x10, #TRAP_MONITOR | TRAP_DEBUG
    orr x9, x9, x10
    msr mdcr_el2, x9
    msr mdscr_el1, xzr
    msr pmuserenr_el0, xzr
    // On the Cortex-A53 and A72, this traps writes to the processor's own control registers.
    msr actlr_el2, xzr
    isb
    ldr x9, kernel_entry
    br x9

// The build appends the address.
.balign 8
kernel_entry:
