// What `core` expects from a C library, for the guest programs that link none.

.global memcpy, memmove, memset, memcmp, bcmp, strlen
memmove:
    cmp rdi, rsi
    jbe memcpy
    mov rax, rdi
    lea rsi, [rsi + rdx - 1]
    lea rdi, [rdi + rdx - 1]
    mov rcx, rdx
    std
    rep movsb
    cld
    ret
memcpy:
    mov rax, rdi
    mov rcx, rdx
    rep movsb
    ret
memset:
    mov r8, rdi
    mov eax, esi
    mov rcx, rdx
    rep stosb
    mov rax, r8
    ret
memcmp:
bcmp:
    mov rcx, rdx
    xor eax, eax
    repe cmpsb
    seta al
    sbb eax, 0
    ret
strlen:
    mov rax, -1
2:  inc rax
    cmp byte ptr [rdi + rax], 0
    jne 2b
    ret
