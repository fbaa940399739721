//! What the C library and `std` do by themselves must work in the narrowest role.

use std::env;
use std::hint::black_box;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Output};

use perfvisor_sandbox::{Action, Role, Settings, backtrace, enable, spawn};

const CHILD: &str = "SANDBOX_TEST_CHILD";

/// Runs the calling test again in a process of its own, where it does `work` in the sandbox.
fn in_child(work: fn()) -> Output {
    if env::var_os(CHILD).is_some() {
        enable(Settings { action: Action::Stop, clean_up: || (), status: 125 }).unwrap();
        work();
        std::process::exit(0);
    }
    let test = std::thread::current().name().unwrap().to_owned();
    let mut child = Command::new(env::current_exe().unwrap());
    child.args(["--exact", "--nocapture", &test]).env(CHILD, "1").env("RUST_BACKTRACE", "1");
    child.env("RUST_LIB_BACKTRACE", "0").current_dir(env::temp_dir()).output().unwrap()
}

fn stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into_owned()
}

#[test]
fn a_panic_has_its_backtrace() {
    #[inline(never)]
    fn function_with_a_bug() {
        panic!("the bug");
    }
    let output = in_child(|| {
        std::panic::set_hook(Box::new(|_| eprintln!("{}", backtrace().unwrap())));
        drop(spawn(Role::Compute, "it", function_with_a_bug).unwrap().join());
    });
    assert!(output.status.success(), "{output:?}");
    assert!(stderr(&output).contains("::function_with_a_bug\n"), "{}", stderr(&output));
}

#[test]
fn malloc_adds_and_trims_arenas() {
    let output = in_child(|| {
        let churn = || drop(black_box((0..2000).map(|_| vec![1u8; 4000]).collect::<Vec<_>>()));
        let threads: Vec<_> = (0..32).map(|_| spawn(Role::Compute, "it", churn).unwrap()).collect();
        threads.into_iter().for_each(|thread| thread.join().unwrap());
    });
    assert!(output.status.success(), "{output:?}");
}

#[test]
fn a_stack_overflow_is_reported_as_one() {
    #[allow(unconditional_recursion)]
    fn recurse() -> u8 {
        black_box([recurse(); 1000])[0]
    }
    let output = in_child(|| {
        let no_core = rustix::process::Rlimit { current: Some(0), maximum: Some(0) };
        rustix::process::setrlimit(rustix::process::Resource::Core, no_core).unwrap();
        drop(spawn(Role::Compute, "it", recurse).unwrap().join());
    });
    assert_eq!(output.status.signal(), Some(libc::SIGABRT), "{output:?}");
    assert!(stderr(&output).contains("has overflowed its stack"), "{output:?}");
}

#[test]
fn a_thread_starts_only_its_own_kind() {
    let output = in_child(|| {
        std::panic::set_hook(Box::new(|panic| eprintln!("{panic}")));
        let parent = || {
            spawn(Role::Api, "child", || eprintln!("same")).unwrap().join().unwrap();
            drop(spawn(Role::FileServer, "child", || ()));
        };
        assert!(spawn(Role::Api, "parent", parent).unwrap().join().is_err());
    });
    assert!(output.status.success(), "{output:?}");
    assert!(stderr(&output).starts_with("same\n"), "{output:?}");
    assert!(stderr(&output).contains("cannot start FileServer"), "{output:?}");
}
