//! The built-in guest: a small kernel that exercises the PMU and checks what it reads back.
//!
//! It is told nothing by the VMM. Like Linux, it learns what there is from CPUID.

#![no_std]
#![no_main]

#[macro_use]
mod console;

mod boot;
mod call_stack;
mod checks;
mod interpreter;
mod lbr;
mod measure;
mod options;
mod pmu;
mod profile;
mod runtime;
mod sampler;
mod tables;
mod trap;
mod workload;
mod x86;

use options::{Mode, Options};

/// Where each processor arrives in long mode. Only the first has the loader's information.
extern "C" fn start(index: usize, info: *const boot::MultibootInfo) -> ! {
    let cpu = tables::load(index);
    // With or without a PMU, as any OS does: it changes what the host pays to enter the guest.
    if let Some(xcr0) = pmu::xcr0() {
        x86::set_cr4_bits(x86::CR4_OSXSAVE);
        x86::set_xcr0(xcr0);
    }
    if pmu::has_base_instructions() {
        x86::set_cr4_bits(x86::CR4_FSGSBASE);
    }
    if index != 0 {
        measure::keep_call_stack(cpu, index);
        x86::halt_for_ever();
    }
    // SAFETY: a Multiboot loader passes the structure's address, which is mapped to itself.
    let info = unsafe { &*info };
    let options = Options::parse(info.command_line());
    let pmu = pmu::Pmu::detect();
    runtime::exit(match options.mode {
        Mode::Check => checks::run(cpu, pmu),
        Mode::Switch => measure::switch(cpu, pmu, &options),
        Mode::Time => {
            let interpreter = measure::interpreter(cpu, &options, info.memory_end());
            measure::time(cpu, pmu, &options, interpreter);
            true
        }
        Mode::Profile => {
            let interpreter = measure::interpreter(cpu, &options, info.memory_end());
            measure::profile(cpu, pmu, &options, interpreter)
        }
    })
}
