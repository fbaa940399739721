//! The XSAVE area that leaf 0xD describes, beside the one that it should describe.
//!
//! The totals are judged by the second, so that a wrong component is never blamed on a total.

use crate::Register::{self, Eax, Ebx, Ecx, Edx};
use crate::component::{self, Known};
use crate::processor::Complaint;
use crate::{Feature, Location, Processor, leaf};

pub const INSTRUCTIONS: Location = Location::new(leaf::XSAVE, 1, Eax);
/// The legacy area and the header.
pub const BASE: u64 = xsave::HEADER.end as u64;
/// The bytes of one tile register.
pub const TILE_SIZE: u32 = 1024;
pub const PALETTES: Location = Location::new(leaf::TILES, 0, Eax);
pub const TILE_BYTES: Location = Location::new(leaf::TILES, 1, Eax);
pub const TILE_COUNT: Location = Location::new(leaf::TILES, 1, Ebx);

/// The fields of a component's subleaf.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Shape {
    pub size: u32,
    pub offset: u32,
    pub aligned: bool,
    pub supervisor: bool,
}

impl Shape {
    /// Where it ends in the standard format. Zero for supervisor state, which has no place there.
    pub fn standard_end(self) -> u64 {
        if self.supervisor { 0 } else { u64::from(self.offset) + u64::from(self.size) }
    }

    /// Where it ends in the compacted format, if the component before it ends at `offset`.
    pub fn end_after(self, offset: u64) -> u64 {
        offset.next_multiple_of(if self.aligned { xsave::ALIGNMENT } else { 1 })
            + u64::from(self.size)
    }
}

/// An announced state component beyond the legacy area.
pub struct Component {
    pub index: u32,
    /// Linux's idea of it, unless Linux is known to leave it off.
    pub known: Option<&'static Known>,
    /// Whether Linux is known to enable it.
    pub surely_enabled: bool,
    pub stated: Shape,
    pub right: Shape,
}

impl Component {
    pub fn at(&self, register: Register) -> Location {
        Location::new(leaf::XSAVE, self.index, register)
    }

    pub fn name(&self) -> String {
        Known::find(self.index).map_or_else(
            || format!("state component {}", self.index),
            |known| format!("the {} state", known.name),
        )
    }

    /// Its offset on Intel's processors and on AMD's, if it is user state that Linux may enable.
    pub fn usual_offsets(&self) -> Option<[u32; 2]> {
        self.known?.offsets
    }
}

/// Whether the processor has XSAVE. Linux prints leaf 0xD alone, and only where it has.
pub fn has_xsave(cpu: &Processor) -> Result<bool, Location> {
    let flag = Feature::Xsave.flag();
    cpu.flag(Location::new(flag.leaf, flag.subleaf, flag.register), flag.mask).or_else(|missing| {
        cpu.register(Location::new(leaf::XSAVE, 0, Eax)).map(|bits| bits != 0).or(Err(missing))
    })
}

pub fn has_xsaves(cpu: &Processor) -> Result<bool, Location> {
    cpu.flag(INSTRUCTIONS, Feature::Xsaves.flag().mask)
}

pub fn has_compaction(cpu: &Processor) -> Result<bool, Location> {
    cpu.flag(INSTRUCTIONS, Feature::Xsavec.flag().mask | Feature::Xsaves.flag().mask)
}

/// The register that announces a component for XCR0 or for IA32_XSS, and its bit there.
pub fn announcement(index: u32, supervisor: bool) -> (Location, u32) {
    let register = if index >= 32 {
        Edx
    } else if supervisor {
        Ecx
    } else {
        Eax
    };
    (Location::new(leaf::XSAVE, supervisor.into(), register), 1 << (index % 32))
}

pub fn is_announced(cpu: &Processor, index: u32, supervisor: bool) -> Result<bool, Location> {
    let (at, mask) = announcement(index, supervisor);
    cpu.flag(at, mask)
}

/// Whether Linux enables a component. It pays no heed to which of the two masks announces it.
pub fn linux_enables(cpu: &Processor, known: &Known) -> Result<bool, Location> {
    let announced = is_announced(cpu, known.index, false)? || is_announced(cpu, known.index, true)?;
    let (flags, feature) = known.feature;
    Ok(announced && (!known.is_supervisor() || has_xsaves(cpu)?) && cpu.flag(flags, feature)?)
}

/// The announced components, in the order of the compacted format. None without XSAVE.
pub fn components(cpu: &Processor) -> Result<Vec<Component>, Location> {
    let mut components = Vec::new();
    if has_xsave(cpu)? {
        for index in leaf::COMPONENTS {
            let user = is_announced(cpu, index, false)?;
            if user || is_announced(cpu, index, true)? {
                components.push(component(cpu, index, user)?);
            }
        }
    }
    mend_offsets(&mut components);
    Ok(components)
}

fn component(cpu: &Processor, index: u32, user: bool) -> Result<Component, Location> {
    let read = |register| cpu.register(Location::new(leaf::XSAVE, index, register));
    let stated = Shape {
        size: read(Eax)?,
        offset: read(Ebx)?,
        aligned: read(Ecx)? & leaf::ALIGNED_COMPONENT != 0,
        supervisor: read(Ecx)? & leaf::SUPERVISOR_COMPONENT != 0,
    };
    let complained = cpu.complaints.contains(&Complaint::Structure { index, size: stated.size });
    let known = Known::find(index);
    let enabled = known.map_or(Ok(false), |known| linux_enables(cpu, known));
    // Zen 2 describes 64 bytes of PKRU state without offering PKU, so there a guess would be wrong.
    let guess = index != component::PKRU || stated.size <= 8 || complained;
    let known = known.filter(|_| enabled.unwrap_or(guess));
    let right = match known {
        Some(known) => Shape {
            size: if palette_explains(cpu, index, stated.size) { stated.size } else { known.size },
            offset: stated.offset,
            aligned: known.is_aligned(),
            supervisor: known.is_supervisor(),
        },
        None => Shape { supervisor: !user, ..stated },
    };
    Ok(Component { index, known, surely_enabled: enabled == Ok(true), stated, right })
}

/// Linux takes any number of tiles, so long as leaf 0x1D gives the same.
fn palette_explains(cpu: &Processor, index: u32, size: u32) -> bool {
    index == component::TILE_DATA
        && size != 0
        && cpu.register(TILE_COUNT).is_ok_and(|count| (count >> 16) * TILE_SIZE == size)
}

/// Any offsets will do if the components lie in order and apart. If not, those are blamed that
/// differ from the nearer of Intel's layout and AMD's.
fn mend_offsets(components: &mut [Component]) {
    let placed = || components.iter().filter_map(|c| Some((c, c.usual_offsets()?)));
    let is_orderly = |offset: &dyn Fn(&Component, [u32; 2]) -> u32| {
        let mut end = BASE;
        placed().all(|(c, usual)| {
            let start = u64::from(offset(c, usual));
            start >= std::mem::replace(&mut end, start + u64::from(c.right.size))
        })
    };
    if is_orderly(&|c, _| c.stated.offset) {
        return;
    }
    let differences =
        |vendor: usize| placed().filter(|(c, o)| c.stated.offset != o[vendor]).count();
    let vendor = usize::from(differences(1) < differences(0) && is_orderly(&|_, usual| usual[1]));
    for component in components {
        if let Some(usual) = component.usual_offsets() {
            component.right.offset = usual[vendor];
        }
    }
}
