/* Where a VMM loads an arm64 Image. */
SECTIONS {
    . = 0x40200000;
    .text : { KEEP(*(.header)) *(.text .text.* .rodata .rodata.* .data .data.* .bss .bss.*) }
    /DISCARD/ : { *(.eh_frame .eh_frame_hdr .comment) }
}
