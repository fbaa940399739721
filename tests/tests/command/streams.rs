//! Arguments, the environment, the standard streams, signals and the exit status.

use std::ffi::OsStr;
use std::io::{self, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::time::Duration;

use perfvisor_tests::{Kernel, Scratch, Series, Vm, need, perfvisor};
use rustix::process::Signal;

/// On 6.1, whose virtio drivers are modules beside the kernel.
#[test]
fn everything_passes_through_byte_for_byte() {
    let kernel = need!(Kernel::find(Series::V6_1));
    let scratch = Scratch::new();
    let mut input = vec![0; 1_500_000];
    fastrand::Rng::with_seed(1).fill(&mut input);
    let awkward = OsStr::from_bytes(b" 'a' \"b\"\n\r\x03\xFF$c=");

    // The background process holds both streams open, and must not keep the VM.
    let script = r#"
        echo '<0>a kernel message' > /dev/kmsg
        sleep 1000 &
        printf '%s|%s|%s|' "$1" "$2" "$AWKWARD"
        tee /dev/stderr
        exit 42
    "#;
    let run = Vm::linux(&kernel)
        .dir(scratch.path())
        .env("AWKWARD", awkward)
        .stdin(input.clone())
        .command(["sh", "-c", script, "sh", ""].map(OsStr::new).into_iter().chain([awkward]))
        .run();

    run.exits(42).console_has("a kernel message");
    let expected = [b"|", awkward.as_bytes(), b"|", awkward.as_bytes(), b"|", &input].concat();
    assert!(run.stdout_bytes() == expected, "{run}");
    assert!(run.stderr_bytes() == input, "{run}");
}

/// With the cached kernel, since none is named.
#[test]
fn a_pipeline_behaves_as_on_the_host() {
    need!(Kernel::find(Series::V6_12));
    let scratch = Scratch::new();
    // Output and errors stay in order when they are one pipe, and its end stops an endless writer.
    let guest = "for n in 1 2 3; do echo out $n; echo err $n >&2; done; exec yes";
    let mut pipeline = Command::new("sh");
    pipeline.args([
        "-c",
        r#"{ "$0" --timeout 500 -- sh -c "$1" 2>&1; echo $? > status; } | head -n 7"#,
    ]);
    pipeline.arg(perfvisor()).arg(guest);
    let run = Vm::with_process(pipeline).dir(scratch.path()).run();

    assert_eq!(run.success().stdout(), "out 1\nerr 1\nout 2\nerr 2\nout 3\nerr 3\ny\n");
    assert_eq!(scratch.read("status"), format!("{}\n", 128 + Signal::PIPE.as_raw()));
}

#[test]
fn redirected_files_stay_files() {
    let kernel = need!(Kernel::find(Series::V6_12));
    let scratch = Scratch::new();
    scratch.write("in", "host's\nguest's\nleft\n");
    let long = "0123456789\n".repeat(200_000);
    scratch.write("long", &long);
    let guest = r#"
        read -r line; echo "$line"
        echo error >&2
        echo reopened > /dev/stdout
        test -f /dev/stdin && test -f /dev/stdout && wc -c < /dev/stdin
        cat long
    "#;
    let host =
        r#"{ read -r _; echo before; "$0" --kernel "$1" -- sh -c "$2"; cat; } <in >out 2>&1"#;
    let mut shell = Command::new("sh");
    shell.args(["-c", host]).arg(perfvisor()).arg(kernel.image()).arg(guest);
    Vm::with_process(shell).dir(scratch.path()).run().success();

    let output = scratch.read("out");
    let expected = format!("before\nguest's\nerror\nreopened\n20\n{long}left\n");
    assert!(output == expected, "{output:.200}");
}

#[test]
fn sockets_stay_sockets() {
    let kernel = need!(Kernel::find(Series::V6_12));
    let scratch = Scratch::new();
    let (mut ours, theirs) = UnixStream::pair().unwrap();
    let mut vm = Command::new(perfvisor())
        .args(["--timeout", "500", "--kernel"])
        .arg(kernel.image())
        .args(["--", "sh", "-c", "test -S /dev/stdin && test -S /dev/stdout && tr a-z A-Z"])
        .current_dir(scratch.path())
        .stdin(OwnedFd::from(theirs.try_clone().unwrap()))
        .stdout(OwnedFd::from(theirs))
        .spawn()
        .unwrap();
    ours.write_all(b"hello").unwrap();
    ours.shutdown(Shutdown::Write).unwrap();
    assert_eq!(io::read_to_string(ours).unwrap(), "HELLO");
    assert!(vm.wait().unwrap().success());
}

#[test]
fn the_command_gets_the_first_signal_and_the_second_ends_the_vm() {
    let kernel = need!(Kernel::find(Series::V6_12));
    let scratch = Scratch::new();
    let script = "trap 'echo caught' INT; echo ready; while :; do sleep 1; done";
    let mut vm = Vm::linux(&kernel).dir(scratch.path()).shell(script).spawn();
    vm.wait_for("ready\n");
    vm.signal(Signal::INT);
    vm.wait_for("caught\n");
    // Two signals in quick succession count as one.
    std::thread::sleep(Duration::from_millis(500));
    vm.signal(Signal::INT);
    let run = vm.wait();
    assert_eq!(run.status().signal(), Some(Signal::INT.as_raw()), "{run}");
    assert_eq!(run.stdout(), "ready\ncaught\n");
}
