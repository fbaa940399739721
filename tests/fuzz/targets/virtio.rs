//! The virtio transport, and the disk, the network, the console and the entropy device.

#![no_main]

use devices::fuzz::{block, console, entropy, net, virtio_transport};
use perfvisor_fuzz::{one_of, random_seeds, target};

fn fuzz(input: &[u8]) {
    #[allow(unsafe_code, reason = "Rust's own `main` would do this, and libFuzzer's does not")]
    // SAFETY: ignoring a signal installs no handler.
    unsafe {
        libc::signal(libc::SIGPIPE, libc::SIG_IGN)
    };
    one_of(
        input,
        &[
            virtio_transport,
            |it| _ = block(it),
            |it| _ = net(it),
            |it| _ = console(it),
            |it| _ = entropy(it),
        ],
    );
}

target!(random_seeds(2048), fuzz);
