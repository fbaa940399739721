//! Finds out whether this host can run stubs, by running a few instructions in one.

use std::fs::{self, File};
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use executor::bits::gpr::RAX;
use executor::paging::PAGE_SIZE;
use executor::{Clock, CpuState};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::mapping::{Abilities, CPUID, READS_TSC};
use crate::stub::layout::{COPIES, MAPPABLE};
use crate::stub::{Call, Return, Slot, Stub, Zygote};

/// No stub gets more mappings than this, even where the host allows them.
const MOST_MAPPINGS: usize = 60_000;

/// A host that has passed the probe.
#[derive(Clone, Copy, Debug)]
pub struct HostProcess {
    /// The time of one exit to the VMM and back.
    pub round_trip: Duration,
    /// Whether the kernel switches straight between a stub and the VMM, as Linux 6.6 can.
    pub switches_directly: bool,
    /// The most mappings that one stub gets.
    pub most_mappings: usize,
    /// The part of the round trip which cannot be told from guest code.
    pub(crate) signal_time: Duration,
    pub(crate) abilities: Abilities,
}

impl HostProcess {
    /// Tries a stub out. An error says why there can be none.
    pub fn probe() -> Result<Self> {
        const EXITS: usize = 16;
        ensure!(has_base_instructions(), "this host does not let a process use WRFSBASE");
        let ram = File::from(memfd_create("perfvisor-probe", MemfdFlags::CLOEXEC)?);
        let mut zygote = Zygote::start(&ram)?;
        let stub = Stub::new(&mut zygote, 0, Clock::ROUGH)?;
        let mut trial = Trial { slot: zygote.open_slot()?, zygote, stub };
        let outcome = (|| {
            let (number, _) = trial.run(&[Call::map_copy(PAGE, COPIES.start)], SYSCALL)?;
            ensure!(number == libc::SIGSYS, "a stub's system call was not caught");
            let mut time = |_| {
                let start = Instant::now();
                trial.run(&[], SYSCALL).map(|(_, inside)| (start.elapsed(), inside))
            };
            let times = (0..EXITS).map(&mut time).collect::<Result<Vec<_>>>()?;
            let (round_trip, signal_time) = times.into_iter().min().unwrap_or_default();
            let mut faults = |calls: &[Call], code| {
                trial.run(calls, code).is_ok_and(|(number, _)| number == libc::SIGSEGV)
            };
            let has_execute_only = faults(&[], READ_OWN_CODE);
            let trappable = u8::from(faults(&[Call::trap_tsc()], RDTSC)) * READS_TSC
                + u8::from(faults(&[Call::trap_cpuid()], CPUID_LEAF)) * CPUID;
            Ok(Self {
                round_trip,
                switches_directly: trial.zygote.switches_directly,
                most_mappings: most_mappings(),
                signal_time,
                abilities: Abilities { trappable, has_execute_only },
            })
        })();
        trial.stub.end(&mut trial.zygote);
        outcome
    }

    /// Whether the kernel can make CPUID trap.
    pub fn traps_cpuid(&self) -> bool {
        self.abilities.trappable & CPUID != 0
    }

    /// Whether a page can be executed and not read.
    pub fn has_execute_only(&self) -> bool {
        self.abilities.has_execute_only
    }

    /// The same host, as if it lacked what is not named.
    #[must_use]
    pub fn with_only(mut self, cpuid_faulting: bool, execute_only: bool) -> Self {
        self.abilities.trappable &= if cpuid_faulting { !0 } else { !CPUID };
        self.abilities.has_execute_only &= execute_only;
        self
    }
}

const PAGE: Range<u64> = MAPPABLE.start..MAPPABLE.start + PAGE_SIZE;
// Each of these ends in a system call.
const SYSCALL: &[u8] = &[0x0F, 0x05];
const READ_OWN_CODE: &[u8] = &[0x8A, 0x05, 0, 0, 0, 0, 0x0F, 0x05];
const RDTSC: &[u8] = &[0x0F, 0x31, 0x0F, 0x05];
const CPUID_LEAF: &[u8] = &[0x0F, 0xA2, 0x0F, 0x05];

/// A stub with one page of code.
struct Trial {
    zygote: Zygote,
    stub: Stub,
    slot: Slot,
}

impl Trial {
    /// Makes `calls` and runs `code`. Returns the signal that stopped it, and how long it seemed to run.
    fn run(&mut self, calls: &[Call], code: &[u8]) -> Result<(i32, Duration)> {
        self.slot.write(COPIES.start, code);
        let (mut state, clock) = (CpuState::default(), Clock::ROUGH);
        (state.rip, state.gpr[RAX]) = (PAGE.start, libc::SYS_getpid as u64);
        match self.stub.enter(&mut self.zygote, calls, &mut state, clock, u64::MAX)? {
            Return::Stopped { signal, elapsed, .. } => {
                Ok((signal.number, clock.host_duration(elapsed)))
            }
            Return::Failed(error) => Err(error),
            Return::Lost => bail!("a stub has died"),
        }
    }
}

#[allow(unsafe_code, reason = "rustix shows no AT_HWCAP2 without another feature")]
fn has_base_instructions() -> bool {
    const HWCAP2_FSGSBASE: u64 = 1 << 1;
    // SAFETY: the call only reads this process's auxiliary vector.
    unsafe { libc::getauxval(libc::AT_HWCAP2) & HWCAP2_FSGSBASE != 0 }
}

/// What `vm.max_map_count` allows, less room for a miss's window and the stub's own pages.
fn most_mappings() -> usize {
    let limit = fs::read_to_string("/proc/sys/vm/max_map_count").ok();
    let limit = limit.and_then(|text| text.trim().parse::<usize>().ok());
    limit.map_or(MOST_MAPPINGS, |limit| (limit / 16 * 15).min(MOST_MAPPINGS))
}
