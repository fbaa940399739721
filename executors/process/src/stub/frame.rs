//! The signal frame, in which a guest's registers rest while its stub waits.
//!
//! Guest code can write all of it. So only registers are taken from it, and all else that
//! `rt_sigreturn` reads is written afresh, from a frame that the kernel made before any guest ran.

use anyhow::{Context, Result, ensure};
use executor::bits::rflags::{AC, DF, FIXED, ID, IF, NT, STATUS, TF};
use executor::bits::seg::{CS, DS, ES, FS, GS, SS};
use executor::paging::is_canonical;
use executor::{CpuState, Segment};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::layout::{Region, SIGNAL_STACK};
use super::mailbox::Slot;
use super::script::Header;

/// The selectors of every Linux process.
pub const USER_CODE: u16 = 0x33;
pub const USER_DATA: u16 = 0x2B;
const USER_CODE_32: u16 = 0x23;

/// The flags that ring 3 can change.
const USER_FLAGS: u64 = STATUS | TF | DF | NT | AC | ID;
/// The register in each place of the context.
const GPR_ORDER: [usize; 16] = [8, 9, 10, 11, 12, 13, 14, 15, 7, 6, 5, 3, 2, 0, 1, 4];
/// Where the kernel describes an XSAVE image, in the bytes that the processor leaves to software.
const IMAGE_SIZE: usize = 468;
const IMAGE_COMPONENTS: usize = 472;

/// The kernel's `ucontext`, and the start of the `siginfo` after it.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct UserContext {
    flags_link_and_stack: [u64; 5],
    gpr: [u64; 16],
    rip: u64,
    rflags: u64,
    /// CS, two unused, and SS.
    selectors: [u16; 4],
    error_code: u64,
    vector: u64,
    old_mask: u64,
    cr2: u64,
    image: u64,
    reserved: [u64; 8],
    mask: u64,
    signal: i32,
    errno: i32,
    code: i64,
    address: u64,
}

/// Why guest code stopped, as its stub tells it.
#[derive(Clone, Copy, Debug)]
pub struct Signal {
    pub number: i32,
    /// A process sent it, so the rest means nothing.
    pub was_sent: bool,
    pub vector: u64,
    pub error_code: u64,
    /// That of a page fault, or the one after a system call.
    pub address: u64,
    /// The guest has loaded a segment register, which only a new stub can undo.
    pub has_selectors: bool,
}

/// Where the frames of one vCPU's stubs lie, and what they should hold.
pub struct Frames {
    region: Region,
    /// The offsets of the context and of the XSAVE image.
    context_at: u64,
    image_at: u64,
    context: UserContext,
    /// The image that is written, and a buffer for the one that is read.
    image: Vec<u8>,
    incoming: Vec<u8>,
    /// The components that the host saves, of those that a guest can have.
    components: u64,
}

impl Frames {
    /// Learns from the frame at `address` in `slot`. While guest code runs, `mask` is blocked.
    pub fn new(region: Region, slot: &Slot, address: u64, mask: u64) -> Result<Self> {
        let offset = |address: u64, size: usize| {
            let offset = address.wrapping_sub(region.at(0));
            let fits = offset >= SIGNAL_STACK.start && offset <= SIGNAL_STACK.end - size as u64;
            fits.then_some(offset).context("a signal frame is not on its stack")
        };
        let context_at = offset(address, size_of::<UserContext>())?;
        let mut context = UserContext::new_zeroed();
        slot.read(context_at, context.as_mut_bytes());
        let mut legacy = [0; xsave::HEADER.end];
        slot.read(offset(context.image, legacy.len())?, &mut legacy);
        let size = usize::from(u16::from_le_bytes([legacy[IMAGE_SIZE], legacy[IMAGE_SIZE + 1]]));
        let components = u64::from(legacy[IMAGE_COMPONENTS]);
        ensure!(components & xsave::AVX != 0 && size >= xsave::AVX_AREA.end, "this host lacks AVX");
        let (image_at, mut image) = (offset(context.image, size)?, vec![0; size]);
        slot.read(image_at, &mut image);
        let context = UserContext { mask, signal: 0, ..context };
        let components = components & (xsave::X87 | xsave::SSE | xsave::AVX | xsave::AVX512);
        Ok(Self {
            region,
            context_at,
            image_at,
            context,
            incoming: image.clone(),
            image,
            components,
        })
    }

    /// The address that an honest signal handler reports.
    pub fn address(&self) -> u64 {
        self.region.at(self.context_at)
    }

    /// Has the stub that owns `slot` resume in `state`, by a script with the header returned.
    pub fn load(&mut self, slot: &Slot, state: &CpuState) -> Header {
        let rip = state.rip;
        let rflags = state.rflags & USER_FLAGS | IF | FIXED;
        let gpr = GPR_ORDER.map(|register| state.gpr[register]);
        slot.write(self.context_at, UserContext { gpr, rip, rflags, ..self.context }.as_bytes());
        // The bits above the first eight, such as that of the protection keys, stay as they were.
        let others = self.image[xsave::HEADER.start + 1];
        state.write_host_xsave(self.components, &mut self.image);
        self.image[xsave::HEADER.start + 1] = others;
        slot.write(self.image_at, &self.image);
        let [fs_base, gs_base] = [FS, GS].map(|segment| state.segments[segment].base);
        Header { calls: 0, fs_base, gs_base, context: self.address(), flags: rflags & ID | FIXED }
    }

    /// Whether the frame in `slot` is still the one that was loaded.
    pub fn is_unused(&self, slot: &Slot) -> bool {
        self.context(slot).signal == 0
    }

    fn context(&self, slot: &Slot) -> UserContext {
        let mut context = UserContext::new_zeroed();
        slot.read(self.context_at, context.as_mut_bytes());
        context
    }

    /// Takes the registers from `slot` and from the `words` of its handler's report.
    ///
    /// Returns `None`, with `state` as it was, if guest code has strayed into the stub's own. The
    /// registers may then hold the secret.
    pub fn store(&mut self, slot: &Slot, words: [u64; 6], state: &mut CpuState) -> Option<Signal> {
        let [address, fs_base, gs_base, selectors, ..] = words;
        let context = self.context(slot);
        let [code, _, _, stack] = context.selectors;
        let is_honest = address == self.address()
            && !self.region.holds_program(context.rip)
            && [context.rip, fs_base, gs_base].into_iter().all(is_canonical)
            && matches!(code, USER_CODE | USER_CODE_32);
        if !is_honest {
            return None;
        }
        for (register, value) in GPR_ORDER.into_iter().zip(context.gpr) {
            state.gpr[register] = value;
        }
        state.rip = context.rip;
        state.set_flags(USER_FLAGS, context.rflags);
        slot.read(self.image_at, &mut self.incoming);
        state.read_host_xsave(self.components & state.xcr0, &self.incoming);

        let has_selectors = selectors != 0 || code != USER_CODE || stack != USER_DATA;
        if has_selectors {
            state.segments[CS] = Segment::flat_code(code, code == USER_CODE);
            for (n, segment) in [ES, DS, FS, GS].into_iter().enumerate() {
                state.segments[segment] = match (selectors >> (16 * n)) as u16 {
                    null @ 0..=3 => Segment::null(null, 0),
                    selector => Segment { selector, ..state.segments[SS] },
                };
            }
        }
        (state.segments[FS].base, state.segments[GS].base) = (fs_base, gs_base);
        let UserContext { signal: number, vector, error_code, .. } = context;
        let address = if number == libc::SIGSYS { context.address } else { context.cr2 };
        let was_sent = context.code as i32 <= 0;
        Some(Signal { number, was_sent, vector, error_code, address, has_selectors })
    }
}
