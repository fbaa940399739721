//! What an installed `perfvisor` carries inside it.

use std::os::unix::fs::symlink;
use std::process::Command;

use perfvisor_tests::{Kernel, Scratch, Series, Vm, host, need, tool};

fn printed(arguments: &[&str]) -> String {
    Vm::new().args(arguments).run().success().stdout().into_owned()
}

#[test]
fn bash_completes_options_tools_and_values() {
    let (bash, scratch) = (need!(tool("bash")), Scratch::new());
    let script = scratch.write("completions", printed(&["completions", "bash"]));
    let complete = r#"source "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
        _perfvisor perfvisor "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}""#;
    for (line, expected) in
        [("--vpm", "--vpmu"), ("doct", "doctor"), ("cpuid ch", "check"), ("--accel so", "soft")]
    {
        let mut command = Command::new(&bash);
        command.args(["-c", complete]).arg(&script).arg("perfvisor").args(line.split(' '));
        assert_eq!(host(&mut command).success().stdout().trim(), expected);
    }
}

#[test]
fn the_manual_page_formats_cleanly_and_has_every_option() {
    let (groff, scratch) = (need!(tool("groff")), Scratch::new());
    let page = scratch.write("perfvisor.1", printed(&["man"]));
    let plain = ["-man", "-ww", "-Tascii", "-P-cbou"];
    let formatted = host(Command::new(groff).args(plain).arg(page));
    assert_eq!(formatted.success().stderr(), "");
    for tool in ["", "check-kernel", "cpuid show", "ctl"] {
        let help = printed(&Vec::from_iter(tool.split_whitespace().chain(["--help"])));
        let (text, heading) = (formatted.stdout(), format!("   perfvisor {tool}"));
        let from_heading = &text[text.find(heading.trim_end()).expect("it has a heading")..];
        let words = help.split(|c: char| !c.is_ascii_alphanumeric() && c != '-');
        let shared = |word: &&str| !tool.is_empty() && matches!(*word, "--help" | "--verbose");
        for option in words.filter(|word| word.starts_with("--") && !shared(word)) {
            assert!(from_heading.contains(option), "{option} of `perfvisor {tool}` is missing");
        }
    }
    formatted.stdout_has("perfvisor cpuid check").stdout_has("EXIT STATUS");
}

#[test]
#[ignore = "cargo xtask install-check runs it, on binaries whose source is gone"]
fn the_guests_and_the_drivers_source_are_inside() {
    let (kernel, scratch) = (need!(Kernel::find(Series::V6_12)), Scratch::new());
    Vm::new().args(["--vpmu", "lbr"]).dir(scratch.path()).run().success();

    // A cache with the kernel and no driver, which has to be built from the embedded source.
    let cache = Scratch::new();
    std::fs::create_dir(cache.join("perfvisor")).unwrap();
    symlink(kernel.root().parent().unwrap(), cache.join("perfvisor/kernels")).unwrap();
    let run = Vm::linux(&kernel)
        .args(["--vpmu", "lbr", "--device", "perfmon"])
        .env("XDG_CACHE_HOME", cache.path())
        .dir(scratch.path())
        .step("perf", "perf record -N -B -e cycles:u -c 10000 -b ls && perf script -F brstack")
        .step("vprof", "vprof perfmon stat -- true")
        .run();
    run.stderr_has("Building the devices' driver");
    run.step("perf").success().stdout_has("/0x");
    run.step("vprof").success();
}
