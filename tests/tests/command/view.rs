//! What the command finds outside the shares, and what becomes of what it leaves there.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, SystemTime};

use perfvisor_tests::{Kernel, Missing, Output, Scratch, Series, Vm, host, need, perfvisor, tool};
use tempfile::TempDir;

const GITCONFIG: &str = "[user]\nname = Dummy\nemail = dummy@example.org\n";

/// A made-up home, a folder to work in, and one for Perfvisor's state.
fn made_up_user() -> Scratch {
    let scratch = Scratch::new();
    scratch.write("home/.gitconfig", GITCONFIG);
    for name in ["notes", ".ssh/key", ".netrc", ".tool/settings", ".cache/old", "../work/file"] {
        scratch.write(Path::new("home").join(name), name);
    }
    let modes = "chmod -R u=rwX,go=rX home; chmod go= home home/.ssh home/.netrc home/.cache";
    host(Command::new("sh").args(["-ec", modes]).current_dir(scratch.path())).success();
    scratch
}

fn as_user(vm: Vm, scratch: &Scratch) -> Vm {
    let vm = vm.env("HOME", scratch.join("home")).env("XDG_STATE_HOME", scratch.join("state"));
    vm.env("XDG_CACHE_HOME", scratch.join("home/.cache")).env("PATH", "/usr/bin:/bin")
}

/// The path and the contents of each file below `top`.
fn files(top: &Path) -> String {
    let list = "find . -type f | LC_ALL=C sort | while read f; do echo $f: $(cat $f); done";
    host(Command::new("sh").args(["-c", list]).current_dir(top)).success().stdout().into_owned()
}

fn runs(scratch: &Scratch) -> Vec<PathBuf> {
    let entries = fs::read_dir(scratch.join("state/perfvisor")).unwrap();
    let mut runs: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    runs.sort();
    runs
}

fn own_lines(run: &Output) -> Vec<String> {
    run.stderr()
        .lines()
        .filter_map(|line| line.strip_prefix("perfvisor: "))
        .map(Into::into)
        .collect()
}

#[test]
fn the_home_and_the_temporary_folders_take_writes_that_are_kept_aside() {
    let kernel = need!(Kernel::find(Series::V6_12));
    need!(tool("git"));
    let scratch = made_up_user();
    let before = files(&scratch.join("home"));
    let var_tmp = TempDir::with_prefix_in("perfvisor-test-", "/var/tmp").unwrap();
    fs::set_permissions(&var_tmp, Permissions::from_mode(0o755)).unwrap();
    // One run's time is up, and another's is not.
    for (name, days) in [("run-0-expired", 8), ("run-0-young", 6)] {
        let run = scratch.join("state/perfvisor").join(name);
        let sealed = scratch.write(run.join("tmp/sealed/file"), "").with_file_name("");
        fs::set_permissions(sealed, Permissions::from_mode(0o555)).unwrap();
        let then = SystemTime::now() - Duration::from_hours(24 * days);
        File::open(run).unwrap().set_modified(then).unwrap();
    }

    let run = as_user(Vm::linux(&kernel), &scratch)
        .dir(scratch.join("work"))
        .env("VAR_TMP", var_tmp.path())
        .step("denied", "! cat ~/.ssh/key && ! ls ~/.ssh && ! cat ~/.netrc && ! mv ~/.netrc ~/mine")
        .step("git", "git init -q; git commit -q --allow-empty -m a; git log --format=%an; echo ~")
        .step(
            "write",
            "echo a > /tmp/x; echo b > $VAR_TMP/y; echo c >> ~/notes; rm ~/.tool/settings",
        )
        .step("read", "cat ~/notes; ls -A ~/.tool ~/.cache > /tmp/listed; echo d > ~/.cache/new")
        .step("large", "fallocate -l 600M /tmp/large; rm /tmp/large")
        .step(
            "others",
            "setpriv --reuid 7 sh -ec 'umask 77; echo e > /tmp/z; stat -c %u /tmp/z; rm /tmp/z'",
        )
        .run();
    run.step("denied").success().stderr_has("Permission denied");
    let home = scratch.join("home");
    assert_eq!(run.step("git").success().stdout(), format!("Dummy\n{}\n", home.display()));
    run.step("write").success();
    assert_eq!(run.step("read").success().stdout(), "notesc\n");
    run.step("large").success();
    assert_eq!(run.step("others").success().stdout(), "7\n");

    assert_eq!(files(&home), before);
    assert_eq!(files(var_tmp.path()), "");
    let mut runs = runs(&scratch);
    runs.retain(|run| !run.ends_with("run-0-young"));
    let [kept] = &runs[..] else { panic!("{runs:?}") };
    assert!(kept.with_file_name("run-0-young").exists());
    assert_eq!(kept.metadata().unwrap().mode() & 0o7777, 0o700);
    let (home, var_tmp) = (home.display(), var_tmp.path().display());
    assert_eq!(
        files(kept),
        format!(
            "./cache/new: d\n./home/notes: notesc\n./tmp/listed: {home}/.cache: {home}/.tool:\n\
             ./tmp/x: a\n.{var_tmp}/y: b\n"
        )
    );
    let [denied, left] = &own_lines(&run)[..] else { panic!("{run}") };
    assert!(denied.contains(&format!("denied {home}/.ssh,")), "{denied}");
    assert!(denied.ends_with(&format!("--share {home}/.ssh:ro")), "{denied}");
    assert!(left.contains(&format!("7 days in {}", kept.display())) && left.contains("--share"));
}

#[test]
fn started_above_the_home_its_dot_entries_are_still_guarded() {
    let kernel = need!(Kernel::find(Series::V6_12));
    let scratch = made_up_user();
    let run = as_user(Vm::linux(&kernel), &scratch)
        .dir(scratch.path())
        .args(["--share", "home/.ssh:ro"])
        .step("write", "cd; echo + >> notes; echo + >> .tool/settings; echo + > .cache/old")
        .step(
            "read",
            "cd; cat .tool/settings .ssh/key; ! cat .netrc && ! rm .ssh/key && ! mv ~ ~.old",
        )
        .run();
    run.step("write").success();
    assert_eq!(run.step("read").success().stdout(), ".tool/settings+\n.ssh/key");
    let contents =
        ["notes", ".tool/settings", ".cache/old"].map(|it| scratch.read(format!("home/{it}")));
    assert_eq!(contents, ["notes+\n", ".tool/settings", ".cache/old"]);
    // Caches are kept too, with no word of it.
    assert_eq!(
        files(&runs(&scratch)[0]),
        "./cache/old: +\n./home/.tool/settings: .tool/settings+\n"
    );
    let [denied] = &own_lines(&run)[..] else { panic!("{run}") };
    assert!(denied.contains("home/.netrc,"), "{denied}");
}

#[test]
fn the_command_gets_the_hosts_cpus_memory_and_limits() {
    let kernel = need!(Kernel::find(Series::V6_12));
    let scratch = made_up_user();
    let limited = |program: &Path| {
        let mut shell = Command::new("sh");
        let limits = "ulimit -S -n 300; ulimit -H -n 900; ulimit -S -s 4000; ulimit -c 0";
        shell.args(["-ec", &format!(r#"{limits}; exec "$0" "$@""#)]).arg(program);
        shell
    };
    let on_host = host(limited(Path::new("cat")).arg("/proc/self/limits"));
    let run = as_user(Vm::with_process(limited(perfvisor())), &scratch)
        .args(["-v", "--kernel"])
        .arg(kernel.image())
        .dir(scratch.join("work"))
        .shell("nproc; cat /proc/self/limits")
        .run();
    let cpus = std::thread::available_parallelism().unwrap().get().min(4);
    assert_eq!(run.success().stdout(), format!("{cpus}\n{}", on_host.success().stdout()));
    assert!(runs(&scratch).is_empty(), "a run that leaves nothing keeps nothing");
    // That depends on the host, but no host that can build Perfvisor gives as little as 512M.
    assert!(!run.stderr_has(" of RAM").stderr().contains(" 512M of RAM"));
}

#[test]
fn each_host_mount_has_a_device_number_of_its_own() {
    let kernel = need!(Kernel::find(Series::V6_12));
    let scratch = Scratch::new();
    let with_mounts = |program: &Path| {
        let script =
            r#"for d in a 'b c'; do mkdir -p "$d"; mount -t tmpfs none "$d"; done; exec "$0" "$@""#;
        let mut unshare = Command::new("unshare");
        unshare.args(["-rm", "sh", "-ec", script]).arg(program).current_dir(scratch.path());
        unshare
    };
    if !host(&mut with_mounts(Path::new("true"))).status().success() {
        return Missing::on_this_host("it cannot mount a tmpfs in a user namespace").skip();
    }
    let run = Vm::with_process(with_mounts(perfvisor()))
        .args(["--cpus", "1", "--kernel"])
        .arg(kernel.image())
        .shell("stat -c %d . a 'b c' | sort -u | wc -l; echo x > a/file; find . -xdev -type f; cat a/file")
        .run();
    assert_eq!(run.success().stdout(), "3\nx\n");
}

#[test]
#[ignore = "builds with cargo and writes gigabytes: run `cargo xtask sharing`"]
fn everyday_work_needs_no_options() {
    need!(Kernel::find(Series::V6_12));
    need!(tool("rustup").map_err(|_| Missing::on_this_host("cargo is not from rustup")));
    need!(tool("pytest-3"));
    let scratch = Scratch::new();
    scratch.write("Cargo.toml", "[package]\nname = \"small\"\nedition = \"2021\"\n");
    scratch.write("src/lib.rs", "#[test]\nfn adds() { assert_eq!(1 + 1, 2); }\n");
    scratch.write("test_a.py", "def test_a(tmp_path):\n    (tmp_path / 'a').write_text('a')\n");
    let run = |script: &str| {
        let mut process = Command::new(perfvisor());
        // Cargo has told us of its own toolchain and build.
        process.env_clear().envs(["PATH", "HOME"].map(|it| (it, std::env::var_os(it).unwrap())));
        Vm::with_process(process).dir(scratch.path()).shell(script).run()
    };
    run("cargo test").success().stdout_has("test adds ... ok");
    run("pytest-3 --basetemp /var/tmp/pytest-in-guest test_a.py").success().stdout_has("1 passed");
    assert!(!Path::new("/var/tmp/pytest-in-guest").exists());
    run("/usr/bin/python3 -c 'print(len(b\"x\" * 2**30))'").success().stdout_has("1073741824");
    run("dd if=/dev/zero of=/tmp/large bs=1M count=2048 && stat -c %s /tmp/large")
        .success()
        .stdout_has("2147483648")
        .stderr_has("such as tmp/large");
}
