//! A user who is not root records a profile, with a kernel and modules of their own.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use perfvisor_tests::{Kernel, Scratch, Series, Vm, host, need, perfvisor, tool};

/// Anybody but root, for when root runs the tests.
pub const SOMEBODY: u32 = 54321;

#[test]
fn an_ordinary_user_records_a_profile_that_the_host_can_read() {
    let kernel = need!(Kernel::find(Series::V6_1));
    let perf = need!(tool("perf"));
    need!(tool("xz"));
    need!(tool("zstd"));
    let scratch = Scratch::new();
    let program = scratch.compile("spin.c", &["-O1"]);

    // Root's files may be out of the user's reach. The modules are compressed in every known way.
    let set_up = r#"
        cp "$0" perfvisor; cp "$1" vmlinuz; mkdir modules
        cd "$2/kernel"
        cp drivers/virtio/*.ko drivers/char/virtio_console.ko fs/fuse/*.ko "$OLDPWD/modules"
        cd "$OLDPWD/modules"
        xz -0 --check=crc32 virtio_pci*.ko; zstd -q --rm fuse.ko; gzip virtiofs.ko
    "#;
    let mut shell = Command::new("sh");
    shell.args(["-ec", set_up]).arg(perfvisor()).arg(kernel.image()).arg(kernel.modules());
    host(shell.current_dir(scratch.path())).success();

    let mut user = rustix::process::geteuid().as_raw();
    // Given a pipe for a stream, perf would use it in place of perf.data.
    let mut process = Command::new("sh");
    process.args(["-c", r#"exec ./perfvisor "$@" > log"#, "sh"]);
    if user == 0 {
        user = SOMEBODY;
        host(Command::new("chown").args(["-R", &format!("{user}:{user}")]).arg(scratch.path()))
            .success();
        process.uid(user).gid(user).env("PATH", "/usr/bin:/bin");
    }
    let script = "set -e
        perf record --quiet -e cycles:u -c 100003 -j any,u ./spin
        stat -c '%u:%g' perf.data . spin
        perf evlist";
    let run = Vm::with_process(process)
        .args(["--vpmu", "lbr", "--kernel", "vmlinuz", "--modules", "modules"])
        .dir(scratch.path())
        .shell(script)
        .run();

    // perf refuses to read a file that belongs to somebody else.
    run.success();
    assert_eq!(scratch.read("log"), "0:0\n0:0\n0:0\ncycles:u\n");
    assert_eq!(fs::metadata(scratch.join("perf.data")).unwrap().uid(), user);
    let mut report = Command::new(perf);
    report.args(["script", "--force", "-F", "ip,sym,dso"]).current_dir(scratch.path());
    host(&mut report).success().stdout_has(&format!("spin ({})", program.display()));
}
