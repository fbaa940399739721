//! `--net`, on a tap in a namespace of the test's own.

use std::io;
use std::net::TcpListener;
use std::thread;

use perfvisor_tests::{Kernel, Namespace, Scratch, Series, Vm, need};

use crate::noise;

#[test]
fn a_command_talks_to_the_host_and_outlives_its_tap() {
    let (kernel, scratch) = (need!(Kernel::find(Series::V6_1)), Scratch::new());
    scratch.write("sent", noise(8 << 20));
    need!(Namespace::run(|namespace| {
        let listener = TcpListener::bind((Namespace::HOST, 7)).unwrap();
        thread::spawn(move || {
            let (stream, _) = listener.accept()?;
            io::copy(&mut &stream, &mut &stream)
        });
        let script = format!(
            "ip address add 192.0.2.2/24 dev eth0; ip link set eth0 up
             cat /sys/class/net/eth0/address
             exec 3<> /dev/tcp/{}/7
             cat sent >&3 & head -c 8M <&3 | cmp - sent
             cat /sys/class/net/eth0/statistics/[rt]x_packets
             echo echoed
             until [ -e gone ]; do sleep 0.1; done",
            Namespace::HOST
        );
        let mut vm = Vm::linux(&kernel)
            .args(["--net", "tap=tap0,mac=02:12:34:56:78:9A"])
            .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
            .dir(scratch.path())
            .command(["bash", "-ec", &script])
            .spawn();
        vm.wait_for("echoed");
        Vm::new().args(["--net", "tap=tap0"]).run().exits(125).stderr_has("it is in use");
        namespace.ip("link delete tap0");
        vm.wait_for("its tap is gone");
        scratch.write("gone", "");

        let run = vm.wait();
        let stdout = run.success().stdout_has("02:12:34:56:78:9a\n").stdout();
        // Without segmentation offload, the data alone would take more frames than this each way.
        let frames: Vec<u32> = stdout.lines().filter_map(|line| line.parse().ok()).collect();
        assert!(frames.len() == 2 && frames.iter().all(|&it| it < (8 << 20) / 1500), "{run}");
    }));
}

#[test]
fn what_is_not_a_free_tap_is_refused() {
    need!(Namespace::run(|namespace| {
        namespace.ip("tuntap add tun0 mode tun");
        let cases: [(&[&str], &str); 4] = [
            (&["--net", "tap=absent"], "ip tuntap add absent mode tap"),
            (&["--net", "tap=lo"], "not a tap"),
            (&["--net", "tap=tun0"], "not a tap"),
            (&["--net", "tap=tap0", "--net", "tap=tap0"], "it is in use"),
        ];
        for (arguments, hint) in cases {
            Vm::new().args(arguments).run().exits(125).stderr_has(hint);
        }
        Vm::new().args(["--net", "tap=tap0"]).run().success();
    }));
}
