//! The rules on leaf 0xD blame the register that is wrong, on a table with every component that Linux knows.

use std::collections::BTreeMap;

use perfvisor_cpuid::*;

type Table = BTreeMap<(u32, u32), Registers>;

/// AVX, MPX, AVX-512, PKRU, PASID, CET and AMX, in Intel's layout and with all of them enabled.
fn good() -> Table {
    let rows = [
        (0, 0, [0x1D, 0x756E_6547, 0x6C65_746E, 0x4965_6E69]),
        (1, 0, [0x600, 0, 0x1C00_0000, 0]),
        (7, 0, [0, 1 << 14 | 1 << 16, 1 << 3 | 1 << 7 | 1 << 29, 1 << 24]),
        (0xD, 0, [0x6_02FF, 0x2B00, 0x2B00, 0]),
        (0xD, 1, [0x1F, 0x2A80, 0xC00, 0]),
        (0xD, 2, [0x100, 0x240, 0, 0]),
        (0xD, 3, [0x40, 0x3C0, 0, 0]),
        (0xD, 4, [0x40, 0x400, 0, 0]),
        (0xD, 5, [0x40, 0x440, 0, 0]),
        (0xD, 6, [0x200, 0x480, 0, 0]),
        (0xD, 7, [0x400, 0x680, 0, 0]),
        (0xD, 9, [8, 0xA80, 0, 0]),
        (0xD, 10, [8, 0, 1, 0]),
        (0xD, 11, [16, 0, 1, 0]),
        (0xD, 17, [0x40, 0xAC0, 2, 0]),
        (0xD, 18, [0x2000, 0xB00, 6, 0]),
        (0x1D, 0, [1, 0, 0, 0]),
        (0x1D, 1, [0x0400_2000, 0x8_0040, 0x10, 0]),
    ];
    rows.map(|(leaf, subleaf, [eax, ebx, ecx, edx])| {
        ((leaf, subleaf), Registers { eax, ebx, ecx, edx })
    })
    .into()
}

fn with(mut table: Table, changes: &str) -> Table {
    for change in changes.split(' ').filter(|word| word.contains('=')) {
        let change: Override = change.parse().unwrap();
        let at = change.location();
        table.entry((at.leaf, at.subleaf)).or_default()[at.register] = change.value();
    }
    table
}

fn findings(text: &str) -> Vec<(&'static str, String)> {
    let groups = Dump::parse(text.as_bytes()).unwrap().check();
    assert_eq!(groups.len(), 1, "{groups:?}");
    groups[0].report.findings.iter().map(|finding| (finding.rule, finding.mend.clone())).collect()
}

fn raw(table: &Table) -> String {
    let row = |((leaf, subleaf), r): (&(u32, u32), &Registers)| {
        let Registers { eax, ebx, ecx, edx } = r;
        format!(
            "{leaf:#010x} {subleaf:#04x}: eax={eax:#010x} ebx={ebx:#010x} ecx={ecx:#010x} edx={edx:#010x}\n"
        )
    };
    table.iter().map(row).collect()
}

fn log(table: &Table) -> String {
    let row = |((_, n), Registers { eax, ebx, ecx, edx }): (&(u32, u32), &Registers)| {
        format!(
            "[    0.1] CPUID[0d, {n:02x}]: eax={eax:08x} ebx={ebx:08x} ecx={ecx:08x} edx={edx:08x}\n"
        )
    };
    table.range((0xD, 0)..(0xE, 0)).map(row).collect()
}

const NO_COMPACTION: &str = "0xd.1:eax=0x11 0xd.1:ebx=0 0xd.1:ecx=0";
const AMD: &str = "0xd.0:eax=0x2e7 0xd.0:ebx=0x988 0xd.0:ecx=0x988 0xd.1:ebx=0x9a0 0xd.5:ebx=0x340 \
                   0xd.6:ebx=0x380 0xd.7:ebx=0x580 0xd.9:ebx=0x980";
/// PKRU state of 64 bytes, and no PKU.
const ZEN_2: &str = "7:ebx=0 7:ecx=0 0xd.0:eax=0x207 0xd.0:ebx=0x340 0xd.0:ecx=0x380 0xd.1:ebx=0x340 \
                     0xd.1:ecx=0 0xd.9:eax=0x40 0xd.9:ebx=0x340";

#[test]
fn each_fault_is_blamed_on_its_own_register() {
    for (base, fault, rule, mend) in [
        ("", "0:eax=0xc", "xsave-leaf-in-range", "0x0.0:eax=0xd"),
        ("", "0xd.0:eax=0x602fd", "legacy-state", "0xd.0:eax=0x602ff"),
        ("", "0xd.0:eax=0x602bf", "component-dependencies", "0xd.0:eax=0x602ff"),
        ("", "0xd.0:eax=0x602f7", "component-dependencies", "0xd.0:eax=0x602ff"),
        ("", "0xd.0:eax=0x402ff", "component-dependencies", "0xd.0:eax=0x602ff"),
        ("", "1:ecx=0xc000000", "component-dependencies", "0x1.0:ecx=0x1c000000"),
        ("", "0xd.1:eax=0xf", "component-dependencies", "0xd.1:eax=0x1f"),
        ("", "0xd.2:eax=0 0xd.2:ebx=0", "component-size", "0xd.2:eax=0x100 and 0xd.2:ebx=0x240"),
        ("", "0xd.11:eax=0 0xd.11:ecx=0", "component-size", "0xd.11:eax=0x10 and 0xd.11:ecx=0x1"),
        ("", "0xd.6:eax=0x800", "component-size", "0xd.6:eax=0x200"),
        ("", "0xd.9:eax=0x40", "component-size", "0xd.9:eax=0x8"),
        ("", "0xd.18:eax=0x1000", "component-size", "0xd.18:eax=0x2000"),
        ("", "0xd.1:ecx=0xd00 0xd.8:eax=0", "component-empty", "0xd.1:ecx=0xc00"),
        ("", "0xd.5:ecx=1", "component-kind", "0xd.5:ecx=0x0"),
        ("", "0xd.10:ecx=0", "component-kind", "0xd.10:ecx=0x1"),
        (
            "",
            "0xd.0:eax=0x600ff 0xd.1:ecx=0xe00",
            "component-kind",
            "0xd.1:ecx=0xc00 and 0xd.0:eax=0x602ff",
        ),
        ("", "0xd.5:ebx=0x4000", "component-offset", "0xd.5:ebx=0x440"),
        ("", "0xd.7:ebx=0x600", "component-offset", "0xd.7:ebx=0x680"),
        (AMD, "0xd.6:ebx=0", "component-offset", "0xd.6:ebx=0x380"),
        ("", "0xd.17:ecx=0", "component-alignment", "0xd.17:ecx=0x2"),
        ("", "0xd.10:ecx=3", "component-alignment", "0xd.10:ecx=0x1"),
        ("", "0x1d.0:eax=0", "tile-palette", "0x1d.0:eax=0x1"),
        ("", "0x1d.1:eax=0x2002000", "tile-palette", "0x1d.1:eax=0x4002000"),
        ("", "0x1d.1:ebx=0x40040", "tile-palette", "0x1d.1:ebx=0x80040"),
        ("", "0:eax=0x1c", "tile-palette", "0x0.0:eax=0x1d"),
        ("", "0xd.1:ebx=0x2b00", "compacted-size", "0xd.1:ebx=0x2a80"),
        (ZEN_2, "0xd.1:ebx=0", "compacted-size", "0xd.1:ebx=0x340"),
        (NO_COMPACTION, "0xd.0:ebx=0x3000", "standard-size", "0xd.0:ebx=0x2b00"),
        (
            NO_COMPACTION,
            "0xd.0:ebx=1 0xd.0:ecx=1",
            "standard-size",
            "0xd.0:ebx=0x2b00 and 0xd.0:ecx=0x2b00",
        ),
        (NO_COMPACTION, "0xd.18:ebx=0xc00", "standard-size", "0xd.18:ebx=0xb00"),
        ("", "0xd.0:ebx=0x3000", "standard-size-unchecked", "0xd.0:ebx=0x2b00"),
        ("", "0xd.0:ecx=0x340", "largest-size", "0xd.0:ecx=0x2b00"),
    ] {
        let base = with(good(), base);
        assert_eq!(findings(&raw(&base)), [], "{fault}");
        let table = with(base, fault);
        let found = findings(&raw(&table));
        assert_eq!(found.first(), Some(&(rule, format!("set {mend}"))), "{fault}");
        // A total that counts a component which is no longer announced is wrong too.
        assert!(found.len() == 1 || rule == "component-dependencies", "{fault}: {found:?}");
        if !fault.starts_with("0:eax=0xc") {
            assert_eq!(findings(&raw(&with(table, mend))), [], "{fault}");
        }
    }
}

#[test]
fn linuxs_log_is_read_in_the_words_of_each_version() {
    const OLD: &str = "XSAVE consistency problem, dumping leaves\n";
    let total =
        |sum, claimed| format!("XSAVE consistency problem: size {sum} != kernel_size {claimed}\n");
    let leaves = |changes: &str| log(&with(good(), changes));
    let short = "0xd.5:eax=0x20";
    for (text, rule, mend) in [
        // Only Linux's number says that it enabled the CET state.
        (
            total(0x9A0, 0x990) + &leaves(&format!("{AMD} 0xd.1:ebx=0x990")),
            "compacted-size",
            "set 0xd.1:ebx=0x9a0",
        ),
        (
            total(832, 0) + &leaves(&format!("{ZEN_2} 0xd.1:ebx=0")),
            "compacted-size",
            "set 0xd.1:ebx=0x340",
        ),
        (
            total(0x2B00, 9) + &leaves(&format!("{NO_COMPACTION} 0xd.0:ebx=9")),
            "standard-size",
            "set 0xd.0:ebx=0x2b00",
        ),
        (
            OLD.to_owned() + &leaves(&format!("{ZEN_2} 0xd.1:ebx=0x380")),
            "compacted-size",
            "set 0xd.1:ebx=0x340",
        ),
        (OLD.to_owned(), "linux-complaint", "run `cpuid -r` in that guest, and check that"),
        (
            "XFEATURE_OPMASK: struct is 64 bytes, cpu state 32 bytes\n".to_owned()
                + &leaves(short)
                + OLD,
            "component-size",
            "set 0xd.5:eax=0x40",
        ),
        (
            "[AVX-512 opmask]: struct is 64 bytes, cpu state 32 bytes\n".to_owned()
                + &leaves(short)
                + &total(0x2A40, 0x2A80),
            "component-size",
            "set 0xd.5:eax=0x40",
        ),
        (
            "[AVX-512 Hi256]: struct is 512 bytes, cpu state 0 bytes\n".to_owned(),
            "component-size",
            "set 0xd.6:eax=0x200",
        ),
        (
            "XFEATURE_XTILE_DATA: calculated size is 8192 bytes, cpu state 64 bytes\n".to_owned(),
            "component-size",
            "set 0xd.18:eax=0x2000",
        ),
    ] {
        assert_eq!(findings(&text), [(rule, mend.to_owned())], "{text}");
    }
}
