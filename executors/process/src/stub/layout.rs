//! What a stub keeps for itself in an address space that is otherwise the guest's.

use std::ops::Range;

/// The addresses that Linux lets any process map.
pub const MAPPABLE: Range<u64> = 0x1_0000..0x7FFF_FFFF_F000;

/// The stub's own region is this large, and as much aligned.
pub const REGION_SIZE: u64 = 1 << 30;

pub const HUGE_PAGE: u64 = 2 << 20;

// Offsets in the region. From `SCRIPT` on, they are also those in the stub's slot of the mailbox.
/// The program, after its ELF headers.
pub const PROGRAM: Range<u64> = 0x100..0x1000;
/// The system calls that the stub is to make. It cannot write this.
pub const SCRIPT: Range<u64> = 0x1_0000..0x2_0000;
/// Where the kernel writes signal frames.
pub const SIGNAL_STACK: Range<u64> = 0x2_0000..0x2_8000;
/// The monotonic time at which guest code was last resumed.
pub const RESUMED_AT: u64 = SIGNAL_STACK.start;
/// Where translated code keeps the guest's registers while it uses them.
pub const SPILLS: Range<u64> = 0x3_F000..0x4_0000;
/// The host's return addresses of its calls. They reach into the end of the page before.
pub const RETURNS: Range<u64> = 0x4_0000..0x5_0000;
/// Its log. The page after it is not mapped.
pub const LOG: Range<u64> = 0x10_0000..0x20_0000;
/// Where its indirect branches go, by a hash of their targets.
pub const TARGETS: Range<u64> = 0x28_0000..0x30_0000;
/// The translated code itself.
pub const CODE: Range<u64> = 0x40_0000..0x440_0000;
/// In the zygote's slot, which has none of those: patched copies of pages of guest code.
pub const COPIES: Range<u64> = 0x4_0000..0x20_0000;
/// The distance between two slots.
pub const SLOT_SIZE: u64 = CODE.end;

// A stub's only descriptors, apart from a socket while it starts.
pub const RAM_FD: u64 = 1;
pub const MAILBOX_FD: u64 = 2;

/// Where the region lies.
#[derive(Clone, Copy, Debug)]
pub struct Region(u64);

impl Region {
    /// Linux puts nothing here unasked, and nor do the sanitizers or the usual runtimes.
    const CHOICES: Range<u64> = 0x6800_0000_0000..0x6F00_0000_0000;

    pub fn choose(random: u64) -> Self {
        let offset = random % (Self::CHOICES.end - Self::CHOICES.start);
        Self(Self::CHOICES.start + offset / REGION_SIZE * REGION_SIZE)
    }

    pub fn at(self, offset: u64) -> u64 {
        self.0 + offset
    }

    pub fn contains(self, linear: u64) -> bool {
        linear.wrapping_sub(self.0) < REGION_SIZE
    }

    /// Whether `linear` is where a log that is full would be written.
    pub fn is_past_log(self, linear: u64) -> bool {
        linear.wrapping_sub(self.at(LOG.end)) < PROGRAM.end
    }

    /// Whether `linear` is in the stub's own code.
    pub fn holds_program(self, linear: u64) -> bool {
        linear.wrapping_sub(self.0) <= PROGRAM.end
    }

    /// Whether a guest's page can lie at `linear`.
    pub fn leaves_free(self, linear: u64) -> bool {
        MAPPABLE.contains(&linear) && !self.contains(linear)
    }

    /// The rest of the address space.
    pub fn surroundings(self) -> [Range<u64>; 2] {
        [0..self.0, self.0 + REGION_SIZE..MAPPABLE.end]
    }
}
