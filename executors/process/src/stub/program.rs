//! A stub's own code, and the executable that holds it.
//!
//! Guest code can jump anywhere in this. So it has no indirect branch and no return, and the filter
//! lets none of its system calls through without the secret. That exists only between the VMM's
//! answer and `rt_sigreturn`, while no guest code can run.
#![allow(unsafe_code, reason = "the program is assembled into this binary, and read back")]

use std::arch::global_asm;
use std::mem::offset_of;

use object::elf::{self, FileHeader64, Ident, ProgramHeader64};
use object::{LittleEndian as LE, U16, U32, U64, bytes_of};

use super::layout::{MAILBOX_FD, PROGRAM, Region, SCRIPT};
use super::script::{Call, Header};

/// The system call by which a stub reports to the VMM and waits. Any container allows it.
pub const REPORT: i64 = libc::SYS_getppid;
/// Where the signal handler begins in the program.
const HANDLER: u64 = 0x40;
const SIZE: usize = 0x200;

global_asm!(
    ".pushsection .rodata.perfvisor_stub, \"a\"",
    ".balign 64",
    ".globl perfvisor_stub_program",
    ".hidden perfvisor_stub_program",
    "perfvisor_stub_program:",
    ".Lstub:",
    "mov eax, {mmap}",
    "lea rdi, [rip + .Lstub + {script}]",
    "mov esi, {script_size}",
    "mov edx, {read}",
    "mov r10d, {shared_fixed}",
    "mov r8d, {mailbox}",
    "mov r9d, {script_offset}",
    "syscall",
    "xor r15d, r15d",
    "jmp 3f",

    // The signal handler reports its context, the bases and the selectors.
    ".org .Lstub + {handler}, 0xCC",
    "mov rdi, rdx",
    "rdfsbase rsi",
    "rdgsbase rdx",
    "xor r10d, r10d",
    ".irp segment, gs, fs, ds, es",
    "shl r10, 16",
    "mov eax, \\segment",
    "or r10, rax",
    ".endr",
    "2:",
    "mov eax, {report}",
    "syscall",
    "mov r15, rax",
    "shl rax, 32",
    "jz 3f",
    // That was no answer: the VMM has gone, or never had the listener. This ends the process.
    "hlt",

    // Makes the script's calls.
    "3:",
    "lea r14, [rip + .Lstub + {script}]",
    "mov rbp, [r14 + {calls}]",
    "lea rbx, [r14 + {header_size}]",
    "4:",
    "cmp qword ptr [rbx], {sigreturn}",
    "jne 5f",
    "mov rax, [r14 + {fs_base}]",
    "wrfsbase rax",
    "mov rax, [r14 + {gs_base}]",
    "wrgsbase rax",
    "mov rsp, [r14 + {context}]",
    "push qword ptr [r14 + {flags}]",
    "popfq",
    "5:",
    "mov rax, [rbx]",
    "mov rdi, [rbx + 8]",
    "mov rsi, [rbx + 16]",
    "mov rdx, [rbx + 24]",
    "mov r10, [rbx + 32]",
    "mov r8, [rbx + 40]",
    "mov r9, [rbx + 48]",
    "mov r13, [rbx + {expected}]",
    // The secret goes in the upper half of an argument where the kernel ignores it.
    "cmp eax, {mmap}",
    "jne 6f",
    "or r8, r15",
    "jmp 7f",
    "6:",
    "or r9, r15",
    "7:",
    "syscall",
    "cmp r13, -1",
    "cmove r13, rax",
    "cmp r13, rax",
    "jne 8f",
    "add rbx, {call_size}",
    "dec rbp",
    "jnz 4b",
    // A report with no context gives the number of calls that are left, and the last result.
    "8:",
    "xor edi, edi",
    "mov rsi, rbp",
    "mov rdx, rax",
    "jmp 2b",
    ".org .Lstub + {size}, 0xCC",
    ".popsection",
    mmap = const libc::SYS_mmap,
    sigreturn = const libc::SYS_rt_sigreturn,
    report = const REPORT,
    read = const libc::PROT_READ,
    shared_fixed = const libc::MAP_SHARED | libc::MAP_FIXED,
    mailbox = const MAILBOX_FD,
    script = const SCRIPT.start - PROGRAM.start,
    script_offset = const SCRIPT.start,
    script_size = const SCRIPT.end - SCRIPT.start,
    handler = const HANDLER,
    size = const SIZE,
    calls = const offset_of!(Header, calls),
    fs_base = const offset_of!(Header, fs_base),
    gs_base = const offset_of!(Header, gs_base),
    context = const offset_of!(Header, context),
    flags = const offset_of!(Header, flags),
    header_size = const size_of::<Header>(),
    expected = const offset_of!(Call, expected),
    call_size = const size_of::<Call>(),
);

// SAFETY: the assembly above defines that many bytes of read-only data under this name.
unsafe extern "C" {
    #[link_name = "perfvisor_stub_program"]
    pub safe static CODE: [u8; SIZE];
}

/// The signal handler's address.
pub fn handler(region: Region) -> u64 {
    region.at(PROGRAM.start + HANDLER)
}

/// A static executable that loads at `region`.
pub fn executable(region: Region) -> Vec<u8> {
    let segment = |kind, flags, address, size| ProgramHeader64 {
        p_type: U32::new(LE, kind),
        p_flags: U32::new(LE, flags),
        p_offset: U64::new(LE, 0),
        p_vaddr: U64::new(LE, address),
        p_paddr: U64::new(LE, 0),
        p_filesz: U64::new(LE, size),
        p_memsz: U64::new(LE, size),
        p_align: U64::new(LE, PROGRAM.end),
    };
    let segments = [
        segment(elf::PT_LOAD, elf::PF_R | elf::PF_X, region.at(0), PROGRAM.end),
        // Without this, older kernels make every readable page executable.
        segment(elf::PT_GNU_STACK, elf::PF_R | elf::PF_W, 0, 0),
    ];
    let header_size = size_of::<FileHeader64<LE>>();
    let header = FileHeader64 {
        e_ident: Ident {
            magic: elf::ELFMAG,
            class: elf::ELFCLASS64,
            data: elf::ELFDATA2LSB,
            version: elf::EV_CURRENT,
            os_abi: elf::ELFOSABI_NONE,
            abi_version: 0,
            padding: [0; _],
        },
        e_type: U16::new(LE, elf::ET_EXEC),
        e_machine: U16::new(LE, elf::EM_X86_64),
        e_version: U32::new(LE, 1),
        e_entry: U64::new(LE, region.at(PROGRAM.start)),
        e_phoff: U64::new(LE, header_size as u64),
        e_shoff: U64::new(LE, 0),
        e_flags: Default::default(),
        e_ehsize: U16::new(LE, header_size as u16),
        e_phentsize: U16::new(LE, size_of_val(&segments[0]) as u16),
        e_phnum: U16::new(LE, segments.len() as u16),
        e_shentsize: U16::new(LE, 0),
        e_shnum: U16::new(LE, 0),
        e_shstrndx: Default::default(),
    };
    let mut file = [bytes_of(&header), object::bytes_of_slice(&segments)].concat();
    file.resize(PROGRAM.start as usize, 0);
    file.extend(CODE);
    file.resize(PROGRAM.end as usize, 0xCC);
    file
}
