//! The rules on the state components of leaf 0xD, which Linux's XSAVE set-up checks or relies on.

use super::layout::{self, Component, INSTRUCTIONS, PALETTES, TILE_BYTES, TILE_COUNT, TILE_SIZE};
use super::{Outcome, both, broken, set};
use crate::Register::{Eax, Ebx, Ecx};
use crate::component::{KNOWN, Known, TILE_CONFIG, TILE_DATA};
use crate::processor::{Complaint, HIGHEST_LEAF};
use crate::{Location, Processor, leaf};

const USER_COMPONENTS: Location = Location::new(leaf::XSAVE, 0, Eax);

/// The problems and mends of several components, as one finding.
fn all_of(faults: impl IntoIterator<Item = (String, String)>) -> Outcome {
    let (problems, mends): (Vec<_>, Vec<_>) = faults.into_iter().unzip();
    match mends.into_iter().reduce(both) {
        Some(mend) => broken(problems.join("; "), mend),
        None => Ok(None),
    }
}

pub fn leaf_in_range(cpu: &Processor) -> Outcome {
    if !layout::has_xsave(cpu)? {
        return Ok(None);
    }
    match cpu.register(HIGHEST_LEAF)? {
        leaf::XSAVE.. => Ok(None),
        highest => broken(
            format!("XSAVE needs leaf 0xd, but the highest basic leaf is {highest:#x}"),
            set(HIGHEST_LEAF, leaf::XSAVE),
        ),
    }
}

/// Whether leaf 0xD means anything. If not, `leaf_in_range` is the one rule that says so.
pub fn is_described(cpu: &Processor) -> Result<bool, Location> {
    Ok(layout::has_xsave(cpu)? && leaf_in_range(cpu).ok().flatten().is_none())
}

pub fn legacy_state(cpu: &Processor) -> Outcome {
    const LEGACY: u32 = (xsave::X87 | xsave::SSE) as u32;
    if !is_described(cpu)? || cpu.bits(USER_COMPONENTS, LEGACY)? == LEGACY {
        return Ok(None);
    }
    broken(
        format!("{USER_COMPONENTS} lacks the x87 state or the SSE state, bits 0 and 1"),
        cpu.mend(USER_COMPONENTS, LEGACY, LEGACY),
    )
}

/// XSETBV takes some components only together (SDM Vol. 1, 13.3).
pub fn dependencies(cpu: &Processor) -> Outcome {
    const XFD: u32 = 1 << 4;
    /// The components of a feature, and those that it needs besides.
    const GROUPS: [(&str, &[u32], &[u32]); 3] =
        [("MPX", &[3, 4], &[]), ("AVX-512", &[5, 6, 7], &[2]), ("AMX", &[17, 18], &[])];
    if !is_described(cpu)? {
        return Ok(None);
    }
    for (name, own, others) in GROUPS {
        let of = |indexes: &'static [u32]| KNOWN.iter().filter(|k| indexes.contains(&k.index));
        let mut enabled = None;
        for known in of(own) {
            enabled = enabled.or(layout::linux_enables(cpu, known)?.then_some(known));
        }
        let Some(enabled) = enabled else { continue };
        for needed in of(others).chain(of(own)) {
            if !layout::linux_enables(cpu, needed)? {
                let (flags, feature) = needed.feature;
                let (at, bit) = layout::announcement(needed.index, false);
                let (at, bit) = if cpu.flag(at, bit)? { (flags, feature) } else { (at, bit) };
                // Announcing a component that has no subleaf would only move the fault.
                let described = cpu.register(Location::new(leaf::XSAVE, needed.index, Eax));
                return broken(
                    format!(
                        "{name} needs the {} state beside the {} state, but bit {} of {at} is clear",
                        needed.name,
                        enabled.name,
                        bit.ilog2()
                    ),
                    match needed.offsets.filter(|_| !described.is_ok_and(|size| size != 0)) {
                        Some(_) => cpu.mend(enabled.feature.0, enabled.feature.1, 0),
                        None => cpu.mend(at, bit, bit),
                    },
                );
            }
        }
        if enabled.index == TILE_CONFIG && !cpu.flag(INSTRUCTIONS, XFD)? {
            return broken(
                format!(
                    "Linux enables TILEDATA only with XFD, but bit 4 of {INSTRUCTIONS} is clear"
                ),
                cpu.mend(INSTRUCTIONS, XFD, XFD),
            );
        }
    }
    Ok(None)
}

pub fn size(cpu: &Processor) -> Outcome {
    let wrong_size = |known: &Known, stated: u32, right: u32| {
        let at = Location::new(leaf::XSAVE, known.index, Eax);
        let name = known.name;
        let problem = format!(
            "{at} gives the {name} state {stated} bytes, and Linux's structure has {right}"
        );
        (problem, set(at, right))
    };
    let components = match layout::components(cpu) {
        Ok(components) => components,
        Err(missing) => {
            let named = cpu.complaints.iter().filter_map(|complaint| match *complaint {
                Complaint::Structure { index, size } => Some((Known::find(index)?, size)),
                _ => None,
            });
            let finding = all_of(named.map(|(known, size)| wrong_size(known, size, known.size)))?;
            return finding.map(Some).ok_or(missing);
        }
    };
    all_of(components.iter().filter(|c| c.stated.size != c.right.size).filter_map(|c| {
        let (problem, mut mend) = wrong_size(c.known?, c.stated.size, c.right.size);
        if is_blank(c) {
            let flags = u32::from(c.right.aligned) * leaf::ALIGNED_COMPONENT
                + u32::from(c.right.supervisor) * leaf::SUPERVISOR_COMPONENT;
            let fields = [(Ebx, c.right.offset), (Ecx, flags)].into_iter();
            mend = fields.filter(|f| f.1 != 0).fold(mend, |m, (r, v)| both(m, set(c.at(r), v)));
        }
        Some((problem, mend))
    }))
}

/// Whether the subleaf is all zeros. Then `size` mends the whole of it.
fn is_blank(Component { stated, .. }: &Component) -> bool {
    stated.size == 0 && stated.offset == 0 && !stated.aligned && !stated.supervisor
}

/// The LBR state has a rule of its own, and so have the components that Linux enables.
pub fn empty(cpu: &Processor) -> Outcome {
    let components = layout::components(cpu)?;
    let mut empty = (components.iter())
        .filter(|c| c.right.size == 0 && c.index != leaf::LBR_COMPONENT)
        .map(|c| (c, layout::announcement(c.index, c.right.supervisor)));
    let Some((first, (at, bit))) = empty.next() else { return Ok(None) };
    let bits =
        empty.filter(|(_, place)| place.0 == at).fold(bit, |bits, (_, place)| bits | place.1);
    broken(
        format!("{at} announces {}, but {} gives it 0 bytes", first.name(), first.at(Eax)),
        cpu.mend(at, bits, 0),
    )
}

pub fn tile_palette(cpu: &Processor) -> Outcome {
    const BYTES_PER_ROW: u32 = 64;
    let components = layout::components(cpu)?;
    let Some(data) = components.iter().find(|c| c.index == TILE_DATA && c.known.is_some()) else {
        return Ok(None);
    };
    if cpu.register(HIGHEST_LEAF)? < leaf::TILES {
        return broken(
            format!("AMX needs leaf 0x1d, which is beyond {HIGHEST_LEAF}"),
            set(HIGHEST_LEAF, leaf::TILES),
        );
    }
    let mut faults = Vec::new();
    let palettes = cpu.register(PALETTES)?;
    // A second palette may be described one day. Then Linux takes its tiles too.
    let last = Location::new(leaf::TILES, palettes, Eax);
    if palettes == 0 || palettes > 1 && cpu.register(last)? >> 16 != TILE_SIZE {
        let problem = format!("{PALETTES} counts {palettes} palettes, and there is 1");
        faults.push((problem, set(PALETTES, 1)));
    }
    let (bytes, count) = (cpu.register(TILE_BYTES)? >> 16, cpu.register(TILE_COUNT)? >> 16);
    let total = data.right.size;
    if bytes != TILE_SIZE {
        let problem = format!(
            "{TILE_BYTES} gives a tile {bytes} bytes, and Linux's structure has {TILE_SIZE}"
        );
        faults.push((problem, set(TILE_BYTES, TILE_SIZE << 16 | total & 0xFFFF)));
    }
    if count * TILE_SIZE != total {
        let tiles = total / TILE_SIZE;
        let problem =
            format!("{TILE_COUNT} counts {count} tiles, and the TILEDATA state holds {tiles}");
        faults.push((problem, set(TILE_COUNT, tiles << 16 | BYTES_PER_ROW)));
    }
    all_of(faults)
}

pub fn kind(cpu: &Processor) -> Outcome {
    let components = layout::components(cpu)?;
    let mut faults = Vec::new();
    for c in components.iter().filter(|c| c.known.is_some() && !is_blank(c)) {
        let (name, supervisor) = (c.name(), c.right.supervisor);
        let (kind, bit) = if supervisor { ("supervisor", "clear") } else { ("user", "set") };
        if c.stated.supervisor != supervisor {
            faults.push((
                format!("{name} is {kind} state, but bit 0 of {} is {bit}", c.at(Ecx)),
                cpu.mend(c.at(Ecx), leaf::SUPERVISOR_COMPONENT, supervisor.into()),
            ));
        }
        if layout::is_announced(cpu, c.index, !supervisor)? {
            let ((wrong, bit), (right, _)) = (
                layout::announcement(c.index, !supervisor),
                layout::announcement(c.index, supervisor),
            );
            let mut mend = cpu.mend(wrong, bit, 0);
            if !cpu.flag(right, bit)? {
                mend = both(mend, cpu.mend(right, bit, bit));
            }
            faults.push((format!("{name} is {kind} state, but {wrong} announces it"), mend));
        }
        // Two mends of one mask would undo each other.
        if !faults.is_empty() {
            break;
        }
    }
    all_of(faults)
}

pub fn offset(cpu: &Processor) -> Outcome {
    let components = layout::components(cpu)?;
    all_of(components.iter().filter(|c| c.stated.offset != c.right.offset && !is_blank(c)).map(|c| {
        let (at, name) = (c.at(Ebx), c.name());
        let (stated, right) = (c.stated.offset, c.right.offset);
        (
            format!("{at} puts {name} at {stated}, out of order or over other state; it belongs at {right}"),
            set(at, right),
        )
    }))
}

/// The flag matters only where it moves something in Linux's own area.
pub fn alignment(cpu: &Processor) -> Outcome {
    let components = layout::components(cpu)?;
    if components.is_empty() || !layout::has_compaction(cpu)? {
        return Ok(None);
    }
    let mut end = layout::BASE;
    all_of(components.iter().filter(|c| c.known.is_some()).filter_map(|c| {
        let stated = layout::Shape { aligned: c.stated.aligned, ..c.right }.end_after(end);
        end = c.right.end_after(end);
        let (verb, bit) = if c.right.aligned { ("is", "clear") } else { ("is not", "set") };
        (stated != end && !is_blank(c)).then(|| {
            let flag = u32::from(c.right.aligned) * leaf::ALIGNED_COMPONENT;
            (
                format!(
                    "{} {verb} aligned to 64 bytes, but bit 1 of {} is {bit}",
                    c.name(),
                    c.at(Ecx)
                ),
                cpu.mend(c.at(Ecx), leaf::ALIGNED_COMPONENT, flag),
            )
        })
    }))
}
