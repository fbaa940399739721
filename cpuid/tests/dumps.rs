//! The dump readers, on tables of our own in each format and in each way that a file gets saved.

use std::fmt::Write;

use fastrand::Rng;
use perfvisor_cpuid::*;

const LINUX: Live = Live { apic_id: 0, osxsave: true, xcr0: 7, xss: 1 << 15 };

fn entries(pmu: &str) -> Vec<(u32, u32, [u32; 4])> {
    let table = CpuModel::new(pmu.parse().unwrap(), 1, 2_000_000, Features::all()).table().unwrap();
    let row = |e: Entry| {
        (e.leaf, e.subleaf.unwrap_or(0), Register::ALL.map(|register| e.registers[register]))
    };
    table.entries(&LINUX).map(row).collect()
}

fn raw(cpu: u32, pmu: &str) -> String {
    entries(pmu).iter().fold(format!("CPU {cpu}:\n"), |text, (leaf, subleaf, [a, b, c, d])| {
        text + &format!("   {leaf:#010x} {subleaf:#04x}: eax={a:#010x} ebx={b:#010x} ecx={c:#010x} edx={d:#010x}\n")
    })
}

fn aida(pmu: &str, labelled: bool) -> String {
    let mut text = "------[ Logical CPU #0 ]------\n".to_owned();
    for (leaf, subleaf, [a, b, c, d]) in
        entries(pmu).into_iter().filter(|row| labelled || row.1 < 3)
    {
        let label = if labelled { format!(" [SL {subleaf:02X}]") } else { String::new() };
        writeln!(text, "CPUID {leaf:08X}: {a:08X}-{b:08X}-{c:08X}-{d:08X}{label}").unwrap();
    }
    text
}

fn fingerprint(pmu: &str) -> String {
    let leaves: Vec<_> = (entries(pmu).iter())
        .map(|(leaf, subleaf, values)| {
            let modifiers: Vec<_> = (Register::ALL.iter().zip(values))
                .map(|(name, value)| serde_json::json!({"register": name.to_string(), "bitmap": format!("{value:#034b}")}))
                .collect();
            serde_json::json!({"leaf": format!("{leaf:#x}"), "subleaf": format!("{subleaf:#x}"), "modifiers": modifiers})
        })
        .collect();
    let others = vec![serde_json::json!({}); 40];
    format!(
        "{:#}\n",
        serde_json::json!({"guest_cpu_config": {"ahead": others, "cpuid_modifiers": leaves}})
    )
}

/// The leaves that kcpuid and Xen print.
fn filled(pmu: &str) -> impl Iterator<Item = (u32, u32, [u32; 4])> {
    entries(pmu).into_iter().filter(|row| row.2 != [0; 4])
}

fn kcpuid(pmu: &str) -> String {
    let mut text = "Basic Leafs :\n================\n".to_owned();
    for (leaf, subleaf, [a, b, c, d]) in filled(pmu) {
        match (leaf, subleaf) {
            (4 | 7 | 0xB | 0xD, 0) => write!(text, "{leaf:#010x}: subleafs:\n  0: "),
            (_, 0) => write!(text, "{leaf:#010x}: "),
            _ => write!(text, " {subleaf:2}: "),
        }
        .unwrap();
        writeln!(text, "EAX={a:#010x}, EBX={b:#010x}, ECX={c:#010x}, EDX={d:#010x}").unwrap();
    }
    text
}

fn xen(name: &str, pmu: &str) -> String {
    let mut text = format!("{name} policy: 40 leaves, 2 MSRs\n CPUID:\n");
    text += "  leaf     subleaf  -> eax      ebx      ecx      edx     \n";
    for (leaf, subleaf, [a, b, c, d]) in filled(pmu) {
        let b = if leaf == 0xD && subleaf < 2 { 0 } else { b };
        let subleaf = if matches!(leaf, 4 | 7 | 0xB | 0xD) { subleaf } else { u32::MAX };
        writeln!(text, "  {leaf:08x}:{subleaf:08x} -> {a:08x}:{b:08x}:{c:08x}:{d:08x}").unwrap();
    }
    text + " MSRs:\n  index    -> value\n  000000ce -> 0000000080000000\n"
}

fn libcpuid(pmu: &str) -> String {
    let mut text =
        "version=0.7.1\n\n_________________ Logical CPU #0 _________________\n".to_owned();
    for (leaf, _, [a, b, c, d]) in entries(pmu).into_iter().filter(|row| row.1 == 0) {
        let (name, index) = if leaf >> 31 == 0 { ("basic", leaf) } else { ("ext", leaf & 0xFF) };
        if index < 32 {
            writeln!(text, "{name}_cpuid[{index}]={a:08x} {b:08x} {c:08x} {d:08x}").unwrap();
        }
    }
    text
}

fn profile(pmu: &str) -> String {
    let mut adjustments = Vec::new();
    for (leaf, subleaf, values) in filled(pmu) {
        for (register, value) in Register::ALL.into_iter().zip(values) {
            let from_host = leaf == 0xD && subleaf < 2 && register == Register::Ebx;
            let (value, mask) = if from_host { (0, u32::MAX) } else { (value, 0) };
            // Both ways in which versions write a range.
            let range = serde_json::json!({"start": subleaf, "end": format!("{subleaf:#x}")});
            adjustments.push(serde_json::json!([
                {"leaf": format!("{leaf:#010x}"), "sub_leaf": range, "register": register.to_string().to_uppercase()},
                {"replacements": format!("{value:#010x}"), "mask": format!("{mask:#010x}")}
            ]));
        }
    }
    format!("{:#}\n", serde_json::json!({"cpu_vendor": "Intel", "adjustments": adjustments}))
}

fn linux_log(pmu: &str) -> String {
    let rows = entries(pmu).into_iter().filter(|row| row.0 == 0xD);
    rows.map(|(_, n, [a, b, c, d])| {
        format!("CPUID[0d, {n:02x}]: eax={a:08x} ebx={b:08x} ecx={c:08x} edx={d:08x}\n")
    })
    .collect()
}

fn check(bytes: impl AsRef<[u8]>) -> Vec<Group> {
    Dump::parse(bytes.as_ref()).unwrap().check()
}

fn verdict(bytes: impl AsRef<[u8]>) -> Verdict {
    check(bytes).iter().map(|group| group.report.verdict).max().unwrap()
}

#[test]
fn every_format_gives_the_same_report() {
    for (pmu, expected) in [
        ("lbr", Verdict::Consistent),
        ("lbr,depth=24,xsave=off", Verdict::Consistent),
        ("counters", Verdict::NoArchLbr),
        ("lbr,fault=xsave-size-large", Verdict::Inconsistent),
        ("lbr,fault=compacted-size-wrong", Verdict::Inconsistent),
    ] {
        assert_eq!(verdict(raw(0, pmu)), expected, "{pmu}");
        assert_eq!(check(aida(pmu, true)), check(raw(0, pmu)), "{pmu}");
        assert_eq!(check(fingerprint(pmu)), check(raw(0, pmu)), "{pmu}");
        assert_eq!(check(kcpuid(pmu)), check(raw(0, pmu)), "{pmu}");
        // These two leave the sizes for the hypervisor to work out.
        let pmu_with_sizes = pmu.trim_end_matches(",fault=compacted-size-wrong");
        assert_eq!(check(xen("Raw", pmu)), check(raw(0, pmu_with_sizes)), "{pmu}");
        assert_eq!(check(profile(pmu)), check(raw(0, pmu_with_sizes)), "{pmu}");
    }
}

fn upper_case_hexadecimal(text: &str) -> String {
    let is_number = |word: &str| {
        let digits = word.trim_start_matches("0x").trim_end_matches(|c: char| !c.is_alphanumeric());
        !word.starts_with("0b") && digits.len() > 1 && digits.chars().all(|c| c.is_ascii_hexdigit())
    };
    let words = text.split_inclusive(|c: char| !c.is_alphanumeric());
    words.map(|word| if is_number(word) { word.to_uppercase() } else { word.into() }).collect()
}

#[test]
fn each_format_is_named() {
    let names = samples().map(|text| Dump::parse(text.as_bytes()).unwrap().format().to_string());
    assert_eq!(
        names.join(", "),
        "cpuid -r, AIDA64, Firecracker, Linux log, kcpuid -r, xen-cpuid -p, libcpuid, Cloud Hypervisor"
    );
}

#[test]
fn xens_policies_are_named_and_not_compared() {
    let text = xen("Raw", "lbr") + &xen("PV Max", "off") + &xen("HVM Default", "off");
    let dump = Dump::parse(text.as_bytes()).unwrap();
    let summary: Vec<(Vec<_>, _)> = (dump.check().iter())
        .map(|g| (g.cpus.iter().flat_map(|&cpu| dump.policy(cpu)).collect(), g.report.verdict))
        .collect();
    assert_eq!(
        summary,
        [(vec!["Raw"], Verdict::Consistent), (vec!["PV Max", "HVM Default"], Verdict::NoArchLbr)]
    );
}

#[test]
fn a_line_that_a_sparse_dump_lacks_is_zeros_unless_lines_were_left_out() {
    for (text, lbr_line) in [(kcpuid("lbr"), " 15: "), (xen("Raw", "lbr"), "0000000d:0000000f")] {
        let line = text.lines().find(|line| line.contains(lbr_line)).unwrap();
        assert_eq!(check(text.replace(line, ""))[0].report.findings[0].rule, "lbr-xsave-described");
        assert_eq!(verdict(text.replace(line, "[...]")), Verdict::Incomplete);
        assert_eq!(verdict(text.replace(line, &line[..30])), Verdict::Incomplete);
    }
}

#[test]
fn zeros_in_aidas_last_subleaf_make_a_dump_incomplete() {
    for pmu in ["lbr", "off"] {
        let text = aida(pmu, true);
        let last = text.lines().rfind(|line| line.starts_with("CPUID 0000000D")).unwrap();
        let zeros = format!("CPUID 0000000D: {}{}", ["00000000"; 4].join("-"), &last[51..]);
        assert_eq!(verdict(text.replace(last, &zeros)), Verdict::Incomplete, "{pmu}");
    }
}

#[test]
fn decoded_output_is_named_unless_a_raw_dump_is_beside_it() {
    let decoded = "CPU 0:\n   vendor_id = \"GenuineIntel\"\n   version information (1/eax):\n   \
        0x00000021 0x00: eax=0x00000000 ebx=0x00000000 ecx=0x00000000 edx=0x00000000\n";
    assert_eq!(Dump::parse(decoded.repeat(2).as_bytes()).unwrap_err(), DumpError::Decoded);
    assert_eq!(check(decoded.to_owned() + &raw(0, "lbr")), check(raw(0, "lbr")));
    assert_eq!(check(raw(0, "lbr") + decoded), check(raw(0, "lbr")));
}

#[test]
fn the_way_a_file_was_saved_changes_nothing() {
    for text in samples_of("lbr,fault=xsave-size-large") {
        let prefixed = |prefix: &str| {
            text.lines().map(|line| format!("{prefix}{line}\n")).collect::<String>().into_bytes()
        };
        let utf16 = |mark: &str, bytes: fn(u16) -> [u8; 2]| {
            format!("{mark}{text}").encode_utf16().flat_map(bytes).collect()
        };
        let variants: [Vec<u8>; 16] = [
            upper_case_hexadecimal(&text).into(),
            prefixed("On Mon, 1 Mar, at 10:00 -> "),
            text.replace('\n', "\r\n").into(),
            text.replace('\n', "\r").into(),
            text.replace(' ', "\u{A0}").into(),
            text.to_lowercase().into(),
            format!("\u{FEFF}{text}").into(),
            format!(
                "Hi {{team}}, \"cpuid_modifiers\" on CPU 7 of the café:\n\n{text}\n-- \n{{sig}}\n"
            )
            .into(),
            utf16("\u{FEFF}", u16::to_le_bytes),
            utf16("\u{FEFF}", u16::to_be_bytes),
            utf16("", u16::to_le_bytes),
            prefixed("[    0.195313] "),
            prefixed("<4>[    0.195313][    T0] "),
            prefixed("Mar 01 10:00:00 cpu-12 kernel[1]: "),
            prefixed("\x1b[32m[    0.195313] \x1b[0m"),
            prefixed("> "),
        ];
        for (index, variant) in variants.iter().enumerate() {
            assert_eq!(check(variant), check(&text), "variant {index} of\n{text:.200}");
        }
    }
}

#[test]
fn every_cpu_is_judged_and_compared_with_the_first() {
    let groups = check(
        [raw(0, "lbr"), raw(4, "lbr,fault=xss-bit-missing"), raw(5, "lbr"), raw(9, "lbr,depth=16")]
            .concat(),
    );
    let summary: Vec<_> = groups
        .iter()
        .map(|group| (&group.cpus[..], group.report.findings.first().map(|f| f.rule)))
        .collect();
    assert_eq!(
        summary,
        [(&[0, 5][..], None), (&[4], Some("lbr-xss-bit")), (&[9], Some("same-on-every-cpu"))]
    );
}

#[test]
fn a_dump_that_lacks_a_needed_leaf_is_incomplete() {
    let groups = check(aida("lbr", false));
    assert_eq!(groups[0].report.verdict, Verdict::Incomplete);
    assert_eq!(groups[0].report.missing.last().unwrap().to_string(), "0xd.15:eax");
    assert_eq!(verdict(aida("counters", false)), Verdict::NoArchLbr);
    assert_eq!(verdict(linux_log("lbr")), Verdict::Incomplete);
    assert_eq!(verdict(libcpuid("lbr")), Verdict::Incomplete);
    assert_eq!(verdict(libcpuid("counters")), Verdict::NoArchLbr);
}

#[test]
fn a_template_is_judged_by_the_bits_that_it_sets() {
    let template = |bitmap| {
        format!(
            r#"{{"cpuid_modifiers": [{{"leaf": "7", "subleaf": "0", "modifiers": [{{"register": "edx", "bitmap": "{bitmap}"}}]}}]}}"#
        )
    };
    assert_eq!(verdict(template("0b0xxx_xxxx_xxxx_xxxx_xxxx")), Verdict::NoArchLbr);
    assert_eq!(verdict(template("0b1xxx_xxxx_xxxx_xxxx_xxxx")), Verdict::Incomplete);
    assert_eq!(verdict(template("0b0")), Verdict::Incomplete);
    let error = Dump::parse(template("0b2").as_bytes()).unwrap_err().to_string();
    assert!(error.contains("bitmap cannot be \"0b2\""), "{error}");
}

#[test]
fn a_good_dump_cut_anywhere_is_never_inconsistent() {
    for text in [raw(0, "lbr"), aida("lbr", true), kcpuid("lbr"), xen("Raw", "lbr")] {
        for end in 0..text.len() {
            if let Ok(dump) = Dump::parse(&text.as_bytes()[..end]) {
                let verdict = dump.check()[0].report.verdict;
                assert!(
                    matches!(verdict, Verdict::Incomplete | Verdict::Consistent),
                    "{verdict:?}:\n{}",
                    &text[..end]
                );
            }
        }
    }
}

#[test]
fn what_is_no_dump_is_refused_with_the_cause() {
    let error = |bytes: &[u8]| Dump::parse(bytes).unwrap_err();
    assert_eq!(error(b""), DumpError::NoLeaves);
    assert_eq!(
        error(b"[ 0.123456] EAX: 00000000 EBX: 00000000 ECX: 00000000 EDX: 00000000"),
        DumpError::NoLeaves
    );
    assert_eq!(error(&vec![b' '; Dump::MAX_BYTES + 1]), DumpError::TooLarge);
    for text in [fingerprint("lbr"), profile("lbr")] {
        assert!(error(&text.as_bytes()[..2000]).to_string().contains("cut short"));
    }
    let twice = aida("lbr", true) + "CPUID 0000001C: 00000001-00000000-00000000-00000000";
    assert!(matches!(error(twice.as_bytes()), DumpError::Conflict { leaf: 0x1C, .. }));
    let many =
        "CPUID 00000000: 00000001-00000000-00000000-00000000\n".repeat(Dump::MAX_PROCESSORS + 1);
    assert_eq!(error(many.as_bytes()), DumpError::TooManyProcessors);
}

/// A dump in each format.
pub fn samples() -> [String; 8] {
    samples_of("lbr")
}

fn samples_of(pmu: &str) -> [String; 8] {
    [
        raw(0, pmu) + &raw(1, "lbr"),
        aida(pmu, true),
        fingerprint(pmu),
        linux_log(pmu),
        kcpuid(pmu),
        xen("Raw", pmu),
        libcpuid(pmu),
        profile(pmu),
    ]
}

/// The fuzz harness: any bytes as a dump. Returns how many groups of CPUs were judged.
pub fn fuzz(bytes: &[u8]) -> usize {
    let dump = match Dump::parse(bytes) {
        Ok(dump) => dump,
        Err(error) => {
            assert!(!error.to_string().contains(char::is_control), "{error:?}");
            return 0;
        }
    };
    assert!(dump.damaged_lines().is_sorted_by(|a, b| a < b));
    let groups = dump.check();
    assert!(!groups.is_empty());
    for Group { report, .. } in &groups {
        let has_error = report.findings.iter().any(|finding| finding.severity == Severity::Error);
        assert_eq!(has_error, report.verdict == Verdict::Inconsistent, "{report:?}");
        for Finding { problem, mend, .. } in &report.findings {
            assert!(!mend.is_empty() && !format!("{problem}{mend}").contains(char::is_control));
        }
    }
    groups.len()
}

#[test]
fn no_damage_makes_a_reader_panic() {
    let mut rng = Rng::with_seed(1);
    for text in samples() {
        let mut judged = 0;
        for _ in 0..150 {
            let mut bytes = text.clone().into_bytes();
            for _ in 0..rng.usize(1..30) {
                let at = rng.usize(..bytes.len());
                bytes[at] = if bytes[at] == b'0' {
                    b"1f8"[rng.usize(..3)]
                } else if rng.u8(..20) == 0 {
                    rng.u8(..)
                } else {
                    bytes[at]
                };
            }
            judged += fuzz(&bytes);
        }
        assert!(judged > 0);
    }
}
