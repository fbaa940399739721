//! A stretch of translated execution, from entering it to accounting for what it did.

use vpmu::{Branch, BranchKind};

use super::frame::Counts;
use super::{Action, Entry, LONGEST_TRANSLATION, Site, Translator, runtime};
use crate::bits::gpr::RSP;
use crate::code::{Blocks, Key};
use crate::cpu::Core;
use crate::fault::Fault;
use crate::fpu;
use crate::interpret::Outcome;
use crate::memory::{PAGE_MASK, Privilege, is_canonical};

/// The most instructions in a session. It bounds the branch log and the wait for an interrupt.
const LONGEST_SESSION: u64 = 32 * 1024;
/// The same while only a few branches are wanted.
const SHORT_SESSION: u64 = 3 * LONGEST_TRANSLATION as u64;

/// How a session ended. RIP is set in each case.
enum End {
    /// Between two blocks.
    Boundary,
    /// At a site, whose instruction has yet to run.
    Before(Site),
    /// At a site, whose instruction the interpreter has tried.
    After(Site, Outcome),
    /// With a logged branch to an address that is not canonical.
    WildBranch,
}

/// Limits how often one execution of one instruction starts again after a TLB fill. Two of its
/// accesses may want the same slot, and would push each other out for ever.
#[derive(Default)]
struct Retries {
    /// The instruction's host code, and the counts, which tell its executions apart.
    at: (u32, u64),
    made: u8,
}

impl Retries {
    const LIMIT: u8 = 3;

    fn allow(&mut self, code: u32, counts: u64) -> bool {
        let made = if self.at == (code, counts) { self.made.saturating_add(1) } else { 1 };
        *self = Self { at: (code, counts), made };
        made <= Self::LIMIT
    }
}

impl Translator {
    /// Runs translated code from `entry`, which is RIP's. The slice must have room for the
    /// longest translation.
    pub fn run(&mut self, core: &mut Core, blocks: &mut Blocks, entry: Entry) -> Outcome {
        let longest = if core.is_collecting() { SHORT_SESSION } else { LONGEST_SESSION };
        let room = (core.slice_end - core.tally.instructions).min(longest);
        let start = Counts::start(room - u64::from(LONGEST_TRANSLATION));
        core.tlb.tables().frame.counts = start.0;
        // Kernels seldom use the vector registers, so theirs are loaded on demand.
        core.offer_vectors(core.privilege() == Privilege::User);

        let end = self.run_to_end(core, blocks, entry);

        let counts = Counts(core.tlb.tables().frame.counts);
        core.count_translated(counts.instructions_since(start), counts.not_taken());
        if let End::WildBranch = end {
            core.retire_log(counts.taken() - 1);
            return core.undo_branch(counts.taken());
        }
        core.retire_log(counts.taken());
        if let End::Before(site) | End::After(site, _) = end {
            core.count_translated(site.instructions.into(), site.not_taken.into());
        }
        match end {
            End::Before(_) => {
                let key = blocks.key(core)?;
                let decoded = blocks.instruction(core, key)?;
                core.execute(decoded)
            }
            End::After(_, outcome) => outcome.map(|()| core.tally.instructions += 1),
            End::Boundary | End::WildBranch => Ok(()),
        }
    }

    fn run_to_end(&mut self, core: &mut Core, blocks: &mut Blocks, entry: Entry) -> End {
        let (mut resume, mut retries) = (entry.0, Retries::default());
        loop {
            let cpu = &mut *core.cpu;
            let tables = cpu.tlb.tables();
            tables.frame.load(&cpu.state);
            tables.frame.page = cpu.state.rip & !PAGE_MASK;
            tables.frame.quiet = u64::from(!cpu.interrupt_waiting);
            let site =
                runtime::run(tables, &mut cpu.state.fpu, self.memory.address(resume as usize));
            tables.frame.store(&mut cpu.state);

            let next = if site == runtime::NO_SITE {
                cpu.state.rip = tables.frame.target;
                self.after_dispatch(core, blocks)
            } else {
                let site = self.sites[site as usize];
                cpu.state.rip = tables.frame.page + site.key.offset() as u64;
                let (counts, missed) = (tables.frame.counts, tables.frame.target);
                let cured = site.missed.is_some_and(|usage| {
                    retries.allow(site.code, counts)
                        && core.fill_tlb(missed, usage.size.into(), usage.access)
                });
                if cured { Ok(site.code) } else { self.at_site(core, blocks, site) }
            };
            match next {
                Ok(address) => resume = address,
                Err(end) => return end,
            }
        }
    }

    /// Looks for what a dispatcher did not find.
    fn after_dispatch(&mut self, core: &mut Core, blocks: &mut Blocks) -> Result<u32, End> {
        let (rip, frame) = (core.state.rip, &core.cpu.tlb.tables().frame);
        let counts = Counts(frame.counts);
        if !is_canonical(rip) {
            // Only an indirect branch faults itself. Any other leaves it to the fetch.
            let last = frame.log[counts.taken()];
            let indirect = matches!(
                last.kind(),
                Some(BranchKind::IndirectJump | BranchKind::IndirectCall | BranchKind::Return)
            );
            let wild = counts.taken() != 0 && indirect && frame.log_targets[counts.taken()] == rip;
            return Err(if wild { End::WildBranch } else { End::Boundary });
        }
        if !counts.has_budget() {
            return Err(End::Boundary);
        }
        // If the fetch faults, it will again once the session has been accounted for.
        let key = blocks.key(core).map_err(|_| End::Boundary)?;
        self.find(core.tlb.tables(), key).map(|entry| entry.0).ok_or(End::Boundary)
    }

    /// Does what `site` is for. Returns where to resume, or how the session ends.
    fn at_site(&mut self, core: &mut Core, blocks: &mut Blocks, site: Site) -> Result<u32, End> {
        let frame = &core.cpu.tlb.tables().frame;
        let (has_budget, target) = (Counts(frame.counts).has_budget(), frame.target);

        match site.action {
            Action::Link | Action::LinkFar if !has_budget => Err(End::Boundary),
            Action::Link => self.link(site, site.key),
            Action::LinkFar => {
                let key = blocks.key(core).map_err(|_| End::Boundary)?;
                let entry = self.link(site, key)?;
                let number = (site.code - u32::from(site.distance)) as usize;
                self.memory.patch(number, (-(key.page() as i32)).to_le_bytes());
                Ok(entry)
            }
            Action::LoadVectors if core.offer_vectors(true) => Ok(site.code),
            Action::LoadVectors | Action::InterpretLast => Err(End::Before(site)),
            Action::CheckNextPage => {
                // A page that is merely missing from the TLB may not have changed.
                if core.tlb.code_page(target, site.key.privilege()).is_some() {
                    self.forget(core.tlb.tables(), site.key);
                }
                Err(End::Before(site))
            }
            Action::Narrow if self.is_full() => Err(End::Before(site)),
            Action::Narrow => {
                let block = blocks.enter(core, site.key).map_err(|_| End::Before(site))?;
                let entry = self.build(core, blocks, block, site.position(), false);
                self.aim(site.code + u32::from(site.distance), entry);
                Ok(entry.0)
            }
            Action::Interpret => core.interpret_at_site(blocks, site),
        }
    }

    /// Points the jump of a link's site at the translation of `key`, if there is one by now.
    fn link(&mut self, site: Site, key: Key) -> Result<u32, End> {
        let entry = *self.entries.get(&key).ok_or(End::Boundary)?;
        self.aim(site.code, Entry(entry));
        Ok(entry)
    }
}

impl Core<'_> {
    /// Lets translated code use the vector registers if `wanted` and the guest's state allows.
    /// Returns whether that changed anything.
    fn offer_vectors(&mut self, wanted: bool) -> bool {
        let allowed = if wanted { fpu::copies_allowed(&self.state) } else { [false; 2] };
        let frame = &mut self.tlb.tables().frame;
        let before = [frame.sse, frame.avx];
        [frame.sse, frame.avx] = allowed.map(u64::from);
        before != [frame.sse, frame.avx]
    }

    fn interpret_at_site(&mut self, blocks: &mut Blocks, site: Site) -> Result<u32, End> {
        let decoded = blocks.instruction(self, site.key).map_err(|_| End::Before(site))?;
        let outcome = self.attempt(decoded);
        let vectors_loaded = self.tlb.tables().frame.sse != 0;
        let undisturbed = outcome.is_ok()
            && self.slow_step()
            && self.privilege() == site.key.privilege()
            && !(decoded.fpu.is_some() && self.offer_vectors(vectors_loaded));
        if !undisturbed {
            return Err(End::After(site, outcome));
        }
        // The translation finds its page from RIP, which may have just left it.
        self.state.rip = self.state.rip.wrapping_sub(decoded.length.into());
        Ok(site.code + u32::from(site.distance))
    }

    fn count_translated(&mut self, instructions: u64, not_taken: u64) {
        self.tally.instructions += instructions;
        self.tally.translated += instructions;
        self.tally.branches += not_taken;
        self.tally.conditional_branches += not_taken;
    }

    /// Counts the first `length` branches of the log, and records those that can still matter.
    fn retire_log(&mut self, length: usize) {
        let cpu = &mut *self.cpu;
        let (frame, pmu, tally) = (&cpu.tlb.tables().frame, &mut cpu.pmu, &mut cpu.tally);
        let (log, targets) = (&frame.log[1..=length], &frame.log_targets[1..=length]);
        tally.branches += length as u64;
        tally.taken_branches += length as u64;
        if tally.counts_branches {
            tally.conditional_branches += log.iter().filter(|b| b.is_conditional()).count() as u64;
        }
        if !tally.recording {
            return;
        }
        let ring = tally.ring;
        // Unless returns take records off again, only the last stackful stays.
        let mut first = 0;
        if !pmu.call_stack_mode() && !cpu.tap.is_open() {
            let recorded = |&n: &usize| log[n].kind().is_some_and(|kind| pmu.records(ring, kind));
            first = (0..length).rev().filter(recorded).nth(pmu.lbr_depth()).unwrap_or(0);
        }
        for (branch, &target) in log[first..].iter().zip(&targets[first..]) {
            if let Some(kind) = branch.kind() {
                let (from, to) = (branch.from(), branch.to(target));
                let branch = Branch { from, to, kind, from_ring: ring, to_ring: ring };
                pmu.record(&branch);
                if cpu.tap.fills_with(branch) {
                    cpu.slice_end = 0;
                }
            }
        }
    }

    /// Takes back the branch at `index` in the log, and raises the #GP that it should have.
    fn undo_branch(&mut self, index: usize) -> Outcome {
        let branch = self.tlb.tables().frame.log[index];
        let moved = match branch.kind() {
            Some(BranchKind::Return) => 8,
            Some(BranchKind::IndirectCall) => -8,
            _ => 0,
        };
        self.state.gpr[RSP] = self.state.gpr[RSP].wrapping_sub_signed(moved);
        self.state.rip = branch.from();
        self.tally.instructions -= 1;
        self.tally.translated -= 1;
        Err(Fault::GP)
    }
}
