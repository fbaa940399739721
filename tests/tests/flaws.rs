//! What Linux says of the processor's flaws, and does about them, on each kind of host.

use std::collections::BTreeMap;
use std::fs;

use perfvisor_tests::hosts::{self, CASCADE_LAKE, MILAN, relabelled};
use perfvisor_tests::rig::{self, recorded, recording};
use perfvisor_tests::{Kernel, Missing, Output, Scratch, Series, Vm, need, perf, stubs};

const FOLDER: &str = "/sys/devices/system/cpu/vulnerabilities";
const SOUND: &str = "Not affected";

/// A guest's folder. Its script also runs 32-bit code, which each vendor's kernel enters differently.
fn prepare() -> Scratch {
    let scratch = Scratch::new();
    scratch.compile("hazards.c", &["-O1"]);
    scratch.compile(
        "compat.c",
        &["-m32", "-O1", "-nostdlib", "-static", "-fno-pie", "-fno-stack-protector"],
    );
    let script = format!(
        "set -e; ./hazards sysret; ./compat; dmesg; grep -r . {FOLDER}
         grep -h . /sys/devices/system/clocksource/*/current_clocksource | sed 's/^/clock /'"
    );
    scratch.write("guest.sh", script);
    scratch
}

/// Boots on the stand-in for a KVM that gives these `answers`.
fn boot(series: Series, answers: &str) -> Result<Output, Missing> {
    let (kernel, scratch) = (Kernel::find(series)?, prepare());
    let vm = Vm::linux(&kernel).args(["--accel", "stand-in", "--cpus", "2", "--memory", "256M"]);
    let run = vm.env(hosts::ANSWERS, answers).dir(scratch.path()).command(["sh", "guest.sh"]).run();
    Ok(Output::clone(&run))
}

/// Checks the rest of what `guest.sh` printed, and returns the verdict on each flaw.
#[track_caller]
fn verdicts(run: &Output) -> BTreeMap<String, String> {
    run.success().stdout_has("32 bits\n").stdout_has("clock tsc");
    perf::assert_clean_log(&run.stdout());
    assert!(!run.stdout().contains("Firmware Bug"), "{run}");
    listed(run)
}

fn listed(run: &Output) -> BTreeMap<String, String> {
    let stdout = run.stdout();
    let files = stdout.lines().filter_map(|line| line.strip_prefix(FOLDER)?[1..].split_once(':'));
    files.map(|(name, verdict)| (name.into(), verdict.trim().into())).collect()
}

/// Asserts that each of `flaws` has a verdict that starts so, and that every other is denied.
/// A later kernel may know of more.
#[track_caller]
fn assert_has_just(verdicts: &BTreeMap<String, String>, flaws: &[(&str, &str)]) {
    const KNOWN: &str = "gather_data_sampling indirect_target_selection itlb_multihit l1tf mds \
        meltdown mmio_stale_data reg_file_data_sampling retbleed spec_rstack_overflow \
        spec_store_bypass spectre_v1 spectre_v2 srbds tsa tsx_async_abort vmscape";
    let is_known = |name: &str| KNOWN.split(' ').any(|known| known == name);
    let admitted: Vec<_> = verdicts.iter().filter(|it| is_known(it.0) && it.1 != SOUND).collect();
    let agrees = |((name, verdict), flaw): (&(&String, &String), &(&str, &str))| {
        *name == flaw.0 && verdict.to_lowercase().starts_with(&flaw.1.to_lowercase())
    };
    assert!(
        admitted.len() == flaws.len() && admitted.iter().zip(flaws).all(agrees),
        "{verdicts:#?}"
    );
}

/// Its KVM says that the microcode has mended GDS, for which Linux's own KVM tells a guest so too.
#[test]
fn a_cascade_lakes_guest_mitigates_each_of_its_flaws() {
    let flaws = [
        ("indirect_target_selection", "Mitigation: Aligned branch/return thunks"),
        ("mmio_stale_data", "Mitigation: Clear CPU buffers"),
        ("retbleed", "Mitigation: Enhanced IBRS"),
        ("spec_store_bypass", "Mitigation: Speculative Store Bypass disabled via prctl"),
        ("spectre_v1", "Mitigation"),
        ("spectre_v2", "Mitigation: Enhanced / Automatic IBRS; IBPB: conditional"),
        ("tsx_async_abort", "Mitigation: TSX disabled"),
    ];
    assert_has_just(&verdicts(&need!(boot(Series::V6_12, CASCADE_LAKE))), &flaws);
}

#[test]
fn a_zen_3s_guest_mitigates_each_of_its_flaws() {
    let flaws = [
        ("spec_rstack_overflow", "Mitigation: Safe RET"),
        ("spec_store_bypass", "Mitigation: Speculative Store Bypass disabled via prctl"),
        ("spectre_v1", "Mitigation"),
        ("spectre_v2", "Mitigation: Retpolines; IBPB: conditional; IBRS_FW"),
        ("tsa", "Mitigation: Clear CPU buffers"),
    ];
    for series in [Series::V6_12, Series::V6_1] {
        let run = need!(boot(series, MILAN));
        assert_has_just(&verdicts(run.stdout_has("TSC deadline timer available")), &flaws);
    }
}

/// These answers are made up but for the signatures, by which Linux picks the MSRs that it touches.
#[test]
fn other_models_boot_cleanly_and_admit_a_flaw_that_only_their_model_tells() {
    let hosts = [
        (relabelled(MILAN, 0x80_0F12, ""), "retbleed"),
        (relabelled(MILAN, 0x83_0F10, ""), "retbleed"),
        (relabelled(MILAN, 0xA1_0F11, ""), "spec_rstack_overflow"),
        (relabelled(MILAN, 0xB0_0F21, "8b=b00215a"), "tsa"),
        (relabelled(CASCADE_LAKE, 0x9_06E9, "10a=c"), "srbds"),
        (relabelled(CASCADE_LAKE, 0x6_06A6, "10a=16b"), "gather_data_sampling"),
        (relabelled(CASCADE_LAKE, 0x9_0672, "10a=16b"), "reg_file_data_sampling"),
    ];
    for (answers, flaw) in hosts {
        let run = need!(boot(Series::V6_12, &answers));
        let verdicts = verdicts(&run);
        assert_ne!(verdicts[flaw], SOUND, "{answers}");
        assert_ne!(verdicts["spec_rstack_overflow"], "Mitigation: SMT disabled", "{answers}");
        assert!(!run.stdout().contains("RDSEED32 is broken"), "{run}");
    }
}

#[test]
fn a_linux_too_old_to_be_told_its_tscs_rate_is_not_shown_a_zen() {
    let (kernel, scratch) = (need!(Kernel::find(Series::V6_1)), Scratch::new());
    let mut image = fs::read(kernel.image()).unwrap();
    let release = 0x200 + usize::from(u16::from_le_bytes([image[0x20E], image[0x20F]]));
    for (version, parameter) in [(b"5.8", " tsc_early_khz="), (b"5.7", " vdso32=0")] {
        image[release..][..3].copy_from_slice(version);
        fs::write(scratch.join("vmlinuz"), &image).unwrap();
        let vm = Vm::new().dir(scratch.path()).env(hosts::ANSWERS, MILAN);
        let run = vm.args("-v --accel stand-in --kernel vmlinuz --timeout 0.01".split(' ')).run();
        run.exits(124).stderr_has(parameter);
    }
}

#[test]
fn kvm_amd_runs_a_guest_that_knows_its_zen() {
    let (kernel, scratch) = (need!(Kernel::find(Series::V6_12)), prepare());
    let vm = "$PERFVISOR --accel kvm --cpus 2 --memory 256M --kernel $KERNEL --console vm.console -- sh guest.sh";
    let host = rig::Host { is_zen: true, ..rig::Host::default() };
    need!(rig::run_in_rig(&scratch, &kernel, host, &recording("vm", vm)));
    let verdicts = verdicts(&recorded(scratch.path(), "vm"));
    assert_eq!(verdicts["spec_rstack_overflow"], "Vulnerable: Safe RET, no microcode");
}

/// The verdicts of a guest with an init of its own, which nothing of ours corrects.
fn own_verdicts(
    series: Series,
    options: &str,
    answers: Option<&str>,
) -> Result<BTreeMap<String, String>, Missing> {
    let (kernel, scratch) = (Kernel::find(series)?, Scratch::new());
    hosts::write_initrd(&scratch, &format!("dmesg; grep -r . {FOLDER}; poweroff -f"))?;
    let vm = Vm::new().dir(scratch.path()).args(options.split(' ')).arg("--kernel");
    let vm = vm.arg(kernel.image()).args(["--initrd", "initrd", "--cmdline", "quiet"]);
    let run = answers.iter().fold(vm, |vm, answers| vm.env(hosts::ANSWERS, answers)).run();
    perf::assert_clean_log(&run.success().stdout());
    let verdicts = listed(&run);
    assert!(verdicts.len() >= 15, "{run}");
    Ok(verdicts)
}

#[test]
fn without_kvm_a_guest_admits_each_flaw_of_its_host_and_claims_no_mitigation() {
    let hosts = [
        (MILAN, 0xA0_0F11, "spec_rstack_overflow tsa"),
        (MILAN, 0x83_0F10, "retbleed spec_rstack_overflow"),
        (CASCADE_LAKE, 0x5_0657, "gather_data_sampling indirect_target_selection retbleed"),
        (CASCADE_LAKE, 0x9_06E9, "gather_data_sampling mds mmio_stale_data retbleed srbds"),
        (CASCADE_LAKE, 0x9_0672, "reg_file_data_sampling retbleed"),
    ];
    let series = [Series::V6_12, Series::V6_1].into_iter().cycle();
    for ((answers, signature, flaws), series) in hosts.into_iter().zip(series) {
        let flaws = format!("{flaws} spec_store_bypass spectre_v1 spectre_v2");
        let answers = relabelled(answers, signature, &flaws);
        let verdicts = need!(own_verdicts(series, "--accel soft", Some(&answers)));
        // The cure of these is microcode, which a guest cannot see.
        let is_the_hosts = |flaw| ["gather_data_sampling", "srbds"].contains(&flaw);
        let verdict = |flaw| if is_the_hosts(flaw) { "Unknown" } else { "Vulnerable" };
        let mut flaws: Vec<_> = flaws.split(' ').map(|flaw| (flaw, verdict(flaw))).collect();
        flaws.sort();
        assert_has_just(&verdicts, &flaws);
    }
}

#[test]
fn without_kvm_a_guest_with_a_pmu_claims_no_mitigation() {
    let answers = format!("{CASCADE_LAKE} indirect_target_selection");
    let verdicts = need!(own_verdicts(Series::V6_12, "--accel soft --vpmu lbr", Some(&answers)));
    assert!(!verdicts.values().any(|verdict| verdict.contains("Mitigation")), "{verdicts:#?}");
}

/// Asserts that the guest claims no safety that this host's kernel does not bear out.
#[track_caller]
fn assert_fits_this_host(verdicts: &BTreeMap<String, String>) {
    let by_design = ["meltdown", "l1tf", "itlb_multihit", "vmscape"];
    for (name, verdict) in verdicts {
        let host = fs::read_to_string(format!("{FOLDER}/{name}")).unwrap_or_default();
        let claims_safety = verdict == SOUND || verdict.starts_with("Mitigation");
        let is_true = by_design.contains(&&**name) || [SOUND, verdict].contains(&host.trim());
        assert!(!claims_safety || is_true, "{name}: {verdict}, but the host says {host}");
    }
}

#[test]
fn a_guest_with_its_own_init_is_denied_no_flaw_that_this_host_has() {
    need!(stubs());
    let mut verdicts = need!(own_verdicts(Series::V6_12, "--accel process", None));
    // The guest's kernel may know of a flaw that the host's does not. And the engine has no TSX.
    verdicts.retain(|name, _| fs::exists(format!("{FOLDER}/{name}")).unwrap());
    verdicts.remove("tsx_async_abort");
    assert_fits_this_host(&verdicts);
}

#[test]
fn a_command_with_a_pmu_is_denied_no_flaw_that_this_host_has() {
    let kernel = need!(Kernel::find(Series::V6_12));
    let vm = Vm::linux(&kernel).args(["--accel", "soft", "--vpmu", "lbr"]);
    let verdicts = listed(vm.command(["grep", "-r", ".", FOLDER]).run().success());
    assert!(verdicts.len() >= 15, "{verdicts:#?}");
    assert_fits_this_host(&verdicts);
}
