//! `perfvisor cpuid show`, `cpuid check`, `faults` and `--cpuid`.

mod advice;

use std::collections::HashMap;
use std::fs;
use std::process::Command;

use perfvisor_tests::{Kernel, Run, Scratch, Series, Vm, host, need, shared, tool};
use serde_json::Value;

fn perfvisor(line: &str) -> Run {
    Vm::new().args(line.split(' ')).run()
}

fn check(dump: impl Into<Vec<u8>>) -> Run {
    Vm::new().args(["cpuid", "check", "--json", "-"]).stdin(dump).run()
}

fn json(run: &Run) -> Value {
    serde_json::from_slice(run.stdout_bytes()).unwrap_or_else(|error| panic!("{error}\n{run}"))
}

#[test]
fn real_dumps_get_their_verdicts_however_they_were_saved() {
    let folder = need!(shared("cpuid-dumps"));
    for (name, verdict, cpus) in [
        ("alder-lake.aida.txt", "consistent", 4),
        ("alder-lake-hybrid.aida.txt", "consistent", 6),
        ("lunar-lake.aida.txt", "consistent", 8),
        ("tiger-lake.aida.txt", "no-arch-lbr", 2),
        ("firecracker-sapphire-rapids.json", "no-arch-lbr", 1),
        ("amd-zen5-guest.cpuid-r.txt", "no-arch-lbr", 2),
        ("bochs-skylake.dmesg.txt", "inconsistent", 1),
    ] {
        let text = fs::read_to_string(folder.join(name)).unwrap();
        let run = check(text.clone());
        run.exits((verdict == "inconsistent").into());
        let result = json(&run);
        let group = &result["groups"][0];
        assert_eq!(
            (result["verdict"].as_str(), group["cpus"].as_array().unwrap().len()),
            (Some(verdict), cpus),
            "{name}"
        );
        match verdict {
            "consistent" => assert_eq!(
                format!("{} {}", group["lbr_depths"], group["lbr_state_size"]),
                "[8,16,32] 808"
            ),
            "inconsistent" => {
                _ = run.stdout_has("says 2688 bytes, but the compacted components add up to 2432")
            }
            _ => {}
        }

        let prefixed = |prefix| {
            text.lines().flat_map(|line| [prefix, line, "\n"]).collect::<String>().into_bytes()
        };
        let crlf = text.replace('\n', "\r\n");
        let variants: [(&str, Vec<u8>); 7] = [
            (
                "UTF-16",
                format!("\u{FEFF}{crlf}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
            ),
            ("CRLF", crlf.into()),
            ("a BOM", format!("\u{FEFF}{text}").into()),
            ("lower case", text.to_lowercase().into()),
            (
                "text around",
                format!("Hello,\nhere is CPU 0 {{raw}}:\n\n{text}\nThanks [1]\n").into(),
            ),
            ("dmesg", prefixed("[   12.345678] ")),
            ("journal", prefixed("Mar 01 10:00:00 host kernel: ")),
        ];
        for (variant, bytes) in variants {
            assert_eq!(json(&check(bytes)), result, "{name} with {variant}");
        }
    }
}

#[test]
fn each_verdict_has_its_exit_status() {
    let raw = |vpmu: &str| {
        perfvisor(&format!("cpuid show --raw --vpmu {vpmu}")).success().stdout().into_owned()
    };
    let text = |dump: String| Vm::new().args(["cpuid", "check", "-"]).stdin(dump).run();
    text(raw("lbr")).success().stdout_has("consistent; depths 8, 16, 32; 808 bytes");
    text(raw("off")).success().stdout_has("Verdict: no Arch LBR");
    text(raw("lbr,fault=xsave-size-large"))
        .exits(1)
        .stdout_has("takes 1000 bytes, 192 more than")
        .stdout_has("Effect: Linux warns at boot")
        .stdout_has("set 0xd.15:eax=0x328");
    text(raw("lbr").replace("0x0000000d 0x0f", "")).exits(3).stdout_has("lacks 0xd.15:eax");
    text("a shopping list".into()).exits(2).stderr_has("holds no CPUID leaves");
    perfvisor("cpuid check /nonexistent").exits(2).stderr_has("cannot read /nonexistent");
    perfvisor("cpuid check /dev/zero").exits(2).stderr_has("larger than 64 MiB");
}

#[test]
fn the_host_gets_the_verdict_of_its_own_dump() {
    let dump = host(Command::new(need!(tool("cpuid"))).arg("-r"));
    check(host(&mut Command::new(need!(tool("cpuid")))).success().stdout_bytes())
        .exits(2)
        .stderr_has("run `cpuid -r`");
    let asked = json(&perfvisor("cpuid check --host --json"));
    assert_eq!(asked["verdict"], json(&check(dump.success().stdout_bytes()))["verdict"]);
}

#[test]
fn an_inconsistency_that_no_fault_asked_for_is_refused() {
    for command in ["cpuid show", "--accel soft"] {
        perfvisor(&format!("{command} --vpmu lbr --cpuid 0xd.15:eax=1000"))
            .exits(125)
            .stderr_has("lbr-xsave-size")
            .stderr_has("--allow-inconsistent");
    }
    let allowed = "--vpmu lbr --cpuid 0xd.15:eax=1000 --allow-inconsistent";
    perfvisor(&format!("cpuid show {allowed}")).success().stdout_has("1000 bytes");
    // The built-in guest makes Linux's check, and fails it.
    perfvisor(&format!("--accel soft {allowed}")).exits(3);
    perfvisor("--cpuid 0xd.15:rax=1").exits(125).stderr_has("is not a register");
}

#[test]
fn a_fault_that_kvm_cannot_stage_selects_the_engine() {
    perfvisor("--accel kvm --vpmu lbr,fault=xsave-size-large")
        .exits(3)
        .stderr_has("using --accel soft: KVM cannot stage");
}

#[test]
fn every_listed_fault_is_accepted() {
    let list = perfvisor("faults");
    list.success().stdout_has("xsave-size-large");
    for name in list.stdout().lines().filter_map(|line| line.split(' ').next()) {
        perfvisor(&format!("cpuid show --vpmu lbr,fault={name}"))
            .success()
            .stdout_has("GenuineIntel");
    }
}

/// The registers in the output of `cpuid -r`, by CPU heading and leaf.
fn leaves(dump: &str) -> HashMap<(&str, &str), &str> {
    let mut cpu = "";
    let rows = dump.lines().filter_map(|line| {
        let row = line.trim().split_once(": ");
        cpu = if row.is_none() { line } else { cpu };
        row.map(|(leaf, registers)| ((cpu, leaf), registers))
    });
    rows.collect()
}

#[test]
fn debians_cpuid_reads_the_table_and_sees_it_in_the_guest() {
    let (kernel, cpuid) = (need!(Kernel::find(Series::V6_12)), need!(tool("cpuid")));
    for machine in ["--vpmu off --cpus 2", "--vpmu counters --cpus 1"] {
        assert_guest_sees_what_is_shown(&kernel, machine);
    }
    let machine = "--vpmu lbr --cpus 2 --cpuid 0x80000004:eax=0x21";
    let shown = assert_guest_sees_what_is_shown(&kernel, machine);

    let scratch = Scratch::new();
    let decoded = host(Command::new(cpuid).arg("-f").arg(scratch.write("table.txt", &shown)));
    let words = decoded.success().stdout().split_whitespace().collect::<Vec<_>>().join(" ");
    for fact in ["LBR save state byte size = 0x00000328 (808)", "call-stack mode supported = true"]
    {
        assert!(words.contains(fact), "no {fact:?} in\n{}", decoded.stdout());
    }
}

/// Returns what `cpuid show --raw` printed.
fn assert_guest_sees_what_is_shown(kernel: &Kernel, machine: &str) -> String {
    let dump = perfvisor(&format!("cpuid show --raw {machine}")).success().stdout().into_owned();
    let run = Vm::linux(kernel)
        .args(["--accel", "soft"])
        .args(machine.split(' '))
        .args(["--timeout", "200"])
        .command(["cpuid", "-r"])
        .run();
    let seen = run.success().stdout();
    let (shown, seen) = (leaves(&dump), leaves(&seen));
    let ends_at_0x16_on_intel = dump.contains("0x00000000 0x00: eax=0x00000016 ebx=0x756e6547");
    let mut compared = 0;
    for (key @ (cpu, leaf), registers) in &seen {
        // Each run measures the host's TSC anew. The tool also asks for leaves that are out of range.
        if leaf.starts_with("0x00000015") || leaf.starts_with("0x00000016") {
            continue;
        }
        match shown.get(key) {
            Some(expected) => {
                assert_eq!(registers, expected, "{key:?}");
                compared += 1;
            }
            None if ends_at_0x16_on_intel && *registers == seen[&(*cpu, "0x00000016 0x00")] => {}
            None => assert_eq!(registers.matches("=0x00000000").count(), 4, "{key:?} is not shown"),
        }
    }
    assert!(compared + 8 >= shown.len(), "the guest saw only {compared} of {} leaves", shown.len());
    dump
}
