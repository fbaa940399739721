// From the Multiboot entry, or from a start-up IPI, to Rust in long mode.

.set MULTIBOOT_MAGIC, 0x1BADB002
.set MULTIBOOT_FLAGS, 0x10002           // memory sizes wanted; the address fields are valid
.set CR0_PE, 1
.set CR0_PG_NE_ET_MP_PE, 0x80000033
.set CR4_PAE_OSFXSR_OSXMMEXCPT, 0x620
.set IA32_EFER, 0xC0000080
.set EFER_LME, 0x100
.set TABLE, 0x27                        // present, writable, user, accessed
.set LARGE_PAGE, 0xE7                   // the same, dirty, 2 MiB
.set CODE32, 0x18

.section .multiboot, "a"
multiboot_header:
    .long MULTIBOOT_MAGIC, MULTIBOOT_FLAGS, -(MULTIBOOT_MAGIC + MULTIBOOT_FLAGS)
    .long multiboot_header, image_start, load_end, image_end, start32

.section .text.boot, "ax"
.code16
// Copied below 1 MiB, where the other processors start with CS at its first byte.
.global trampoline_start, trampoline_end
trampoline_start:
    .byte 0x2E, 0x66, 0x0F, 0x01, 0x16  // lgdt cs:[...], with a 32-bit base
    .word boot_gdtr - trampoline_start
    mov eax, CR0_PE
    mov cr0, eax
    .byte 0x66, 0xEA                    // jmp far, with a 32-bit offset
    .long enter_long_mode
    .word CODE32
boot_gdtr:
    .word boot_gdt_end - boot_gdt - 1
    .long boot_gdt
trampoline_end:

.code32
.global start32
start32:
    lgdt [boot_gdtr]
enter_long_mode:
    mov eax, {KERNEL_DATA}
    mov ds, eax
    mov es, eax
    mov ss, eax
    mov eax, CR4_PAE_OSFXSR_OSXMMEXCPT
    mov cr4, eax
    mov eax, offset pml4
    mov cr3, eax
    mov ecx, IA32_EFER
    mov eax, EFER_LME
    xor edx, edx
    wrmsr
    mov eax, CR0_PG_NE_ET_MP_PE
    mov cr0, eax
    .byte 0xEA                          // jmp far
    .long start64
    .word {KERNEL_CODE}

.code64
start64:
    mov edi, 1
    lock xadd [rip + processors_started], edi
    cmp edi, {MAX_CPUS}
    jae .Lsurplus
    lea eax, [rdi + 1]
    imul eax, eax, {STACK_SIZE}
    lea rsp, [rax + kernel_stacks]
    mov esi, ebx
    cld
    call {start}
.Lsurplus:
    hlt
    jmp .Lsurplus

.section .data.boot, "aw"
// The first GiB is mapped to itself, for both rings.
.balign 4096
pml4:
    .quad pdpt + TABLE
.balign 4096
pdpt:
    .quad page_directory + TABLE
.balign 4096
page_directory:
.set frame, 0
.rept 512
    .quad frame + LARGE_PAGE
    .set frame, frame + 0x200000
.endr

boot_gdt:
    .quad 0, {KERNEL_CODE_DESCRIPTOR}, {KERNEL_DATA_DESCRIPTOR}
    .quad 0x00CF9B000000FFFF            // CODE32
boot_gdt_end:
processors_started:
    .long 0

.section .bss.stacks, "aw", @nobits
.balign 16
kernel_stacks:
    .skip {MAX_CPUS} * {STACK_SIZE}
.text
