//! A stretch of translated execution, from entering it to accounting for what it did.

use vpmu::BranchKind;

use super::log::Counts;
use super::site::{Action, Miss, Site};
use super::store::{Entry, Store};
use super::trace::Source;
use super::{LONGEST_TRANSLATION, runtime};
use crate::code::Blocks;
use crate::cpu::Core;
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

impl Store {
    /// Runs translated code from `entry`, which is RIP's. The slice must have room for the
    /// longest translation.
    pub fn run(&mut self, core: &mut Core, blocks: &mut Blocks, entry: Entry) -> Outcome {
        let longest = if core.is_collecting() { SHORT_SESSION } else { LONGEST_SESSION };
        let longest = longest.min((core.timer_at - core.tally.instructions).max(SHORT_SESSION));
        let room = (core.slice_end - core.tally.instructions - 1).min(longest);
        let start = Counts::start(room - u64::from(LONGEST_TRANSLATION));
        core.tlb.tables().frame.counts = start.0;
        // Kernels seldom use the vector registers, so theirs are loaded on demand.
        core.offer_vectors(core.privilege() == Privilege::User);
        let first_page = core.state.rip & !PAGE_MASK;

        let end = self.run_to_end(core, blocks, entry);

        let frame = &core.tlb.tables().frame;
        let (counts, last_page) = (Counts(frame.counts), frame.page);
        core.count_translated(counts.instructions_since(start), 0);
        if let End::WildBranch = end {
            return core.retire_log_to_wild_branch(counts.logged(), first_page);
        }
        core.retire_log(counts.logged(), [first_page, last_page]);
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
            End::Boundary | End::WildBranch => {
                core.last_interpreted = None;
                Ok(())
            }
        }
    }

    fn run_to_end(&mut self, core: &mut Core, blocks: &mut Blocks, entry: Entry) -> End {
        let (mut resume, mut retries) = (entry.0, Retries::default());
        loop {
            let Core { engine, state, .. } = core;
            let tables = engine.tlb.tables();
            tables.frame.load(state);
            tables.frame.page = state.rip & !PAGE_MASK;
            tables.frame.quiet = u64::from(!engine.interrupt_waiting);
            let left_at = runtime::run(tables, state, self.address(resume));
            tables.frame.store(state);

            let next = if left_at == runtime::NO_SITE {
                state.rip = tables.frame.target;
                self.after_dispatch(core, blocks)
            } else {
                let (site, exit) = self.site(left_at);
                let (frame, start) = (&tables.frame, exit - u32::from(site.back));
                state.rip = frame.page + site.key().offset() as u64;
                let counts = frame.counts;
                let missed = site.missed.map(|miss| (frame.host_register(miss.base), miss));
                let cured =
                    missed.is_some_and(|(base, Miss { displacement, last, access, .. })| {
                        let linear = base.wrapping_add_signed(displacement.into());
                        retries.allow(start, counts)
                            && core.fill_tlb(linear, usize::from(last) + 1, access)
                    });
                if cured { Ok(start) } else { self.at_site(core, blocks, site, exit) }
            };
            match next {
                Ok(address) => resume = address,
                Err(end) => return end,
            }
        }
    }

    /// Looks for what a dispatcher did not find.
    fn after_dispatch(&mut self, core: &mut Core, blocks: &mut Blocks) -> Result<u32, End> {
        let (rip, frame) = (core.state.rip, &core.engine.tlb.tables().frame);
        let counts = Counts(frame.counts);
        if !is_canonical(rip) {
            // Only an indirect branch faults itself. Any other leaves it to the fetch.
            let last = frame.log[counts.logged()];
            let indirect = matches!(
                last.kind(),
                Some(BranchKind::IndirectJump | BranchKind::IndirectCall | BranchKind::Return)
            );
            let wild =
                counts.logged() != 0 && indirect && frame.log_targets[counts.logged()] == rip;
            return Err(if wild { End::WildBranch } else { End::Boundary });
        }
        // If the fetch faults, it will again once the session has been accounted for.
        let key = blocks.key(core).map_err(|_| End::Boundary)?;
        self.find(core.tlb.tables(), key).map(|entry| entry.0).ok_or(End::Boundary)
    }

    /// Does what `site` is for. Returns where to resume, or how the session ends.
    fn at_site(
        &mut self,
        core: &mut Core,
        blocks: &mut Blocks,
        site: Site,
        exit: u32,
    ) -> Result<u32, End> {
        let key = site.key();
        match site.action {
            Action::Stop => Err(End::Boundary),
            Action::Jump | Action::Call | Action::Far => {
                let key = match site.action {
                    Action::Far => blocks.key(core).map_err(|_| End::Boundary)?,
                    _ => key,
                };
                let entry = *self.entries.get(&key).ok_or(End::Boundary)?;
                Ok(self.link(site, exit, entry, key.page()))
            }
            Action::LoadVectors if core.offer_vectors(true) => Ok(exit - u32::from(site.back)),
            Action::LoadVectors | Action::InterpretLast => Err(End::Before(site)),
            Action::CheckNextPage => {
                // A page that is merely missing from the TLB may not have changed.
                let next_page = core.tlb.tables().frame.target;
                if core.tlb.code_page(next_page, key.privilege()).is_some() {
                    self.forget(core.tlb.tables(), key);
                }
                Err(End::Before(site))
            }
            Action::Narrow if !self.has_room() => Err(End::Before(site)),
            Action::Narrow => {
                let block = blocks.enter(core, key).map_err(|_| End::Before(site))?;
                let source = Source { core, blocks, is_warm: &|_| false };
                let entry = self.build(source, block, site.position(), false);
                Ok(self.link(site, exit, entry, key.page()))
            }
            Action::Interpret => {
                core.interpret_at_site(blocks, site).map(|()| exit + u32::from(site.forward))
            }
        }
    }
}

impl Core<'_> {
    /// Lets translated code use the vector registers if `wanted` and the guest's state allows.
    /// Returns whether that changed anything.
    fn offer_vectors(&mut self, wanted: bool) -> bool {
        let mut allowed = if wanted { fpu::copies_allowed(self.state) } else { [false; 3] };
        allowed[2] &= self.host_fpu.has_avx512();
        let frame = &mut self.tlb.tables().frame;
        let before = [frame.sse, frame.avx, frame.avx512];
        [frame.sse, frame.avx, frame.avx512] = allowed.map(u64::from);
        before != [frame.sse, frame.avx, frame.avx512]
    }

    fn interpret_at_site(&mut self, blocks: &mut Blocks, site: Site) -> Result<(), End> {
        let decoded = blocks.instruction(self, site.key()).map_err(|_| End::Before(site))?;
        let outcome = self.attempt(decoded);
        let vectors_loaded = self.tlb.tables().frame.sse != 0;
        let undisturbed = outcome.is_ok()
            && self.slow_step()
            && self.privilege() == site.key().privilege()
            && !(decoded.fpu.is_some() && self.offer_vectors(vectors_loaded));
        if !undisturbed {
            return Err(End::After(site, outcome));
        }
        // The translation finds its page from RIP, which may have just left it.
        self.state.rip = self.state.rip.wrapping_sub(decoded.length.into());
        Ok(())
    }
}
