//! A `--symbols` folder that takes minutes to search.

use std::os::unix::fs::symlink;
use std::os::unix::process::ExitStatusExt;

use perfvisor_tests::{Kernel, Scratch, Series, Vm, need};
use rustix::process::Signal;

#[test]
fn a_long_search_shows_progress_and_gives_way_to_a_signal_and_the_timeout() {
    const COUNT: usize = 10_000;
    let (kernel, scratch) = (need!(Kernel::find(Series::V6_12)), Scratch::new());
    let file = scratch.write("many/file", "no program");
    (0..COUNT).for_each(|n| symlink(&file, scratch.join(format!("many/{n}"))).unwrap());
    let vm = |profile: &str| {
        let vm = Vm::linux(&kernel).dir(scratch.path()).args(["--profile", profile]);
        vm.args(["--symbols=many"].repeat(COUNT))
    };
    let timed = vm("timed.folded").args(["--timeout", "12"]).command(["sleep", "600"]).spawn();
    let mut signalled = vm("signalled.folded").command(["true"]).spawn();

    signalled.wait_for("searching the --symbols folders: ");
    signalled.signal(Signal::TERM);
    let run = signalled.wait();
    assert_eq!(run.stderr_has("stopped searching").status().signal(), Some(Signal::TERM.as_raw()));
    timed.wait().exits(124).stderr_has("stopped searching");
    for profile in ["timed.folded", "signalled.folded"] {
        assert_ne!(scratch.read(profile), "");
    }
}
