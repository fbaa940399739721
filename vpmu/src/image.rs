//! The host's side of XSAVES: a vCPU's LBR state while no core holds it.

use xsave::{Fault, INITIAL_FPU, Mode, Request, Restore, RestoreOp, Save, SaveOp};

use crate::LbrStack;
use crate::msr::{LbrMsr, MAX_LBR_DEPTH};

const CAPACITY: usize = xsave::compacted_size(xsave::LBR, xsave::lbr_size(MAX_LBR_DEPTH));
const LBR_ONLY: Request =
    Request { mask: xsave::LBR, xcr0: xsave::X87, xss: xsave::LBR, mode: Mode::RexW };

/// A compacted XSAVE area that holds component 15 alone, byte for byte as XSAVES writes it.
///
/// ```
/// use perfvisor_vpmu::{LbrImage, LbrStack, Vpmu, msr};
///
/// let model = "lbr".parse()?;
/// let mut vcpu = Vpmu::new(&model);
/// vcpu.write_msr(msr::IA32_LBR_0_FROM_IP, 0x1000)?;
/// let image = LbrImage::new(vcpu.lbr_mut());
/// assert_eq!(image.as_bytes().len(), 576 + 808);
///
/// let mut core = LbrStack::new(&model);
/// image.restore(&mut core)?;
/// assert_eq!(&core, vcpu.lbr());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[repr(C, align(64))]
pub struct LbrImage {
    area: [u8; CAPACITY],
    /// XRSTORS never writes IA32_LBR_DEPTH, so a switch moves it apart, as a hypervisor must.
    depth: usize,
}

impl LbrImage {
    /// An image of `stack`.
    pub fn new(stack: &mut LbrStack) -> Self {
        let mut image = Self { area: [0; CAPACITY], depth: 0 };
        image.save(stack);
        image
    }

    /// Takes in what [`as_bytes`](Self::as_bytes) gave. The contents are checked on restore.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Fault> {
        let depth = (0..=MAX_LBR_DEPTH).find(|&depth| area_len(depth) == bytes.len());
        let mut image =
            Self { area: [0; CAPACITY], depth: depth.ok_or(Fault::UnsupportedLbrState)? };
        image.area[..bytes.len()].copy_from_slice(bytes);
        Ok(image)
    }

    /// The area, up to the end of the last entry.
    pub fn as_bytes(&self) -> &[u8] {
        &self.area[..area_len(self.depth)]
    }

    /// Runs XSAVES on `stack`, which keeps its contents.
    pub fn save(&mut self, stack: &mut LbrStack) {
        self.depth = stack.depth();
        Save::new(SaveOp::Xsaves, LBR_ONLY, &INITIAL_FPU, stack)
            .store(&INITIAL_FPU, stack, &mut self.area)
            .expect("the area has room for the deepest stack");
    }

    /// Gives `stack` the saved depth and runs XRSTORS on it.
    ///
    /// This fails only for an image from another model, or from corrupt bytes.
    pub fn restore(&self, stack: &mut LbrStack) -> Result<(), Fault> {
        if stack.depth() != self.depth {
            stack
                .write(LbrMsr::Depth, self.depth as u64)
                .map_err(|_| Fault::UnsupportedLbrState)?;
        }
        let header = self.area[xsave::HEADER.start..].first_chunk().ok_or(Fault::AreaTooShort)?;
        let mut unused_fpu = INITIAL_FPU;
        Restore::new(RestoreOp::Xrstors, LBR_ONLY, header, stack)?.load(
            &self.area,
            &mut unused_fpu,
            stack,
        )
    }
}

fn area_len(depth: usize) -> usize {
    xsave::compacted_size(xsave::LBR, xsave::lbr_size(depth))
}
