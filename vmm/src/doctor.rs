//! `perfvisor doctor`: what each executor can do on this host, and what `--accel auto` will pick.

use std::io::{self, Write};

use anyhow::{Context, Result};
use cpuid::{Feature, Features, PmuModel};
use engine::{Exception, Translation};
use kvm::{HostKvm, Outcome};
use process::HostProcess;

use crate::accel::{self, flaws, trial};
use crate::ending::Ending;

pub fn run() -> Result<Ending> {
    match report(&mut io::stdout()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
            Ok(Ending::Signal(libc::SIGPIPE))
        }
        result => result.map(|()| Ending::Status(0)).context("cannot write the report"),
    }
}

fn report(out: &mut impl Write) -> io::Result<()> {
    let brand = raw_cpuid::CpuId::new().get_processor_brand_string();
    let offered: Vec<_> = Features::host_with_avx512().iter().map(Feature::name).collect();
    writeln!(out, "Host")?;
    row(out, "processor", brand.as_ref().map_or("unknown", |brand| brand.as_str().trim()))?;
    let mut label = "guest features";
    for line in offered.chunks(8) {
        row(out, std::mem::take(&mut label), &line.join(" "))?;
    }
    let hidden = flaws::hidden(&flaws::host_report);
    if !hidden.is_empty() {
        let names = hidden.join(" ");
        row(
            out,
            "hidden flaws",
            &format!("{names}: only a guest on a hardware KVM, with no PMU, mitigates them"),
        )?;
    }

    writeln!(out, "\nEngine")?;
    match Translation::check_host() {
        Ok(()) => row(out, "translator", "works")?,
        Err(reason) => {
            row(out, "translator", &format!("unavailable, so code is interpreted: {reason}"))?
        }
    }

    writeln!(out, "\nHost process")?;
    let process = HostProcess::probe();
    match &process {
        Ok(host) => describe_process(out, host)?,
        Err(error) => row(out, "unusable", &format!("{error:#}"))?,
    }
    let otherwise = if process.is_ok() { "process" } else { "soft" };

    writeln!(out, "\nKVM")?;
    let host = match HostKvm::open() {
        Ok(host) => host,
        Err(error) => {
            row(out, "unusable", &format!("{error:#}"))?;
            return writeln!(out, "\n--accel auto picks {otherwise}, which needs no KVM.");
        }
    };
    describe(out, &host)?;
    let with_lbrs = "lbr".parse().map_err(io::Error::other)?;
    match (host.weakness(&PmuModel::default()), host.weakness(&with_lbrs)) {
        (Some(weakness), _) => writeln!(
            out,
            "\n--accel auto picks {otherwise}: {weakness}.\n\
             --accel kvm can still run the built-in guest, but not Linux."
        ),
        (None, Some(weakness)) => writeln!(
            out,
            "\nFor a guest with LBRs, --accel auto takes {otherwise}: {weakness}.\n\
             --accel kvm can still run Linux without --vpmu."
        ),
        (None, None) => match trial::vouch_for(&host) {
            Ok(()) => writeln!(out, "\n--accel auto picks kvm."),
            Err(reason) => writeln!(out, "\n--accel auto picks {otherwise}: {reason:#}."),
        },
    }
}

fn describe_process(out: &mut impl Write, host: &HostProcess) -> io::Result<()> {
    row(out, "ring 3", "native")?;
    let switch = if host.switches_directly { "direct" } else { "slow, as before Linux 6.6" };
    row(out, "switch to the VMM", switch)?;
    row(out, "cost of an exit", &format!("{:.1} µs", host.round_trip.as_secs_f64() * 1e6))?;
    let cpuid = match (host.traps_cpuid(), host.has_execute_only()) {
        (true, _) => "traps",
        (false, true) => "traps in a patched copy of its page",
        (false, false) => "cannot trap, so its page does not run natively",
    };
    row(out, "CPUID", cpuid)?;
    row(out, "most mappings", &host.most_mappings.to_string())
}

fn describe(out: &mut impl Write, host: &HostKvm) -> io::Result<()> {
    let found = &host.findings;
    let either = |condition, yes, no| if condition { yes } else { no };
    row(out, "MSR filter", "works")?;
    row(
        out,
        "ring 0",
        either(found.native_ring_0, "native", "emulated, so the engine takes it over"),
    )?;
    if found.native_ring_0 {
        row(out, "paging", either(found.sees_page_table_writes, "nested", "shadow"))?;
    }
    row(
        out,
        "CPUID",
        either(found.shows_lbr, "as given", "edited: only the engine shows the LBRs"),
    )?;
    let xsaves = match found.xsaves {
        _ if !host.features.has(Feature::Xsaves) => "absent: guests read the LBRs through MSRs",
        Outcome::EmulationFailure => "not emulated: the engine runs it",
        _ => "native: the engine runs those that move the LBRs",
    };
    row(out, "XSAVES", xsaves)?;
    let faults = found.rdpmc == Outcome::Exception(Exception::GP);
    row(out, "RDPMC", either(faults, "raises #GP, which the engine takes back", "not caught"))?;
    let controls = accel::kvm_defences(host, false).controls.to_string();
    row(out, "against Spectre", if controls.is_empty() { "no controls" } else { &controls })?;
    row(out, "watchpoints", either(found.runs_watchpoints, "work", "fire only in the engine"))?;
    row(out, "cost of an exit", &format!("{:.1} µs", found.round_trip.as_secs_f64() * 1e6))?;
    let withheld =
        Features::host_with_avx512().iter().filter(|&feature| !host.features.has(feature));
    let withheld: Vec<_> = withheld.map(Feature::name).collect();
    if !withheld.is_empty() {
        row(out, "features withheld", &withheld.join(" "))?;
    }
    Ok(())
}

fn row(out: &mut impl Write, label: &str, value: &str) -> io::Result<()> {
    writeln!(out, "  {label:<19}{value}")
}
