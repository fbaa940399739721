//! A command on a terminal.

use std::process::Command;

use perfvisor_tests::{Kernel, Scratch, Series, Terminal, need, perfvisor, tool};

#[test]
fn a_terminal_works_and_is_restored_after_ctrl_c() {
    let kernel = need!(Kernel::find(Series::V6_12));
    let setsid = need!(tool("setsid"));
    let scratch = Scratch::new();
    let mut terminal = Terminal::open();
    terminal.resize(30, 100);
    let before = terminal.settings();

    let script = r#"
        test -t 0 && test -t 1 && test -t 2 && echo "size $(stty size)"
        read -r line < /dev/tty; echo "got [$line]"
        while [ "$(stty size)" = "30 100" ]; do sleep 0.1; done; echo "size $(stty size)"
        exec cat
    "#;
    let mut command = Command::new(setsid);
    command
        .arg("--ctty")
        .arg(perfvisor())
        .args(["--timeout", "500", "--kernel"])
        .arg(kernel.image())
        .args(["--", "sh", "-c", script])
        .current_dir(scratch.path());
    let mut vm = terminal.spawn(&mut command);

    terminal.expect("size 30 100\r\n");
    assert_ne!(terminal.settings(), before);
    terminal.type_in("hellp\x7Fo\r");
    terminal.expect("got [hello]\r\n");
    terminal.resize(40, 120);
    terminal.expect("size 40 120\r\n");
    terminal.type_in("\x03");

    assert_eq!(vm.wait().unwrap().code(), Some(130), "{:?}", terminal.screen());
    assert_eq!(terminal.settings(), before);
}
