//! The saved form of a core's registers.

use anyhow::{Result, ensure};
use engine::{CpuState, DescriptorTable, FpuState, Segment};
use serde::{Deserialize, Serialize};
use snapshot::{Bytes, State};

/// The bytes of the FPU's image that hold no register: those left to software, and the header.
const NO_REGISTERS: std::ops::Range<usize> = 416..FpuState::YMM_HIGH;

#[derive(Serialize, Deserialize)]
struct SegmentState {
    selector: u16,
    base: u64,
    limit: u32,
    attributes: u16,
}

impl SegmentState {
    fn of(Segment { selector, base, limit, attributes }: Segment) -> Self {
        Self { selector, base, limit, attributes }
    }

    fn restore(self) -> Segment {
        let Self { selector, base, limit, attributes } = self;
        Segment { selector, base, limit, attributes }
    }
}

#[derive(Serialize, Deserialize)]
struct TableState {
    base: u64,
    limit: u16,
}

impl TableState {
    fn of(DescriptorTable { base, limit }: DescriptorTable) -> Self {
        Self { base, limit }
    }

    fn restore(self) -> DescriptorTable {
        DescriptorTable { base: self.base, limit: self.limit }
    }
}

/// Defines `CoreState`, with these registers saved as they are. Both conversions name every field,
/// so a register that is added to [`CpuState`] does not compile until it is saved.
macro_rules! core_state {
    ($($register:ident: $type:ty,)*) => {
        #[derive(Serialize, Deserialize)]
        pub struct CoreState {
            $($register: $type,)*
            /// ES, CS, SS, DS, FS and GS.
            segments: [SegmentState; 6],
            tr: SegmentState,
            ldtr: SegmentState,
            gdtr: TableState,
            idtr: TableState,
            /// A standard-format XSAVE area of x87, SSE and AVX state, all marked as in use.
            fpu: Bytes,
        }

        impl CoreState {
            pub fn of(state: &CpuState) -> Self {
                Self {
                    $($register: state.$register,)*
                    segments: state.segments.map(SegmentState::of),
                    tr: SegmentState::of(state.tr),
                    ldtr: SegmentState::of(state.ldtr),
                    gdtr: TableState::of(state.gdtr),
                    idtr: TableState::of(state.idtr),
                    fpu: Bytes::from(tidy(state.fpu.0)),
                }
            }

            pub fn restore(self) -> Result<CpuState> {
                Ok(CpuState {
                    $($register: self.$register,)*
                    segments: self.segments.map(SegmentState::restore),
                    tr: self.tr.restore(),
                    ldtr: self.ldtr.restore(),
                    gdtr: self.gdtr.restore(),
                    idtr: self.idtr.restore(),
                    fpu: restore_fpu(&self.fpu)?,
                    avx512: Default::default(),
                })
            }
        }
    };
}

core_state! {
    gpr: [u64; 16],
    rip: u64,
    rflags: u64,
    cr0: u64,
    cr2: u64,
    cr3: u64,
    cr4: u64,
    efer: u64,
    xcr0: u64,
    dr: [u64; 4],
    dr6: u64,
    dr7: u64,
    star: u64,
    lstar: u64,
    cstar: u64,
    fmask: u64,
    kernel_gs_base: u64,
    sysenter_cs: u64,
    sysenter_esp: u64,
    sysenter_eip: u64,
    pat: u64,
    tsc_aux: u64,
    interrupt_shadow: bool,
    nmi_blocked: bool,
    halted: bool,
}

/// A section of its own, for a vCPU that has these registers.
#[derive(Serialize, Deserialize)]
pub struct SavedAvx512 {
    /// The opmask registers, the upper halves of ZMM0 to ZMM15, and ZMM16 to ZMM31.
    registers: Bytes,
}

impl State for SavedAvx512 {
    const KIND: &'static str = "avx512";
    const VERSION: u32 = 1;
}

impl SavedAvx512 {
    pub fn of(state: &CpuState) -> Self {
        Self { registers: Bytes::from(state.avx512.0) }
    }

    pub fn restore_into(self, state: &mut CpuState) -> Result<()> {
        let length = self.registers.len();
        ensure!(length == state.avx512.0.len(), "the AVX-512 registers have {length} bytes");
        state.avx512.0.copy_from_slice(&self.registers);
        Ok(())
    }
}

fn restore_fpu(bytes: &[u8]) -> Result<FpuState> {
    let mut image = [0; FpuState::SIZE];
    ensure!(bytes.len() == image.len(), "the FPU's image has {} bytes", bytes.len());
    image.copy_from_slice(bytes);
    Ok(FpuState(tidy(image)))
}

/// What lies between the registers depends on which executor last had them.
fn tidy(mut image: [u8; FpuState::SIZE]) -> [u8; FpuState::SIZE] {
    image[NO_REGISTERS].fill(0);
    image[xsave::HEADER.start] = (xsave::X87 | xsave::SSE | xsave::AVX) as u8;
    image
}
