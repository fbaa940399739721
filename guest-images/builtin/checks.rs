//! The default mode: exercises whatever PMU there is, and shows each check and the profile.

use core::arch::asm;
use core::fmt::Arguments;
use core::hint::black_box;

use crate::call_stack::Climber;
use crate::lbr::{self, Area, Record};
use crate::pmu::{self, Event, Pmu, XSTATE_LBR, leaf};
use crate::profile::{self, Edge, PROFILE};
use crate::sampler::{self, Sampler};
use crate::tables::Processor;
use crate::trap::{self, in_ring_3, probe_wrmsr};
use crate::workload::{self, Symbol};
use crate::x86::{self, msr};

const SAMPLES: usize = 200;
/// A prime, so that the samples do not fall in step with a loop.
const PERIOD: u64 = 50_021;
const PATIENCE_SECONDS: u64 = 30;

struct Checks<'a> {
    cpu: &'a mut Processor,
    pmu: Pmu,
    made: u32,
    failed: u32,
}

/// Returns whether every check passed.
pub fn run(cpu: &mut Processor, pmu: Pmu) -> bool {
    introduce(&pmu);
    let mut checks = Checks { cpu, pmu, made: 0, failed: 0 };
    checks.xsave_size();
    if pmu.version == 0 {
        checks.absent_pmu();
    } else {
        if pmu.lbr_depth != 0 {
            checks.lbr_registers();
            checks.task_switches();
        }
        checks.exact_counts();
        checks.running_counter();
        checks.sampling();
    }
    match checks.failed {
        0 => println!("\nAll {} checks passed.", checks.made),
        failed => println!("\n{failed} of {} checks FAILED.", checks.made),
    }
    if pmu.lbr_depth == 0 {
        println!("Run with --vpmu lbr to see the guest's branches.");
    }
    checks.failed == 0
}

fn introduce(pmu: &Pmu) {
    println!("Perfvisor's built-in guest\n");
    match pmu.version {
        0 => println!("  PMU   none"),
        version => println!(
            "  PMU   version {version}, {} general and {} fixed counters of {} bits",
            pmu.general_counters, pmu.fixed_counters, pmu.counter_width
        ),
    }
    match pmu.lbr_depth {
        0 => println!("  LBR   none\n"),
        depth if pmu.lbr_xsave => println!("  LBR   architectural, {depth} deep, with XSAVES\n"),
        depth => println!("  LBR   architectural, {depth} deep, through MSRs only\n"),
    }
}

impl Checks<'_> {
    fn report(&mut self, passed: bool, topic: &str, finding: Arguments) {
        self.made += 1;
        self.failed += u32::from(!passed);
        println!("  {:<6}{topic:<16}{finding}", if passed { "ok" } else { "FAIL" });
    }

    /// The two sums that Linux does at boot before it trusts XSAVE with the FPU and the LBRs.
    fn xsave_size(&mut self) {
        const LEGACY_AND_HEADER: u32 = 576;
        let Some(xcr0) = pmu::xcr0() else {
            return println!("  {:<6}{:<16}this processor has no XSAVE", "skip", "XSAVE size");
        };
        let components = (2..u32::BITS).filter(|component| xcr0 >> component & 1 != 0);
        let sum = LEGACY_AND_HEADER + components.map(|index| leaf(0xD, index).eax).sum::<u32>();
        let stated = leaf(0xD, pmu::has_xsaves().into()).ebx;
        let finding = format_args!("CPUID says {stated} bytes, the components add up to {sum}");
        self.report(stated == sum, "XSAVE size", finding);

        if self.pmu.lbr_xsave {
            let (stated, depth) = (leaf(0xD, 15).eax as usize, self.pmu.lbr_depth);
            let needed = 40 + size_of::<Record>() * depth;
            let allowed_in_xss = leaf(0xD, 1).ecx & XSTATE_LBR != 0;
            let finding = format_args!("CPUID says {stated} bytes, {depth} records need {needed}");
            self.report(stated == needed && allowed_in_xss, "LBR state size", finding);
        }
    }

    fn absent_pmu(&mut self) {
        let refused = !probe_wrmsr(msr::LBR_CTL, 1) && !probe_wrmsr(msr::LBR_DEPTH, 32);
        self.report(refused, "No PMU", format_args!("the LBR registers raise #GP"));
        let in_kernel = workload::run_exercises(black_box(1));
        let in_user = in_ring_3(self.cpu, || workload::run_exercises(black_box(1)));
        let finding = format_args!("the workload gives the same result as in ring 0");
        self.report(in_user == in_kernel, "Ring 3", finding);
    }

    fn lbr_registers(&mut self) {
        const RESERVED_CTL_BIT: u64 = 1 << 4;
        let depth = self.pmu.lbr_depth as u32;
        let registers = || (0..depth).flat_map(|n| [msr::LBR_0_FROM_IP + n, msr::LBR_0_TO_IP + n]);
        let pattern = |register| u64::from(register) * 0x1_0001;
        lbr::reset(&self.pmu);
        registers().for_each(|register| x86::wrmsr(register, pattern(register)));
        let kept = registers().all(|register| x86::rdmsr(register) == pattern(register));
        lbr::reset(&self.pmu);
        let cleared = registers().all(|register| x86::rdmsr(register) == 0);
        let refused = !probe_wrmsr(msr::LBR_0_FROM_IP + depth, 0)
            && !probe_wrmsr(msr::LBR_DEPTH, 7)
            && !probe_wrmsr(msr::LBR_CTL, RESERVED_CTL_BIT);
        let finding = format_args!("{depth} entries read back and clear; bad writes raise #GP");
        self.report(kept && cleared && refused, "LBR registers", finding);
    }

    /// Two tasks take turns in call-stack mode. Each must find its own calls, and only those.
    fn task_switches(&mut self) {
        const TURNS: usize = 50;
        let pmu = self.pmu;
        let mut tasks = [(0, pmu.lbr_depth), (1, 5)]
            .map(|(id, deepest)| (Climber::new(self.cpu, id, id, deepest), Area::new()));
        // As in Linux, the stack is only moved while the counters are stopped.
        x86::wrmsr(msr::PERF_GLOBAL_CTRL, 0);
        lbr::reset(&pmu);
        x86::wrmsr(msr::LBR_CTL, lbr::CTL_USER_CALL_STACK);
        tasks.iter_mut().for_each(|(_, saved)| saved.save(&pmu));
        let mut wrong = 0;
        for _ in 0..TURNS {
            for (task, saved) in &mut tasks {
                saved.restore(&pmu);
                task.step(self.cpu);
                saved.save(&pmu);
                wrong += usize::from(task.lost_and_foreign(saved) != (0, 0));
            }
        }
        x86::wrmsr(msr::LBR_CTL, 0);
        let (switches, right) = (2 * TURNS, 2 * TURNS - wrong);
        let means = if pmu.lbr_xsave { "XSAVES and XRSTORS" } else { "MSRs" };
        let finding = format_args!("{right} of {switches} call stacks kept by {means}");
        self.report(wrong == 0, "Task switches", finding);
    }

    fn exact_counts(&mut self) {
        const ROUNDS: u64 = 10_000;
        let [short, long] = [ROUNDS, 2 * ROUNDS].map(|rounds| {
            pmu::program(0, Event::Instructions, 0, 0);
            pmu::program(1, Event::Branches, 0, 0);
            x86::wrmsr(msr::PERF_GLOBAL_CTRL, 0b11);
            in_ring_3(self.cpu, || count_down(rounds));
            x86::wrmsr(msr::PERF_GLOBAL_CTRL, 0);
            [0, 1].map(|index| {
                pmu::release(index);
                x86::rdmsr(msr::A_PMC0 + index)
            })
        });
        let [instructions, branches] = [0, 1].map(|index| long[index].wrapping_sub(short[index]));
        let finding =
            format_args!("{ROUNDS} loops add {instructions} instructions, {branches} branches");
        self.report((instructions, branches) == (2 * ROUNDS, ROUNDS), "Exact counts", finding);
    }

    /// Reads a counter from ring 3, long after the last access to a PMU register.
    fn running_counter(&mut self) {
        const FIXED_1: u32 = 1 << 30 | 1;
        const FIXED_1_IN_RING_3: u64 = 0x20;
        const NO_SUCH_COUNTER: u32 = 64;
        x86::set_cr4_bits(x86::CR4_PCE);
        x86::wrmsr(msr::FIXED_CTR1, 0);
        x86::wrmsr(msr::FIXED_CTR_CTRL, FIXED_1_IN_RING_3);
        x86::wrmsr(msr::PERF_GLOBAL_CTRL, 1 << 33);
        let [first, second, missing] = in_ring_3(self.cpu, || {
            [FIXED_1, FIXED_1, NO_SUCH_COUNTER].map(|counter| {
                count_down(100_000);
                trap::rdpmc(counter)
            })
        });
        x86::wrmsr(msr::PERF_GLOBAL_CTRL, 0);
        x86::wrmsr(msr::FIXED_CTR_CTRL, 0);
        let passed = Some(0) < first && first < second && missing.is_none();
        let finding = format_args!("ring 3 sees cycles advance; a bad index raises #GP");
        self.report(passed, "RDPMC", finding);
    }

    fn sampling(&mut self) {
        let deadline = x86::rdtsc() + PATIENCE_SECONDS * pmu::tsc_hz();
        let mut sampler = Sampler::on_cycles(&self.pmu, PERIOD);
        let samples = sampler.run(self.cpu, || {
            let mut state = 1;
            while sampler::taken() < SAMPLES && x86::rdtsc() < deadline {
                state = black_box(workload::run_exercises(state));
            }
        });
        let samples = &samples[..samples.len().min(SAMPLES)];
        let finding = format_args!("{} samples, one in every {PERIOD} cycles", samples.len());
        self.report(samples.len() == SAMPLES, "Interrupts", finding);
        if self.pmu.lbr_depth == 0 {
            self.show_functions(samples);
        } else {
            self.branch_records(samples);
        }
    }

    fn branch_records(&mut self, samples: &[Area]) {
        let profile = PROFILE.take();
        // Some KVMs emulate ring 0, slowly, so the arithmetic is done in ring 3.
        let (total, true_records, unbroken, median, edges) = in_ring_3(self.cpu, || {
            profile.add_stacks(samples);
            let records = || samples.iter().flat_map(Area::records);
            let true_records = records().filter(|record| profile::matches_code(record)).count();
            let unbroken = samples.iter().filter(|sample| profile::is_unbroken(sample)).count();
            (records().count(), true_records, unbroken, profile.median_depth(), profile.ranked())
        });
        let finding = format_args!("{true_records} of {total} records match the machine code");
        self.report(total != 0 && true_records == total, "Branch records", finding);
        let stacks = samples.len();
        let finding = format_args!("{unbroken} of {stacks} are unbroken, median depth {median}");
        self.report(unbroken == stacks && median == self.pmu.lbr_depth, "Branch stacks", finding);

        println!("\nHottest branches\n\n   share  {:<22}{:<22}kind", "from", "to");
        let in_workload =
            |edge: &Edge| Some((*edge, Symbol::at(edge.record.from)?, Symbol::at(edge.record.to)?));
        for (edge, from, to) in edges.iter().filter_map(in_workload).take(12) {
            print_share(edge.count, total);
            println!("{from:22}{to:22}{}", edge.record.kind().name());
        }
    }

    /// Without branch records, all that a sample has is the address it interrupted.
    fn show_functions(&mut self, samples: &[Area]) {
        let profile = PROFILE.take();
        let functions = in_ring_3(self.cpu, || {
            for symbol in samples.iter().filter_map(|sample| Symbol::at(sample.rip)) {
                profile.add(&Record { from: symbol.start, ..Record::EMPTY });
            }
            profile.ranked()
        });
        println!("\nHottest functions\n\n   share  function");
        for function in functions {
            if let Some(symbol) = Symbol::at(function.record.from) {
                print_share(function.count, samples.len());
                println!("{symbol}");
            }
        }
    }
}

fn print_share(count: u64, total: usize) {
    let per_mille = count * 1000 / total as u64;
    print!("  {:3}.{}%  ", per_mille / 10, per_mille % 10);
}

/// A loop of two instructions, one of them a branch.
fn count_down(rounds: u64) {
    // SAFETY: touches one scratch register.
    unsafe { asm!("2: dec {0}", "jnz 2b", inout(reg) rounds => _, options(nomem, nostack)) };
}
