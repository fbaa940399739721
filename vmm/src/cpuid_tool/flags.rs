//! The names of the CPUID bits that a guest can get, for `cpuid show`.

use cpuid::Register::{self, Eax, Ebx, Ecx, Edx};

/// One register of flags.
pub struct Flags {
    pub leaf: u32,
    pub subleaf: u32,
    pub register: Register,
    /// The names from bit 0 up, with `-` for a bit that has none here.
    names: &'static str,
}

const fn flags(leaf: u32, subleaf: u32, register: Register, names: &'static str) -> Flags {
    Flags { leaf, subleaf, register, names }
}

pub const FEATURES: &[Flags] = &[
    flags(
        1,
        0,
        Edx,
        "fpu vme de pse tsc msr pae mce cx8 apic - sep mtrr pge mca cmov \
                      pat pse36 psn clflush - ds acpi mmx fxsr sse sse2 ss htt",
    ),
    flags(
        1,
        0,
        Ecx,
        "sse3 pclmulqdq dtes64 monitor - vmx smx - - ssse3 - - fma cx16 - pdcm \
                      - pcid - sse4.1 sse4.2 x2apic movbe popcnt tsc-deadline aes xsave osxsave \
                      avx f16c rdrand hypervisor",
    ),
    flags(6, 0, Eax, "- - arat"),
    flags(
        7,
        0,
        Ebx,
        "fsgsbase tsc-adjust - bmi1 - avx2 - smep bmi2 erms invpcid - - no-fcs-fds - - \
                      avx512f - rdseed adx smap - - clflushopt clwb - - - - sha",
    ),
    flags(7, 0, Ecx, "- - umip pku - - - - - - - - - - - - la57 - - - - - rdpid"),
    flags(
        7,
        0,
        Edx,
        "- - - - - - - - - - - - - - - - - - - arch-lbr - - - - - - - - - arch-capabilities",
    ),
    flags(0xD, 1, Eax, "xsaveopt xsavec xgetbv1 xsaves"),
    flags(0x8000_0001, 0, Ecx, "lahf - - - - lzcnt - - prefetchw"),
    flags(
        0x8000_0001,
        0,
        Edx,
        "- - - - - - - - - - - syscall - - - - - - - - nx - - - - - 1g-pages rdtscp - lm",
    ),
    flags(0x8000_0007, 0, Edx, "- - - - - - - - invariant-tsc"),
];

pub const UNAVAILABLE_EVENTS: Flags = flags(
    0xA,
    0,
    Ebx,
    "cycles instructions ref-cycles cache-references cache-misses branches branch-misses",
);
pub const USER_COMPONENTS: Flags = flags(0xD, 0, Eax, "x87 sse avx");
pub const SUPERVISOR_COMPONENTS: Flags = flags(0xD, 1, Ecx, "- - - - - - - - - - - - - - - lbr");
pub const LBR_FILTERS: Flags = flags(0x1C, 0, Ebx, "ring branch-type call-stack");
pub const LBR_FIELDS: Flags = flags(0x1C, 0, Ecx, "mispredict cycles branch-type");

impl Flags {
    /// The names of the bits that are set in `value`.
    pub fn describe(&self, value: u32) -> String {
        let name = |bit| match self.names.split_ascii_whitespace().nth(bit) {
            Some("-") | None => format!("bit{bit}"),
            Some(name) => name.to_owned(),
        };
        let names: Vec<_> = (0..32).filter(|bit| value >> bit & 1 != 0).map(name).collect();
        if names.is_empty() { "none".to_owned() } else { names.join(" ") }
    }
}
