// The PMI handler. It makes the accesses that Linux's makes, in the same order, so that it costs
// the VMM the same. It is assembly because compiled code may use the interrupted SSE registers.

.macro write_msr number, value
    mov ecx, \number
    mov rax, \value
    mov rdx, rax
    shr rdx, 32
    wrmsr
.endm

.macro save_entry_msr first, offset
    lea ecx, [r8 + \first]
    rdmsr
    mov [rdi + \offset], eax
    mov [rdi + \offset + 4], edx
.endm

.global pmi_entry
pmi_entry:
    push rax
    push rcx
    push rdx
    push rsi
    push rdi
    push r8
    write_msr {LVT_PMI}, {DELIVER_AS_NMI}
    write_msr {GLOBAL_CTRL}, 0
    mov ecx, {GLOBAL_STATUS}
    rdmsr
    shl rdx, 32
    lea rsi, [rax + rdx]
    test sil, 1
    jz .Lresume

    mov rdi, [rip + {TAKEN}]
    and edi, {SLOTS} - 1
    imul edi, edi, {AREA_SIZE}
    add rdi, [rip + {FIRST_SLOT}]
    mov rax, [rsp + 48]
    mov [rdi + {AREA_RIP}], rax
    inc qword ptr [rip + {TAKEN}]

    cmp byte ptr [rip + {READ_BY_XSAVES}], 0
    je .Lread_msrs
    mov eax, {XSTATE_LBR}
    xor edx, edx
    xsaves64 [rdi]
.Lread_msrs:
    xor r8d, r8d
    add rdi, {AREA_ENTRIES}
.Lnext_entry:
    cmp r8, [rip + {ENTRIES_BY_MSR}]
    jae .Lacknowledge
    save_entry_msr {FROM_IP}, 0
    save_entry_msr {TO_IP}, 8
    save_entry_msr {INFO}, 16
    add rdi, 24
    inc r8d
    jmp .Lnext_entry

.Lacknowledge:
    mov r8, [rip + {CLEAR_TO_DEPTH}]
    test r8, r8
    jz .Lkeep_stack
    write_msr {LBR_DEPTH}, r8
.Lkeep_stack:
    write_msr {STATUS_RESET}, rsi
    xor ecx, ecx
    rdpmc
    // What was counted past the overflow comes off the next period, unless it is a whole one.
    shl rdx, 32
    or rax, rdx
    mov r8, [rip + {RELOAD}]
    cmp rax, [rip + {PERIOD}]
    jae .Lreload
    add r8, rax
.Lreload:
    write_msr {A_PMC0}, r8
    mov ecx, {GLOBAL_STATUS}
    rdmsr
.Lresume:
    mov r8, [rip + {ENABLED}]
    write_msr {GLOBAL_CTRL}, r8
    pop r8
    pop rdi
    pop rsi
    pop rdx
    pop rcx
    pop rax
    iretq
