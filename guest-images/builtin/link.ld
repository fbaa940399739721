/* One flat image, so that the Multiboot header's address fields describe all of it. */
ENTRY(start32)

PHDRS { image PT_LOAD; }

SECTIONS {
    . = 1M;
    image_start = .;
    .text : {
        KEEP(*(.multiboot))
        *(.text.boot)
        . = ALIGN(64);
        workload_start = .;
        *(.text.workload)
        workload_end = .;
        *(.text .text.*)
    } :image
    .rodata : { *(.rodata .rodata.*) } :image
    .got : { *(.got .got.*) } :image
    .data : { *(.data .data.*) } :image
    load_end = .;
    .bss : { *(.bss .bss.*) *(COMMON) } :image
    image_end = .;
    /DISCARD/ : { *(.eh_frame .eh_frame_hdr .gcc_except_table* .note.*) }
}
