// Every way into the kernel except the PMI, and the way out to ring 3.

// One 16-byte stub for each vector that should never arrive.
.balign 16
.global fatal_entries
fatal_entries:
.set vector, 0
.rept {VECTORS}
    .byte 0xBF                          // mov edi, vector
    .long vector
    jmp .Lfatal
    .balign 16
    .set vector, vector + 1
.endr
.Lfatal:
    mov rsi, rsp
    and rsp, -16
    call {fatal}

// A #GP inside one of the probing functions below makes it return false.
.global general_protection
general_protection:
    cmp qword ptr [rsp + 8], offset .Lprobes_start
    jb .Lunexpected
    cmp qword ptr [rsp + 8], offset .Lprobe_failed
    jae .Lunexpected
    add rsp, 8
    mov qword ptr [rsp], offset .Lprobe_failed
    iretq
.Lunexpected:
    mov edi, 13
    jmp .Lfatal

.Lprobes_start:
.global probe_wrmsr, probe_rdpmc
probe_wrmsr:
    mov ecx, edi
    mov eax, esi
    mov rdx, rsi
    shr rdx, 32
    wrmsr
    mov eax, 1
    ret
probe_rdpmc:
    mov ecx, edi
    rdpmc
    mov [rsi], eax
    mov [rsi + 4], edx
    mov eax, 1
    ret
.Lprobe_failed:
    xor eax, eax
    ret

// resume_task(context, tss, argument). The task's next trap lands right below what is pushed
// here, so that task_yielded can return to this function's caller.
.global resume_task
resume_task:
    push rbx
    push rbp
    push r12
    push r13
    push r14
    push r15
    push rdi
    mov [rsi + {TSS_RSP0}], rsp
    push {USER_DATA}
    push qword ptr [rdi + 8]
    push 0x202                          // RFLAGS: IF is set, and nothing interrupts
    push {USER_CODE}
    push qword ptr [rdi]
    mov rdi, rdx
    iretq

.global task_yielded
task_yielded:
    mov rdi, [rsp + 40]
    pop qword ptr [rdi]
    add rsp, 16
    pop qword ptr [rdi + 8]
    add rsp, 16
    pop r15
    pop r14
    pop r13
    pop r12
    pop rbp
    pop rbx
    ret
