//! A vCPU's architectural registers, as plain data that any executor can hold.

use crate::bits::{cr0, dr6, dr7, efer, rflags, seg};

/// A segment register with its hidden part.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Segment {
    /// The visible selector.
    pub selector: u16,
    /// The linear address of offset zero.
    pub base: u64,
    /// The last valid offset, in bytes.
    pub limit: u32,
    /// Bits 55:40 of the descriptor, with the limit's nibble zero. Zero for a null segment.
    pub attributes: u16,
}

#[allow(missing_docs, reason = "the manual defines each bit")]
impl Segment {
    pub const TYPE: u16 = 0xF;
    pub const ACCESSED: u16 = 1 << 0;
    /// Writable for data, readable for code.
    pub const READ_WRITE: u16 = 1 << 1;
    pub const CONFORMING: u16 = 1 << 2;
    pub const CODE: u16 = 1 << 3;
    /// Set for code and data, clear for system descriptors.
    pub const S: u16 = 1 << 4;
    pub const DPL_SHIFT: u32 = 5;
    pub const P: u16 = 1 << 7;
    pub const AVL: u16 = 1 << 12;
    pub const L: u16 = 1 << 13;
    pub const DB: u16 = 1 << 14;
    pub const G: u16 = 1 << 15;
}

impl Segment {
    const DATA: u16 = Self::P | Self::S | Self::READ_WRITE | Self::ACCESSED;

    /// Unpacks an eight-byte descriptor.
    pub fn from_descriptor(selector: u16, descriptor: u64) -> Self {
        let attributes = (descriptor >> 40) as u16 & 0xF0FF;
        let limit = (descriptor & 0xFFFF | (descriptor >> 32) & 0xF_0000) as u32;
        Self {
            selector,
            base: (descriptor >> 16) & 0xFF_FFFF | (descriptor >> 32) & 0xFF00_0000,
            limit: if attributes & Self::G != 0 { limit << 12 | 0xFFF } else { limit },
            attributes,
        }
    }

    /// A flat data segment, at the privilege level in the selector's low bits.
    pub fn flat_data(selector: u16) -> Self {
        let attributes = Self::DATA | Self::G | Self::DB | (selector & 3) << Self::DPL_SHIFT;
        Self { selector, base: 0, limit: u32::MAX, attributes }
    }

    /// A flat code segment: 64-bit if `long`, else 32-bit.
    pub fn flat_code(selector: u16, long: bool) -> Self {
        let data = Self::flat_data(selector);
        let width = if long { Self::L } else { Self::DB };
        Self { attributes: data.attributes & !Self::DB | Self::CODE | width, ..data }
    }

    /// The descriptor privilege level.
    #[inline]
    pub fn dpl(&self) -> u8 {
        (self.attributes >> Self::DPL_SHIFT) as u8 & 3
    }

    /// Whether all of the attribute `bits` are set.
    #[inline]
    pub fn has(&self, bits: u16) -> bool {
        self.attributes & bits == bits
    }

    /// Whether it is a code segment.
    pub fn is_code(&self) -> bool {
        self.has(Self::S | Self::CODE)
    }

    /// Whether it is code that less privileged code may call.
    pub fn is_conforming(&self) -> bool {
        self.has(Self::S | Self::CODE | Self::CONFORMING)
    }

    /// Whether it may be loaded for reading.
    pub fn is_readable(&self) -> bool {
        self.has(Self::S) && (!self.is_code() || self.has(Self::READ_WRITE))
    }

    /// Whether it is data that may be written.
    pub fn is_writable(&self) -> bool {
        self.has(Self::S | Self::READ_WRITE) && !self.is_code()
    }

    /// The type, if this is a system descriptor.
    pub fn system_kind(&self) -> Option<u16> {
        (!self.has(Self::S)).then_some(self.attributes & Self::TYPE)
    }

    /// A null selector. It keeps a privilege level because SS's is the processor's.
    pub fn null(selector: u16, dpl: u8) -> Self {
        Self { selector, attributes: u16::from(dpl) << Self::DPL_SHIFT, ..Self::default() }
    }

    /// Whether code at `cpl` may load it through its selector.
    pub fn is_visible_from(&self, cpl: u8) -> bool {
        self.is_conforming() || self.dpl() >= cpl.max(self.selector as u8 & 3)
    }
}

/// GDTR or IDTR.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DescriptorTable {
    /// The table's linear address.
    pub base: u64,
    /// The offset of its last byte.
    pub limit: u16,
}

/// x87, SSE and AVX state as a standard-format XSAVE image.
///
/// The register bytes are always valid, whatever the header says. So an image that comes from
/// hardware must have its components that are not in use filled with their initial values.
#[derive(Clone, Debug, PartialEq, Eq)]
#[repr(C, align(64))]
pub struct FpuState(pub [u8; FpuState::SIZE]);

impl FpuState {
    /// The legacy area, the header and the upper halves of YMM0 to YMM15.
    pub const SIZE: usize = 832;
    /// Where MXCSR lies.
    pub const MXCSR: usize = 24;
    /// Where XMM0 lies.
    pub const XMM: usize = 160;
    /// Where the upper half of YMM0 lies.
    pub const YMM_HIGH: usize = 576;
}

impl Default for FpuState {
    /// The initial configuration: every exception masked, every register empty or zero.
    fn default() -> Self {
        let mut image = [0; Self::SIZE];
        image[..2].copy_from_slice(&0x037F_u16.to_le_bytes());
        image[Self::MXCSR..][..4].copy_from_slice(&0x1F80_u32.to_le_bytes());
        Self(image)
    }
}

/// The opmask registers, the upper halves of ZMM0 to ZMM15, and ZMM16 to ZMM31, with no gaps.
#[derive(Clone, Debug, PartialEq, Eq)]
#[repr(C, align(64))]
pub struct Avx512State(pub xsave::Avx512Image);

impl Default for Avx512State {
    fn default() -> Self {
        Self([0; _])
    }
}

/// Everything architectural about one core, apart from its PMU and its local APIC.
///
/// After changing CR0, CR3, CR4, EFER or the debug registers from outside, flush the executor's TLB.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the manual defines each register")]
pub struct CpuState {
    /// Indexed by [`bits::gpr`](crate::bits::gpr).
    pub gpr: [u64; 16],
    pub rip: u64,
    pub rflags: u64,
    /// Indexed by [`bits::seg`](crate::bits::seg). SS's DPL is the current privilege level.
    pub segments: [Segment; 6],
    pub tr: Segment,
    pub ldtr: Segment,
    pub gdtr: DescriptorTable,
    pub idtr: DescriptorTable,
    pub cr0: u64,
    pub cr2: u64,
    pub cr3: u64,
    pub cr4: u64,
    pub efer: u64,
    pub xcr0: u64,
    /// DR0 to DR3.
    pub dr: [u64; 4],
    pub dr6: u64,
    pub dr7: u64,
    pub star: u64,
    pub lstar: u64,
    pub cstar: u64,
    pub fmask: u64,
    pub kernel_gs_base: u64,
    pub sysenter_cs: u64,
    pub sysenter_esp: u64,
    pub sysenter_eip: u64,
    pub pat: u64,
    pub tsc_aux: u64,
    pub fpu: FpuState,
    pub avx512: Avx512State,
    /// The last instruction was STI or a load of SS, so the next one runs before any interrupt.
    pub interrupt_shadow: bool,
    /// An NMI was delivered and no IRET has run since.
    pub nmi_blocked: bool,
    /// HLT ran and no interrupt has arrived since.
    pub halted: bool,
}

impl Default for CpuState {
    /// The state after reset (SDM Vol. 3A, "Processor State After Reset").
    fn default() -> Self {
        let data = Segment { selector: 0, base: 0, limit: 0xFFFF, attributes: Segment::DATA };
        let mut segments = [data; 6];
        segments[seg::CS].attributes |= Segment::CODE;
        segments[seg::CS].selector = 0xF000;
        segments[seg::CS].base = 0xFFFF_0000;
        let table = DescriptorTable { base: 0, limit: 0xFFFF };
        Self {
            gpr: [0; 16],
            rip: 0xFFF0,
            rflags: rflags::FIXED,
            segments,
            tr: Segment { attributes: Segment::P | 0xB, ..data },
            ldtr: Segment { attributes: Segment::P | 0x2, ..data },
            gdtr: table,
            idtr: table,
            cr0: cr0::CD | cr0::NW | cr0::ET,
            cr2: 0,
            cr3: 0,
            cr4: 0,
            efer: 0,
            xcr0: 1,
            dr: [0; 4],
            dr6: dr6::FIXED,
            dr7: dr7::FIXED,
            star: 0,
            lstar: 0,
            cstar: 0,
            fmask: 0,
            kernel_gs_base: 0,
            sysenter_cs: 0,
            sysenter_esp: 0,
            sysenter_eip: 0,
            pat: 0x0007_0406_0007_0406,
            tsc_aux: 0,
            fpu: FpuState::default(),
            avx512: Avx512State::default(),
            interrupt_shadow: false,
            nmi_blocked: false,
            halted: false,
        }
    }
}

impl CpuState {
    /// The current privilege level.
    #[inline]
    pub fn cpl(&self) -> u8 {
        self.segments[seg::SS].dpl()
    }

    /// The SS that Intel's SYSRET loads.
    pub fn sysret_stack(&self) -> Segment {
        Segment::flat_data(((self.star >> 48) as u16).wrapping_add(8) | 3)
    }

    /// Whether ring 3 has only the selector of that, as AMD's SYSRET leaves it if SS was null.
    pub fn has_unusable_user_stack(&self) -> bool {
        let stack = self.segments[seg::SS];
        stack.dpl() == 3 && !stack.has(Segment::P) && stack.selector == self.sysret_stack().selector
    }

    /// The current privilege level, as the PMU's filters see it.
    #[inline]
    pub fn ring(&self) -> vpmu::Ring {
        if self.cpl() == 0 { vpmu::Ring::Kernel } else { vpmu::Ring::User }
    }

    /// Whether IA-32e mode is active, in either of its sub-modes.
    #[inline]
    pub fn long_mode(&self) -> bool {
        self.efer & efer::LMA != 0
    }

    /// Whether the core is in 64-bit mode.
    #[inline]
    pub fn is_64_bit(&self) -> bool {
        self.long_mode() && self.segments[seg::CS].has(Segment::L)
    }

    /// The width of the code now running: 16, 32 or 64.
    #[inline]
    pub fn bitness(&self) -> u32 {
        match (self.is_64_bit(), self.segments[seg::CS].has(Segment::DB)) {
            (true, _) => 64,
            (false, true) => 32,
            (false, false) => 16,
        }
    }

    /// The linear address of `offset` in one of the [`segments`](Self::segments).
    #[inline]
    pub fn linear(&self, segment: usize, offset: u64) -> u64 {
        let address = self.segments[segment].base.wrapping_add(offset);
        match (self.is_64_bit(), segment >= seg::FS) {
            (true, true) => address,
            (true, false) => offset,
            (false, _) => address & 0xFFFF_FFFF,
        }
    }

    /// The linear address of the next instruction.
    #[inline]
    pub fn linear_rip(&self) -> u64 {
        self.linear(seg::CS, self.rip)
    }

    /// Whether a maskable interrupt could be delivered now.
    #[inline]
    pub fn accepts_interrupts(&self) -> bool {
        self.rflags & rflags::IF != 0 && !self.interrupt_shadow
    }

    /// Whether CR0.PE is set.
    #[inline]
    pub fn protected_mode(&self) -> bool {
        self.cr0 & cr0::PE != 0
    }

    /// Whether a bit of RFLAGS is set.
    #[inline]
    pub fn flag(&self, flag: u64) -> bool {
        self.rflags & flag != 0
    }

    /// Replaces the flags in `mask` with those in `values`.
    #[inline]
    pub fn set_flags(&mut self, mask: u64, values: u64) {
        self.rflags = self.rflags & !mask | values & mask;
    }

    /// The I/O privilege level.
    pub fn iopl(&self) -> u8 {
        (self.rflags >> rflags::IOPL.trailing_zeros()) as u8 & 3
    }
}
