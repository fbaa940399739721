//! The page walk, for 32-bit, PAE and 4-level paging (SDM Vol. 3A, "Paging").

use super::ram::HostPtr;
use super::tlb::Source;
use super::{Access, PAGE_MASK, PAGE_SHIFT, Privilege, is_canonical, left_in_page};
use crate::bits::{cr0, cr4, efer};
use crate::fault::Fault;
use crate::{Cpu, Exception};

/// MAXPHYADDR, as CPUID reports it.
pub(crate) const PHYSICAL_BITS: u32 = 40;
const FRAME: u64 = ((1 << PHYSICAL_BITS) - 1) & !PAGE_MASK;
const ABOVE_PHYSICAL: u64 = (1 << 52) - (1 << PHYSICAL_BITS);

const PRESENT: u64 = 1 << 0;
const WRITABLE: u64 = 1 << 1;
const USER: u64 = 1 << 2;
const ACCESSED: u64 = 1 << 5;
const DIRTY: u64 = 1 << 6;
const LARGE: u64 = 1 << 7;
const GLOBAL: u64 = 1 << 8;
const LARGE_PAT: u64 = 1 << 12;
const NO_EXECUTE: u64 = 1 << 63;

/// Bits of a page fault's error code.
mod error {
    pub const PROTECTION: u16 = 1 << 0;
    pub const WRITE: u16 = 1 << 1;
    pub const USER: u16 = 1 << 2;
    pub const RESERVED: u16 = 1 << 3;
    pub const FETCH: u16 = 1 << 4;
}

/// The result of a walk, before permissions are checked.
struct Walk {
    physical: u64,
    page_shift: u32,
    /// WRITABLE and USER if every level has them; NO_EXECUTE if any has; the leaf's other bits.
    rights: u64,
    /// The entries that were used, and their values. The leaf is last.
    entries: [Option<(HostPtr, u64)>; 4],
    entry_size: u8,
}

/// A permitted access's translation.
pub(crate) struct Translation {
    pub physical: u64,
    pub source: Source,
    /// The TLB may serve writes: they are allowed, and the dirty bit is set.
    pub cache_writes: bool,
}

impl Cpu {
    /// The physical address behind `linear`, whatever its permissions. This changes nothing.
    pub fn translate(&self, linear: u64) -> Option<u64> {
        is_canonical(linear).then(|| self.walk(linear).ok()).flatten().map(|walk| walk.physical)
    }

    /// Reads RAM by linear address, as a debugger does. Returns how many bytes were mapped.
    pub fn peek(&self, linear: u64, data: &mut [u8]) -> usize {
        self.each_page(linear, data.len(), |host, _, range| host.read(&mut data[range]))
    }

    /// Writes RAM by linear address, even if it is read-only. Returns how many bytes were mapped.
    pub fn poke(&self, linear: u64, data: &[u8]) -> usize {
        self.each_page(linear, data.len(), |host, physical, range| {
            host.write(&data[range.clone()]);
            self.ram.note_write(physical, range.len());
        })
    }

    fn each_page(
        &self,
        linear: u64,
        length: usize,
        mut visit: impl FnMut(HostPtr, u64, std::ops::Range<usize>),
    ) -> usize {
        let mut done = 0;
        while done < length
            && let Some(physical) = self.translate(linear.wrapping_add(done as u64))
            && let Some(host) = self.ram.host(physical)
        {
            let end = length.min(done + left_in_page(physical));
            visit(host, physical, done..end);
            done = end;
        }
        done
    }

    /// Translates an access, sets the accessed and dirty bits, or raises its fault.
    pub(crate) fn translate_access(
        &mut self,
        linear: u64,
        access: Access,
        privilege: Privilege,
    ) -> Result<Translation, Fault> {
        Fault::GP.unless(is_canonical(linear))?;
        let cause = loop {
            let mut walk = match self.walk(linear) {
                Ok(walk) => walk,
                Err(cause) => break cause,
            };
            if !self.permits(walk.rights, access, privilege) {
                break error::PROTECTION;
            }
            if !walk.set_accessed(access == Access::Write) {
                continue;
            }
            self.evidence.add(&self.state, walk.entries.iter().flatten().copied());
            let dirty = access == Access::Write || walk.rights & DIRTY != 0;
            let global = walk.rights & GLOBAL != 0 && self.state.cr4 & cr4::PGE != 0;
            return Ok(Translation {
                physical: walk.physical,
                source: Source { linear, privilege, global, page_shift: walk.page_shift },
                cache_writes: dirty && self.permits(walk.rights, Access::Write, privilege),
            });
        };
        let tells_fetches = self.state.efer & efer::NXE != 0 || self.state.cr4 & cr4::SMEP != 0;
        let kind = match access {
            Access::Write => error::WRITE,
            Access::Execute if tells_fetches => error::FETCH,
            _ => 0,
        };
        let user = if privilege == Privilege::User { error::USER } else { 0 };
        self.state.cr2 = linear;
        Err(Fault::with_code(Exception::PF, cause | kind | user))
    }

    fn permits(&self, rights: u64, access: Access, privilege: Privilege) -> bool {
        let state = &self.state;
        if state.cr0 & cr0::PG == 0 {
            return true;
        }
        let user_page = rights & USER != 0;
        let reachable = match (privilege, access) {
            (Privilege::User, _) => user_page,
            _ if !user_page => true,
            (_, Access::Execute) => state.cr4 & cr4::SMEP == 0,
            (Privilege::UserAccess, _) => true,
            _ => state.cr4 & cr4::SMAP == 0,
        };
        let ignores_read_only = privilege != Privilege::User && state.cr0 & cr0::WP == 0;
        reachable
            && match access {
                Access::Read => true,
                Access::Write => rights & WRITABLE != 0 || ignores_read_only,
                Access::Execute => rights & NO_EXECUTE == 0,
            }
    }

    /// Walks the tables. An error is the cause part of a page fault's error code.
    fn walk(&self, linear: u64) -> Result<Walk, u16> {
        let state = &self.state;
        let mut walk = Walk {
            physical: linear,
            page_shift: PAGE_SHIFT,
            rights: WRITABLE | USER,
            entries: [None; 4],
            entry_size: 8,
        };
        if state.cr0 & cr0::PG == 0 {
            walk.rights |= DIRTY;
            return Ok(walk);
        }
        let (mut table, shifts): (u64, &[u32]) = if state.long_mode() {
            (state.cr3 & FRAME, &[39, 30, 21, 12])
        } else if state.cr4 & cr4::PAE != 0 {
            // The four PDPTEs carry no rights and no accessed bit.
            let at = (state.cr3 & 0xFFFF_FFE0) + 8 * (linear >> 30 & 3);
            let pdpte = self.ram.host(at).map_or(0, |host| host.load(8));
            if pdpte & PRESENT == 0 {
                return Err(0);
            }
            (pdpte & FRAME, &[21, 12])
        } else {
            walk.entry_size = 4;
            (state.cr3 & 0xFFFF_F000, &[22, 12])
        };
        let size = u64::from(walk.entry_size);
        let reserved = ABOVE_PHYSICAL | if state.efer & efer::NXE == 0 { NO_EXECUTE } else { 0 };
        for (level, &shift) in shifts.iter().enumerate() {
            let offset = (linear >> shift).wrapping_mul(size) & PAGE_MASK;
            let host = self.ram.host(table + offset).ok_or(0_u16)?;
            let entry = host.load(walk.entry_size);
            if entry & PRESENT == 0 {
                return Err(0);
            }
            let large_pages = shift > PAGE_SHIFT && (size == 8 || state.cr4 & cr4::PSE != 0);
            let leaf = shift == PAGE_SHIFT || large_pages && entry & LARGE != 0;
            let within = (1 << shift) - 1;
            let misaligned = leaf && (shift == 39 || entry & FRAME & within & !LARGE_PAT != 0);
            if entry & reserved != 0 || misaligned {
                return Err(error::PROTECTION | error::RESERVED);
            }
            walk.entries[level] = Some((host, entry));
            walk.rights =
                walk.rights & entry & (WRITABLE | USER) | (walk.rights | entry) & NO_EXECUTE;
            table = entry & FRAME;
            if leaf {
                walk.rights |= entry & (DIRTY | GLOBAL);
                walk.physical = table & !within | linear & within;
                walk.page_shift = shift;
                break;
            }
        }
        Ok(walk)
    }
}

impl Walk {
    /// Sets the accessed bits and perhaps the dirty one. Fails if an entry has changed since.
    fn set_accessed(&mut self, dirty: bool) -> bool {
        let mut bits = if dirty { ACCESSED | DIRTY } else { ACCESSED };
        for (host, entry) in self.entries.iter_mut().rev().flatten() {
            let old = std::mem::replace(entry, *entry | bits);
            if old != *entry && !host.compare_exchange(self.entry_size, old, *entry) {
                return false;
            }
            bits = ACCESSED;
        }
        true
    }
}
