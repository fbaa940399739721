//! What Linux makes of the speculation controls of a KVM for which the engine stands in, and how they
//! travel in a snapshot.

use perfvisor_tests::hosts::{self, CASCADE_LAKE, MILAN, relabelled};
use perfvisor_tests::{Kernel, Missing, Running, Scratch, Series, need, perf};

use crate::support::{Saved, ctl, field, number, perfvisor, serve, stop};

const SPEC_CTRL: u64 = 0x48;
const TSX_CTRL: u64 = 0x122;

/// Boots Linux, which prints its log and its verdicts, and then sleeps.
fn boot(scratch: &Scratch, pmu: &str, answers: &str) -> Result<Running, Missing> {
    let kernel = Kernel::find(Series::V6_12)?;
    let script = "dmesg; cd /sys/devices/system/cpu/vulnerabilities; grep . *
        echo that is all; exec sleep 9999";
    hosts::write_initrd(scratch, script)?;
    let vm = perfvisor(scratch, "--accel stand-in --cpus 2 --memory 128M --initrd initrd")
        .args(["--vpmu", pmu, "--cmdline", "quiet cryptomgr.notests", "--kernel"])
        .arg(kernel.image());
    let mut vm = serve(scratch, vm.env(hosts::ANSWERS, answers));
    vm.wait_for("that is all");
    Ok(vm)
}

#[track_caller]
fn assert_says(console: &str, verdicts: &[&str]) {
    perf::assert_clean_log(console);
    for verdict in verdicts {
        assert!(console.contains(verdict), "no {verdict:?} in\n{console}");
    }
}

/// Each vCPU's IA32_SPEC_CTRL and IA32_TSX_CTRL in a new snapshot.
fn controls(scratch: &Scratch) -> Vec<[u64; 2]> {
    ctl(scratch, "snapshot linux").success();
    let of_vcpu = |mut vcpu| {
        let mut pairs = field(&mut vcpu, "msrs").as_array().unwrap().clone();
        [SPEC_CTRL, TSX_CTRL].map(|msr| {
            let at = pairs.iter_mut().position(|pair| number(pair, "0") == msr).unwrap();
            number(&mut pairs[at], "1")
        })
    };
    Saved::read(scratch.join("linux")).states("vcpu").into_iter().map(of_vcpu).collect()
}

#[test]
fn an_eibrs_hosts_guest_has_the_defences_that_it_reports_and_a_snapshot_keeps_them() {
    const IBRS_ON_AND_TSX_OFF: [[u64; 2]; 2] = [[1, 3]; 2];
    let scratch = Scratch::new();
    let vm = need!(boot(&scratch, "lbr", CASCADE_LAKE));
    assert_eq!(controls(&scratch), IBRS_ON_AND_TSX_OFF);
    let console = stop(vm);
    println!("{}", &console[console.find("gather_data_sampling:").unwrap_or(0)..]);
    let verdicts = [
        "spectre_v2:Mitigation: Enhanced / Automatic IBRS; IBPB: conditional",
        "retbleed:Mitigation: Enhanced IBRS",
        "spec_store_bypass:Mitigation: Speculative Store Bypass disabled via prctl",
        "tsx_async_abort:Mitigation: TSX disabled",
        "indirect_target_selection:Mitigation",
        "mmio_stale_data:Unknown",
    ];
    assert_says(&console, &verdicts);
    assert!(!console.contains(perf::RETBLEED_NOTICE), "{console}");

    let vm = serve(&scratch, perfvisor(&scratch, "--restore linux --accel soft"));
    assert_eq!(controls(&scratch), IBRS_ON_AND_TSX_OFF);
    vm.signal(rustix::process::Signal::TERM);
    vm.wait().stderr_has("speculation controls (IBRS_IBPB STIBP SSBD MD_CLEAR ");
}

#[test]
fn an_amd_hosts_guest_neither_denies_retbleed_nor_takes_ibrs_for_its_cure() {
    let scratch = Scratch::new();
    let verdicts = [
        "retbleed:Vulnerable",
        "spectre_v2:Mitigation: Retpolines; IBPB: conditional",
        "spec_store_bypass:Mitigation: Speculative Store Bypass disabled via prctl",
    ];
    let zen_2 = relabelled(MILAN, 0x83_0F10, "10a=69 retbleed");
    assert_says(&stop(need!(boot(&scratch, "lbr", &zen_2))), &verdicts);
}

#[test]
fn a_guest_that_knew_its_host_keeps_that_identity_and_the_user_is_told_where_it_is_wrong() {
    let (scratch, answers) = (Scratch::new(), format!("{MILAN} 8b=a0011de"));
    let vm = need!(boot(&scratch, "off", &answers));
    ctl(&scratch, "snapshot linux").success();
    assert_says(&stop(vm), &["spec_rstack_overflow:Mitigation: Safe RET"]);

    for (accel, is_told) in [("stand-in", false), ("soft", true)] {
        let vm = perfvisor(&scratch, &format!("--restore linux --accel {accel}"));
        let vm = serve(&scratch, vm.env(hosts::ANSWERS, &answers));
        ctl(&scratch, "snapshot again").success();
        let mut machine = Saved::read(scratch.join("again")).states("machine").remove(0);
        assert_eq!(number(&mut machine, "microcode"), 0xA00_11DE);
        vm.signal(rustix::process::Signal::TERM);
        let run = vm.wait();
        assert_eq!(run.stderr().contains("the processor that it booted on"), is_told, "{run}");
    }
}
