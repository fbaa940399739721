//! Runs stubs on the host CPU, and keeps the guest from raising a signal there.
#![allow(unsafe_code, reason = "calls generated code")]

use cpuid::CpuidTable;
use executor::Avx512State;
use rustc_hash::FxHashMap;

use super::features::Features;
use super::image::Fields;
use super::image::{self, Vector, mxcsr};
use super::op::{Class, Kind, Op};
use super::stub;
use crate::bits::rflags;
use crate::code_memory::CodeMemory;
use crate::fault::Fault;
use crate::{Exception, FpuState, Unsupported};

/// Room for some 30,000 stubs. When it runs out, all are dropped and made again on demand.
const STUB_MEMORY: usize = 1 << 20;

type Stub =
    unsafe extern "sysv64" fn(&mut FpuState, &mut Frame, &mut [u64; 16], Option<&mut Avx512State>);

/// What a stub reads and writes besides the guest's registers.
#[derive(Clone)]
#[repr(C, align(64))]
pub(super) struct Frame {
    /// Stands in for the memory operand. It is aligned for any instruction.
    pub operand: Vector,
    pub rflags: u64,
    pub mxcsr: u32,
    /// What MXCSR is set back to.
    pub host_mxcsr: u32,
}

impl Frame {
    pub fn new(rflags: u64, mxcsr: u32) -> Self {
        Self { operand: [0; _], rflags, mxcsr, host_mxcsr: mxcsr::INITIAL }
    }
}

/// One vCPU's stubs.
pub(crate) struct HostFpu {
    features: Features,
    /// `None` if the host refused it. Guests that use no FPU still run then.
    memory: Option<CodeMemory>,
    stubs: FxHashMap<(u64, u32), Stub>,
    /// Where XSAVE puts the AVX-512 registers, if the guest has them.
    pub(super) avx512_layout: Option<xsave::Avx512Layout>,
}

impl HostFpu {
    pub fn new(table: &CpuidTable) -> Self {
        let memory = CodeMemory::new(STUB_MEMORY)
            .inspect_err(|error| log::error!("cannot map an executable memfd: {error}"))
            .ok();
        let features = Features::available(table);
        let has_avx512 = Features::needed_for(&[iced_x86::CpuidFeature::AVX512F])
            .is_some_and(|it| features.contains(it));
        let avx512_layout = table.avx512_layout().filter(|_| has_avx512);
        Self { features, memory, stubs: FxHashMap::default(), avx512_layout }
    }

    /// Whether both the guest's CPUID table and the host have what `op` needs.
    #[inline]
    pub(super) fn allows(&self, op: &Op) -> bool {
        self.features.contains(op.needs) && (op.class != Class::Avx512 || self.has_avx512())
    }

    /// Whether both the guest and the host have the AVX-512 registers.
    #[inline]
    pub fn has_avx512(&self) -> bool {
        self.avx512_layout.is_some()
    }

    /// Runs an instruction of `Kind::Vector` or `Kind::Stack`.
    ///
    /// It runs with every SIMD exception masked, and the flags that it raises are added to
    /// `frame.mxcsr`. The image's own MXCSR and last-instruction pointers stay as they are.
    #[inline]
    pub(super) fn run(
        &mut self,
        op: &Op,
        fpu: &mut FpuState,
        avx512: Option<&mut Avx512State>,
        gpr: &mut [u64; 16],
        frame: &mut Frame,
    ) -> Result<(), Fault> {
        let stub = match self.stubs.get(&op.shape.key()) {
            Some(&stub) => stub,
            None => self.compile(op)?,
        };
        frame.mxcsr = frame.mxcsr & mxcsr::VALID | mxcsr::MASKS;
        frame.rflags &= rflags::STATUS;
        let mut kept = [0; image::HOST_DEPENDENT.end - image::HOST_DEPENDENT.start];
        if op.kind == Kind::Stack {
            Fault::vector(Exception::MF).unless(fpu.pending_x87_exceptions() == 0)?;
            kept.copy_from_slice(&fpu.0[image::HOST_DEPENDENT]);
            fpu.normalize_x87();
            fpu.set_mxcsr(frame.mxcsr);
        }
        assert!(avx512.is_some() || !op.is_vex_or_evex());
        // SAFETY: the stub is live, keeps to the ABI, and reaches only its arguments. It
        // cannot fault: the host has the instruction, the memory operand is aligned and large
        // enough, MXCSR is valid and masks everything, no x87 exception is pending, and of RFLAGS
        // only the status flags are loaded.
        unsafe { stub(fpu, frame, gpr, avx512) };
        if op.kind == Kind::Stack {
            fpu.0[image::HOST_DEPENDENT].copy_from_slice(&kept);
        }
        Ok(())
    }

    #[cold]
    fn compile(&mut self, op: &Op) -> Result<Stub, Fault> {
        let fits = op.shape.code.op_code().memory_size().size() <= size_of::<Vector>();
        Fault::UD
            .unless(self.allows(op) && fits && matches!(op.kind, Kind::Vector | Kind::Stack))?;
        let code = stub::assemble(op, self.has_avx512()).map_err(|_| Fault::UnknownInstruction)?;
        let memory = self.memory.as_mut().ok_or(Unsupported::NoExecutableMemory)?;
        let entry = memory.append(&code).or_else(|| {
            self.stubs.clear();
            memory.clear();
            memory.append(&code)
        });
        let entry = entry.ok_or(Unsupported::NoExecutableMemory)?;
        // SAFETY: `assemble` makes a function of this type. It is forgotten before its memory is
        // used again.
        let stub = unsafe { std::mem::transmute::<*mut u8, Stub>(entry.as_ptr()) };
        self.stubs.insert(op.shape.key(), stub);
        Ok(stub)
    }
}
