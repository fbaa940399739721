//! Loads, stores and atomic updates by linear address. Each happens whole or faults first.

use std::ops::Range;
use std::sync::Mutex;

use sync::lock;

use super::ram::HostPtr;
use super::watch::LINE_SIZE;
use super::{Access, PAGE_MASK, PAGE_SHIFT, PAGE_SIZE, Privilege, left_in_page};
use crate::bits::{dr7, rflags};
use crate::cpu::Core;
use crate::fault::Fault;

/// Orders locked accesses that cross a cache line or reach a device. The host's own split lock
/// would stall every core, and some hosts kill the process for it.
static BUS_LOCK: Mutex<()> = Mutex::new(());

/// The part of an access that lies in one page.
struct Piece {
    physical: u64,
    /// `None` for a device.
    host: Option<HostPtr>,
    /// Which bytes of the access these are.
    range: Range<usize>,
}

/// An access of at most a page's length, translated.
type Pieces = [Option<Piece>; 2];

impl Core<'_> {
    #[inline(always)]
    pub(crate) fn privilege(&self) -> Privilege {
        match (self.state.cpl(), self.state.flag(rflags::AC)) {
            (3, _) => Privilege::User,
            (_, true) => Privilege::UserAccess,
            (_, false) => Privilege::Supervisor,
        }
    }

    /// Reads a value of 1, 2, 4 or 8 bytes.
    #[inline(always)]
    pub(crate) fn read(&mut self, linear: u64, size: u8) -> Result<u64, Fault> {
        self.read_as(linear, size, self.privilege())
    }

    /// Writes a value of 1, 2, 4 or 8 bytes.
    #[inline(always)]
    pub(crate) fn write(&mut self, linear: u64, size: u8, value: u64) -> Result<(), Fault> {
        self.write_as(linear, size, value, self.privilege())
    }

    #[inline]
    pub(crate) fn read_as(&mut self, linear: u64, size: u8, by: Privilege) -> Result<u64, Fault> {
        if let Some(host) = self.tlb.data(linear, size.into(), Access::Read, by) {
            return Ok(host.load(size));
        }
        let pieces = self.resolve(linear, size.into(), Access::Read, by)?;
        Ok(self.load_pieces(&pieces, size))
    }

    #[inline]
    pub(crate) fn write_as(
        &mut self,
        linear: u64,
        size: u8,
        value: u64,
        by: Privilege,
    ) -> Result<(), Fault> {
        if let Some(host) = self.tlb.data(linear, size.into(), Access::Write, by) {
            host.store(size, value);
        } else {
            let pieces = self.resolve(linear, size.into(), Access::Write, by)?;
            self.write_pieces(&pieces, &value.to_le_bytes());
        }
        Ok(())
    }

    pub(crate) fn read_bytes(&mut self, linear: u64, data: &mut [u8]) -> Result<(), Fault> {
        let (mut at, by) = (linear, self.privilege());
        for chunk in data.chunks_mut(PAGE_SIZE as usize) {
            if let Some(host) = self.tlb.data(at, chunk.len(), Access::Read, by) {
                host.read(chunk);
            } else {
                let pieces = self.resolve(at, chunk.len(), Access::Read, by)?;
                self.read_pieces(&pieces, chunk);
            }
            at = at.wrapping_add(PAGE_SIZE);
        }
        Ok(())
    }

    pub(crate) fn write_bytes(&mut self, linear: u64, data: &[u8]) -> Result<(), Fault> {
        if data.len() > PAGE_SIZE as usize {
            self.check_write(linear, data.len())?;
        }
        let (mut at, by) = (linear, self.privilege());
        for chunk in data.chunks(PAGE_SIZE as usize) {
            if let Some(host) = self.tlb.data(at, chunk.len(), Access::Write, by) {
                host.write(chunk);
            } else {
                let pieces = self.resolve(at, chunk.len(), Access::Write, by)?;
                self.write_pieces(&pieces, chunk);
            }
            at = at.wrapping_add(PAGE_SIZE);
        }
        Ok(())
    }

    /// Raises the fault that writing these bytes would, without writing them.
    pub(crate) fn check_write(&mut self, linear: u64, length: usize) -> Result<(), Fault> {
        let by = self.privilege();
        for done in (0..length).step_by(PAGE_SIZE as usize) {
            let at = linear.wrapping_add(done as u64);
            let length = (length - done).min(PAGE_SIZE as usize);
            if self.tlb.data(at, length, Access::Write, by).is_none() {
                self.resolve(at, length, Access::Write, by)?;
            }
        }
        Ok(())
    }

    /// Replaces a value with the first part of `change(value)`, and returns the second.
    /// If `locked`, this is atomic, and `change` may be called more than once.
    #[inline(always)]
    pub(crate) fn update<T>(
        &mut self,
        linear: u64,
        size: u8,
        locked: bool,
        change: impl Fn(u64) -> (u64, T),
    ) -> Result<T, Fault> {
        if !locked
            && let Some(host) = self.tlb.data(linear, size.into(), Access::Write, self.privilege())
        {
            let (new, result) = change(host.load(size));
            host.store(size, new);
            return Ok(result);
        }
        let old = self.update_atomically(linear, size, &|old| change(old).0)?;
        Ok(change(old).1)
    }

    /// Returns the value that was replaced.
    fn update_atomically(
        &mut self,
        linear: u64,
        size: u8,
        change: &dyn Fn(u64) -> u64,
    ) -> Result<u64, Fault> {
        let exchange = |host: HostPtr| loop {
            let old = host.load(size);
            if host.compare_exchange(size, old, change(old)) {
                break old;
            }
        };
        let by = self.privilege();
        let in_one_line = linear as usize % LINE_SIZE + usize::from(size) <= LINE_SIZE;
        if in_one_line && let Some(host) = self.tlb.data(linear, size.into(), Access::Write, by) {
            return Ok(exchange(host));
        }
        let pieces = self.resolve(linear, size.into(), Access::Write, by)?;
        if in_one_line && let [Some(Piece { physical, host: Some(host), .. }), None] = pieces {
            let old = exchange(host);
            self.wrote(physical, size.into());
            return Ok(old);
        }
        let _bus = lock(&BUS_LOCK);
        let old = self.load_pieces(&pieces, size);
        self.write_pieces(&pieces, &change(old).to_le_bytes());
        Ok(old)
    }

    /// CMPXCHG16B. Returns the value that was in memory.
    pub(crate) fn compare_exchange_16(
        &mut self,
        linear: u64,
        expected: u128,
        new: u128,
    ) -> Result<u128, Fault> {
        Fault::GP.unless(linear.is_multiple_of(16))?;
        let by = self.privilege();
        if let Some(host) = self.tlb.data(linear, 16, Access::Write, by) {
            return Ok(host.compare_exchange_16(expected, new));
        }
        let pieces = self.resolve(linear, 16, Access::Write, by)?;
        if let [Some(Piece { physical, host: Some(host), .. }), None] = pieces {
            let old = host.compare_exchange_16(expected, new);
            self.wrote(physical, 16);
            return Ok(old);
        }
        let mut old = [0; 16];
        self.read_pieces(&pieces, &mut old);
        if old == expected.to_le_bytes() {
            self.write_pieces(&pieces, &new.to_le_bytes());
        }
        Ok(u128::from_le_bytes(old))
    }

    /// Where `linear` lies, if the rest of its page may be accessed with no more checks: it is
    /// RAM, with no watchpoint on it and, for a write, no code in it. This raises no fault.
    pub(crate) fn plain_ram(&mut self, linear: u64, access: Access) -> Option<HostPtr> {
        let by = self.privilege();
        if let Some(host) = self.tlb.data(linear, 1, access, by) {
            return Some(host);
        }
        if self.is_watched(linear) {
            return None;
        }
        let cr2 = self.state.cr2;
        let piece = self.resolve_piece(linear, 0..1, access, by);
        self.state.cr2 = cr2;
        let Piece { physical, host, .. } = piece.ok()?;
        host.filter(|_| {
            access == Access::Read || !self.ram.watch.holds_code(physical >> PAGE_SHIFT)
        })
    }

    /// Whether the guest or the host's debugger has a watchpoint in the page of `linear`.
    fn is_watched(&self, linear: u64) -> bool {
        let page = linear & !PAGE_MASK;
        self.stops.watches(page, PAGE_SIZE)
            || self.state.dr7 & dr7::ENABLES != 0
                && self.watchpoints_on(page, PAGE_SIZE, Access::Write) != 0
    }

    /// Has the TLB serve an access from now on, if it can. This raises no fault.
    pub(crate) fn fill_tlb(&mut self, linear: u64, length: usize, access: Access) -> bool {
        length <= left_in_page(linear)
            && self.plain_ram(linear, access).is_some()
            && self.tlb.data(linear, length, access, self.privilege()).is_some()
    }

    /// The way round a TLB miss: walks the tables, checks watchpoints and fills the TLB.
    #[cold]
    fn resolve(
        &mut self,
        linear: u64,
        length: usize,
        access: Access,
        by: Privilege,
    ) -> Result<Pieces, Fault> {
        let split = length.min(left_in_page(linear));
        let first = self.resolve_piece(linear, 0..split, access, by)?;
        let mut second = None;
        if split < length {
            let wrap = if self.state.long_mode() { u64::MAX } else { u32::MAX.into() };
            let next = linear.wrapping_add(split as u64) & wrap;
            second = Some(self.resolve_piece(next, split..length, access, by)?);
        }
        if self.state.dr7 & dr7::ENABLES != 0 {
            self.watchpoint_hits |= self.watchpoints_on(linear, length as u64, access);
            if self.watchpoint_hits != 0 {
                self.end_slice();
            }
        }
        self.check_watchpoints(linear, length as u64, access);
        Ok([Some(first), second])
    }

    fn resolve_piece(
        &mut self,
        linear: u64,
        range: Range<usize>,
        access: Access,
        by: Privilege,
    ) -> Result<Piece, Fault> {
        let translation = self.translate_access(linear, access, by)?;
        let physical = translation.physical;
        self.ram.huge_pages.touch(physical, |address| self.ram.host(address));
        let host = self.ram.host(physical);
        if let Some(host) = host
            && !self.is_watched(linear)
        {
            let frame = physical >> PAGE_SHIFT;
            let writable = translation.cache_writes && !self.ram.watch.holds_code(frame);
            self.tlb.insert_data(translation.source, host, frame, writable);
        }
        Ok(Piece { physical, host, range })
    }

    fn load_pieces(&mut self, pieces: &Pieces, size: u8) -> u64 {
        if let [Some(Piece { host: Some(host), .. }), None] = pieces {
            return host.load(size);
        }
        let mut bytes = [0; 8];
        self.read_pieces(pieces, &mut bytes);
        u64::from_le_bytes(bytes)
    }

    fn read_pieces(&mut self, pieces: &Pieces, data: &mut [u8]) {
        for piece in pieces.iter().flatten() {
            let data = &mut data[piece.range.clone()];
            if let Some(host) = piece.host {
                host.read(data);
                continue;
            }
            for (address, chunk) in (piece.physical..).step_by(8).zip(data.chunks_mut(8)) {
                self.platform.mmio_read(address, chunk);
            }
            self.end_slice();
        }
    }

    fn write_pieces(&mut self, pieces: &Pieces, data: &[u8]) {
        for piece in pieces.iter().flatten() {
            let data = &data[piece.range.clone()];
            let Some(host) = piece.host else {
                for (address, chunk) in (piece.physical..).step_by(8).zip(data.chunks(8)) {
                    self.platform.mmio_write(address, chunk);
                }
                self.end_slice();
                continue;
            };
            if let size @ (2 | 4 | 8) = data.len() {
                // One store, so that other vCPUs never see it torn.
                let mut bytes = [0; 8];
                bytes[..size].copy_from_slice(data);
                host.store(size as u8, u64::from_le_bytes(bytes));
            } else {
                host.write(data);
            }
            self.wrote(piece.physical, data.len());
        }
    }

    /// Follows a write that did not go through the TLB, and so may have hit code.
    fn wrote(&mut self, physical: u64, length: usize) {
        if self.ram.watch.wrote(physical, length as u64) {
            self.end_slice();
        }
    }
}
