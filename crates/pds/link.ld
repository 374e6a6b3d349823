/* The Microkit tool wants segments that start on page boundaries. */
ENTRY(_start)

SECTIONS {
    . = PROGRAM_BASE;
    .text : { *(.text._start) *(.text .text.*) }
    .rodata ALIGN(4096) : { *(.rodata .rodata.*) }
    .data ALIGN(4096) : { *(.got .data .data.*) }
    .bss ALIGN(4096) : { *(.bss .bss.*) }
    /DISCARD/ : { *(.eh_frame .eh_frame_hdr) }
}
