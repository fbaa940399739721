//! What the engine makes of a page walk: permissions, faults, and a debugger's accesses.

use executor::paging::entry::{DIRTY, GLOBAL, NO_EXECUTE, USER, WRITABLE};
use executor::paging::{Controls, Hole, PageTables};

use super::ram::HostPtr;
use super::tlb::Source;
use super::{Access, Privilege, is_canonical, left_in_page};
use crate::bits::{cr0, cr4, efer};
use crate::cpu::Core;
use crate::fault::Fault;
use crate::{CpuState, Exception, Ram};

/// Bits of a page fault's error code.
mod error {
    pub const PROTECTION: u16 = 1 << 0;
    pub const WRITE: u16 = 1 << 1;
    pub const USER: u16 = 1 << 2;
    pub const RESERVED: u16 = 1 << 3;
    pub const FETCH: u16 = 1 << 4;
}

/// A permitted access's translation.
pub(crate) struct Translation {
    pub physical: u64,
    pub source: Source,
    /// The TLB may serve writes: they are allowed, and the dirty bit is set.
    pub cache_writes: bool,
}

/// RAM as a walk reads it.
struct Tables<'a>(&'a Ram);

impl PageTables for Tables<'_> {
    type Place = HostPtr;

    #[inline]
    fn entry(&self, address: u64, size: u8) -> Option<(HostPtr, u64)> {
        self.0.host(address).map(|host| (host, host.load(size)))
    }
}

impl Ram {
    /// The physical address behind `linear`, whatever its permissions. This changes nothing.
    pub fn translate(&self, state: &CpuState, linear: u64) -> Option<u64> {
        let walk =
            Controls::of(state).walk(&Tables(self), linear).ok().filter(|_| is_canonical(linear));
        walk.map(|walk| walk.physical)
    }

    /// Reads RAM by linear address, as a debugger does. Returns how many bytes were mapped.
    pub fn peek(&self, state: &CpuState, linear: u64, data: &mut [u8]) -> usize {
        self.each_page(state, linear, data.len(), |host, _, range| host.read(&mut data[range]))
    }

    /// Writes RAM by linear address, even if it is read-only. Returns how many bytes were mapped.
    pub fn poke(&self, state: &CpuState, linear: u64, data: &[u8]) -> usize {
        self.each_page(state, linear, data.len(), |host, physical, range| {
            host.write(&data[range.clone()]);
            self.note_write(physical, range.len());
        })
    }

    fn each_page(
        &self,
        state: &CpuState,
        linear: u64,
        length: usize,
        mut visit: impl FnMut(HostPtr, u64, std::ops::Range<usize>),
    ) -> usize {
        let mut done = 0;
        while done < length
            && let Some(physical) = self.translate(state, linear.wrapping_add(done as u64))
            && let Some(host) = self.host(physical)
        {
            let end = length.min(done + left_in_page(physical));
            visit(host, physical, done..end);
            done = end;
        }
        done
    }

    /// Reads `N` quadwords by linear address, if they are all mapped.
    pub fn peek_words<const N: usize>(&self, state: &CpuState, linear: u64) -> Option<[u64; N]> {
        let mut words = [[0; 8]; N];
        let is_mapped = self.peek(state, linear, words.as_flattened_mut()) == 8 * N;
        is_mapped.then(|| words.map(u64::from_le_bytes))
    }
}

impl Core<'_> {
    /// Translates an access, sets the accessed and dirty bits, or raises its fault.
    pub(crate) fn translate_access(
        &mut self,
        linear: u64,
        access: Access,
        privilege: Privilege,
    ) -> Result<Translation, Fault> {
        Fault::GP.unless(is_canonical(linear))?;
        let cause = loop {
            let mut walk = match Controls::of(self.state).walk(&Tables(&self.ram), linear) {
                Ok(walk) => walk,
                Err(Hole { is_reserved: true, .. }) => break error::PROTECTION | error::RESERVED,
                Err(_) => break 0,
            };
            if !self.permits(walk.rights, access, privilege) {
                break error::PROTECTION;
            }
            let size = walk.entry_size;
            let exchange = |host: HostPtr, old, new| host.compare_exchange(size, old, new);
            if !walk.set_accessed(access == Access::Write, exchange) {
                continue;
            }
            self.engine.walk_log.add(self.state, walk.entries.iter().flatten().copied());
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
}
