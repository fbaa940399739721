//! `perfvisor cpuid show`: the table that a guest gets, as a running Linux leaves it.

use std::collections::BTreeSet;
use std::fmt::{self, Write};

use anyhow::Result;
use clap::Args;
use cpuid::{CpuidTable, Features, Live, Registers};
use executor::Calibration;

use super::check::joined;
use super::flags::{self, Flags};
use crate::accel::flaws::{Defences, HostCpu, host_report};
use crate::config::CpuidOptions;
use crate::ending::Ending;
use crate::spec::{self, PmuConfig};

const BASIC: u32 = 0;
const HYPERVISOR: u32 = 0x4000_0000;
const EXTENDED: u32 = 0x8000_0000;
/// How many leaves of a range are listed although they are empty. An override can make a range vast.
const LISTED_LEAVES: u32 = 0x40;

#[derive(Debug, Args)]
pub struct Options {
    /// The guest's PMU, as for running it
    #[arg(long, value_name = "PMU", default_value = "off")]
    vpmu: PmuConfig,

    /// The number of vCPUs
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = spec::parse_cpus)]
    cpus: u32,

    #[command(flatten)]
    cpuid: CpuidOptions,

    /// Print every leaf of every vCPU in the format of `cpuid -r`
    #[arg(long)]
    raw: bool,
}

pub fn run(options: &Options) -> Result<Ending> {
    let tsc_khz = Calibration::start().finish().khz();
    let host = Defences::without_kvm(HostCpu::detect(), &host_report).host;
    let model = cpuid::CpuModel::new(
        options.vpmu.model,
        options.cpus,
        tsc_khz,
        Features::host_with_avx512(),
    )
    .with_identity(host.map(|host| host.identity));
    let table = options.cpuid.changes().table(&model)?;
    let mut text = String::new();
    if options.raw {
        (0..options.cpus).try_for_each(|cpu| View::new(&table, cpu).raw(&mut text))?;
    } else {
        View::new(&table, 0).decoded(&mut text)?;
    }
    super::print(&text, 0)
}

/// One vCPU with every state component enabled.
struct View<'a> {
    table: &'a CpuidTable,
    live: Live,
}

impl<'a> View<'a> {
    fn new(table: &'a CpuidTable, apic_id: u32) -> Self {
        let xss = table.get(0xD, 1).map_or(0, |leaf| leaf.ecx.into());
        Self { table, live: Live { apic_id, osxsave: true, xcr0: table.supported_xcr0(), xss } }
    }

    fn leaf(&self, leaf: u32, subleaf: u32) -> Registers {
        self.table.query(leaf, subleaf, &self.live)
    }

    fn raw(&self, out: &mut String) -> fmt::Result {
        let in_range = [BASIC, HYPERVISOR, EXTENDED]
            .into_iter()
            .flat_map(|first| first..=self.leaf(first, 0).eax.min(first + LISTED_LEAVES))
            .map(|leaf| (leaf, 0));
        let listed =
            self.table.entries(&self.live).map(|entry| (entry.leaf, entry.subleaf.unwrap_or(0)));
        let announced = self.live.xcr0 | self.live.xss;
        let components = (2..63).filter(|index| announced >> index & 1 != 0).map(|n| (0xD, n));
        writeln!(out, "CPU {}:", self.live.apic_id)?;
        for (leaf, subleaf) in in_range.chain(listed).chain(components).collect::<BTreeSet<_>>() {
            let Registers { eax, ebx, ecx, edx } = self.leaf(leaf, subleaf);
            writeln!(
                out,
                "   {leaf:#010x} {subleaf:#04x}: eax={eax:#010x} ebx={ebx:#010x} ecx={ecx:#010x} edx={edx:#010x}"
            )?;
        }
        Ok(())
    }

    fn decoded(&self, out: &mut String) -> fmt::Result {
        let features = flags::FEATURES.iter().map(|flags| {
            (format!("{:#x}.{}:{}", flags.leaf, flags.subleaf, flags.register), self.flags(flags))
        });
        section(out, "Processor", self.processor())?;
        section(out, "Features", features)?;
        section(out, "XSAVE (leaf 0xd)", self.xsave())?;
        section(out, "Performance monitoring (leaf 0xa)", self.perfmon())?;
        section(out, "Architectural LBR (leaf 0x1c)", self.lbr())
    }

    fn flags(&self, flags: &Flags) -> String {
        flags.describe(self.leaf(flags.leaf, flags.subleaf)[flags.register])
    }

    fn processor(&self) -> Vec<(&'static str, String)> {
        let (vendor, hypervisor) = (self.leaf(BASIC, 0), self.leaf(HYPERVISOR, 0));
        let brand =
            (2..=4).map(|n| self.leaf(EXTENDED + n, 0)).flat_map(|r| [r.eax, r.ebx, r.ecx, r.edx]);
        let nibble = |at: u32| self.leaf(1, 0).eax >> at & 0xF;
        let tsc = self.leaf(0x15, 0);
        let tsc_hz =
            (u64::from(tsc.ecx) * u64::from(tsc.ebx)).checked_div(tsc.eax.into()).unwrap_or(0);
        let [physical, linear, ..] = self.leaf(EXTENDED + 8, 0).eax.to_le_bytes();
        vec![
            ("vendor", text([vendor.ebx, vendor.edx, vendor.ecx])),
            ("brand", text(brand)),
            (
                "signature",
                format!(
                    "family {}, model {:#x}, stepping {}",
                    nibble(8) + (nibble(24) << 4 | nibble(20)),
                    nibble(16) << 4 | nibble(4),
                    nibble(0)
                ),
            ),
            ("hypervisor", text([hypervisor.ebx, hypervisor.ecx, hypervisor.edx])),
            (
                "highest leaves",
                joined(
                    [BASIC, HYPERVISOR, EXTENDED]
                        .map(|first| format!("{:#x}", self.leaf(first, 0).eax)),
                ),
            ),
            ("cores", self.leaf(0xB, 1).ebx.to_string()),
            ("TSC", format!("{} kHz", tsc_hz / 1000)),
            ("address bits", format!("{physical} physical, {linear} linear")),
        ]
    }

    fn xsave(&self) -> Vec<(&'static str, String)> {
        vec![
            ("XCR0 components", self.flags(&flags::USER_COMPONENTS)),
            ("XSS components", self.flags(&flags::SUPERVISOR_COMPONENTS)),
            ("standard size", format!("{} bytes", self.leaf(0xD, 0).ebx)),
            ("compacted size", format!("{} bytes", self.leaf(0xD, 1).ebx)),
            ("LBR state", format!("{} bytes", self.leaf(0xD, 15).eax)),
        ]
    }

    fn perfmon(&self) -> Vec<(&'static str, String)> {
        let perfmon = self.leaf(0xA, 0);
        let [version, counters, width, _] = perfmon.eax.to_le_bytes();
        if version == 0 {
            return Vec::new();
        }
        vec![
            ("version", version.to_string()),
            ("general counters", format!("{counters} of {width} bits")),
            (
                "fixed counters",
                format!("{} of {} bits", perfmon.edx & 0x1F, perfmon.edx >> 5 & 0xFF),
            ),
            ("unavailable events", self.flags(&flags::UNAVAILABLE_EVENTS)),
        ]
    }

    fn lbr(&self) -> Vec<(&'static str, String)> {
        const ARCH_LBR: u32 = 1 << 19;
        if self.leaf(7, 0).edx & ARCH_LBR == 0 {
            return Vec::new();
        }
        let eax = self.leaf(0x1C, 0).eax;
        let depths = joined((0..8).filter(|bit| eax >> bit & 1 != 0).map(|bit| 8 * (bit + 1)));
        vec![
            ("depths", if depths.is_empty() { "none".to_owned() } else { depths }),
            ("addresses", if eax >> 31 != 0 { "linear" } else { "offsets" }.to_owned()),
            ("filters", self.flags(&flags::LBR_FILTERS)),
            ("record fields", self.flags(&flags::LBR_FIELDS)),
        ]
    }
}

fn section(
    out: &mut String,
    title: &str,
    rows: impl IntoIterator<Item = (impl fmt::Display, String)>,
) -> fmt::Result {
    let mut rows = rows.into_iter().peekable();
    writeln!(out, "{title}{}", if rows.peek().is_none() { ": absent" } else { "" })?;
    rows.try_for_each(|(label, value)| writeln!(out, "  {label:<20}{value}"))
}

/// The string in some registers. An override can put any bytes there.
fn text(words: impl IntoIterator<Item = u32>) -> String {
    let bytes: Vec<u8> =
        words.into_iter().flat_map(u32::to_le_bytes).take_while(|&byte| byte != 0).collect();
    bytes.escape_ascii().to_string()
}
