//! Many two-vCPU boots in the rig, for a failure that is too rare for CI to meet.

use std::fs;
use std::path::Path;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use perfvisor_tests::rig::{self, recorded, recording};
use perfvisor_tests::{Kernel, Scratch, Series, need};

/// How many boots share one start of the rig.
const BATCH: u32 = 25;

/// The machine of the `handover` tests. A warning panics, and a panic prints the whole log.
const BOOT: &str = "$PERFVISOR --accel kvm --vpmu lbr --cpus 2 --memory 128M --kernel $KERNEL \
    --cmdline 'quiet panic_on_warn=1 panic_print=32' --profile /tmp/host.folded --timeout 60";

fn setting(name: &str) -> u32 {
    std::env::var(name).map_or(1, |text| text.parse().expect("a number"))
}

#[test]
#[ignore = "takes hours; run `cargo xtask rig-boots`"]
fn every_boot_is_clean() {
    let kernel = need!(Kernel::find(Series::V6_12));
    let (boots, kept) =
        (setting("PERFVISOR_BOOTS"), Path::new(env!("CARGO_TARGET_TMPDIR")).join("rig-boots"));
    fs::create_dir_all(&kept).unwrap();
    let [next, clean, failed] = [0; 3].map(AtomicU32::new);
    let run_batches = || {
        let firsts = std::iter::repeat_with(|| next.fetch_add(BATCH, Relaxed));
        for first in firsts.take_while(|&first| first < boots) {
            let names: Vec<_> =
                (first..boots).take(BATCH as usize).map(|n| format!("boot-{n}")).collect();
            let step = |name: &String| {
                let command = "cat /sys/devices/system/cpu/online";
                recording(name, &format!("{BOOT} --console {name}.console -- {command}"))
            };
            let (scratch, script) = (Scratch::new(), names.iter().map(step).collect::<String>());
            need!(rig::run_in_rig(&scratch, &kernel, rig::Host::default(), &script));
            for name in names {
                let boot = recorded(scratch.path(), &name);
                if boot.status().success() && boot.stdout() == "0-1\n" {
                    clean.fetch_add(1, Relaxed);
                } else {
                    failed.fetch_add(1, Relaxed);
                    let path = kept.join(format!("{}-{name}.txt", std::process::id()));
                    fs::write(&path, format!("{boot}\n{}", boot.console())).unwrap();
                    eprintln!("a boot failed; its console is in {}", path.display());
                }
            }
            eprintln!("{clean:?} clean and {failed:?} failed of {boots}");
        }
    };
    std::thread::scope(|scope| {
        (0..setting("PERFVISOR_RIGS")).for_each(|_| _ = scope.spawn(run_batches))
    });
    assert_eq!(failed.into_inner(), 0, "the consoles are in {}", kept.display());
}
