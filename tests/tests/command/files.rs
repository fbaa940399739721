//! What the command can read and write.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::process::Command;

use perfvisor_tests::{Kernel, Scratch, Series, Vm, need, perfvisor};
use tempfile::TempDir;

#[test]
fn the_guest_writes_to_its_shares_and_nowhere_else() {
    let kernel = need!(Kernel::find(Series::V6_12));
    // With /var shared read-only, this is not overlaid.
    let system = TempDir::with_prefix_in("perfvisor-test-", "/var/tmp").unwrap();
    fs::write(system.path().join("file"), "system").unwrap();
    let unshared = TempDir::with_prefix_in("perfvisor-test-", "/tmp").unwrap();
    let scratch = Scratch::new();
    scratch.write("work/sealed/file", "sealed");
    scratch.write("extra/file", "extra");
    let large: Vec<u8> = (0..3_000_000u32).map(|index| (index % 251) as u8).collect();
    scratch.write("work/large", &large);
    symlink(system.path(), scratch.join("work/escape")).unwrap();
    let probe = scratch.compile("file_calls.c", &["-O1"]);
    fs::rename(probe, scratch.join("work/file_calls")).unwrap();

    let attempts = r#"
        refused() { if ("$@") 2>/dev/null; then echo "allowed: $*"; fi; }
        put() { echo guest > "$1"; }
        for folder in "$ROOT$SYSTEM" "$WORK/sealed"; do
            test -s "$folder/file"
            refused put "$folder/file"
            refused put "$folder/new"
            refused rm "$folder/file"
            refused chmod 777 "$folder/file"
            refused ln "$folder/file" "$WORK/linked"
        done
        refused put "$WORK/escape/file"
        refused put "$WORK/../../../../../../../..$SYSTEM/file"
        refused mv "$WORK/sealed" "$WORK/moved"
        refused mknod "$WORK/device" c 1 3
    "#;
    let run = Vm::linux(&kernel)
        .dir(scratch.join("work"))
        .args(["--share", "sealed:ro", "--share", "../extra", "--share", "/var:ro"])
        .env("SYSTEM", system.path())
        .env("UNSHARED", unshared.path())
        .step("identity", "id -u; pwd -P; uname -r; date +%s")
        .step("calls", "./file_calls; cd /tmp; \"$OLDPWD/file_calls\"")
        .step(
            "tar",
            "tar -c --owner 7 --group 8 large | tar -xC ../extra; stat -c %u:%g ../extra/large",
        )
        .step("write", "cp large copy; echo more >> ../extra/file; cat sealed/file escape/file")
        .step(
            "own",
            r#"for d in /tmp /run /dev/shm "$HOME"; do echo > "$d/${UNSHARED##*/}.own"; done"#,
        )
        .step("hidden", r#"test ! -e "$UNSHARED"; cat /proc/1/comm; cat /sys/class/net/lo/flags"#)
        .step("attempts", &format!("ROOT= WORK=$PWD\n{attempts}"))
        // The same with no read-only mount in the way, so that only the host can refuse.
        .step("mount", "mkdir /run/raw; mount --bind / /run/raw; mount -o remount,bind,rw /run/raw")
        .step("raw attempts", &format!("ROOT=/run/raw WORK=/run/raw$PWD\n{attempts}"))
        .step(
            "raw hidden",
            r#"cd /run/raw; test ! -e dev/null; find proc sys dev run; test ! -e "./$UNSHARED""#,
        )
        .run();
    run.success();

    let identity = run.step("identity").success().stdout().into_owned();
    let identity: Vec<_> = identity.lines().collect();
    assert_eq!(identity[..3], ["0", scratch.join("work").to_str().unwrap(), kernel.release()]);
    let modified = |path| fs::metadata(scratch.join(path)).unwrap().mtime();
    let clock: i64 = identity[3].parse().unwrap();
    assert!((modified("work/large")..=modified("work/copy") + 1).contains(&clock), "{clock}");

    run.step("calls").success();
    assert_eq!(run.step("tar").success().stdout(), "7:8\n");
    let owner = |path| fs::metadata(scratch.join(path)).unwrap().uid();
    assert_eq!(owner("extra/large"), owner("work/large"));
    assert_eq!(scratch.read("work/mapped"), "written through a mapping");
    assert_eq!(run.step("write").success().stdout(), "sealedsystem");
    assert!(fs::read(scratch.join("work/copy")).unwrap() == large);
    assert_eq!(scratch.read("extra/file"), "extramore\n");

    run.step("own").success();
    assert!(!unshared.path().with_extension("own").exists());
    assert_eq!(run.step("hidden").success().stdout(), "init\n0x9\n");
    assert_eq!(run.step("attempts").success().stdout(), "");
    run.step("mount").success();
    assert_eq!(run.step("raw attempts").success().stdout(), "");
    assert_eq!(run.step("raw hidden").success().stdout(), "proc\nsys\ndev\nrun\n");
    assert_eq!(fs::read_dir(system.path()).unwrap().count(), 1);
    assert_eq!(fs::read_to_string(system.path().join("file")).unwrap(), "system");
    assert_eq!(scratch.read("work/sealed/file"), "sealed");
}

#[test]
fn a_write_past_the_hosts_file_size_limit_fails_in_the_guest() {
    let kernel = need!(Kernel::find(Series::V6_12));
    let scratch = Scratch::new();
    fs::File::create(scratch.join("disk")).unwrap().set_len(1 << 30).unwrap();
    let mut shell = Command::new("sh");
    shell.args(["-c", r#"ulimit -S -f 400000; exec "$0" "$@""#]).arg(perfvisor());
    let write = "dd if=/dev/zero bs=1M seek=1000 count=1 conv=fsync,notrunc";
    Vm::with_process(shell)
        .dir(scratch.path())
        .args(["--cpus", "1", "--disk", "disk", "--kernel"])
        .arg(kernel.image())
        .shell(&format!("ulimit -f unlimited; ! {write} of=file && ! {write} of=/dev/vda"))
        .run()
        .success()
        .stderr_has("File too large")
        .stderr_has("Input/output error");
}
