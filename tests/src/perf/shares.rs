//! Where a profile says that the time went.

use crate::{Output, Scratch};

/// Builds `stalls`. `./stalls shares MS` prints the share of its time that `stalled` has beside
/// `flowing`. `./stalls blocking MS` does equal work in `pieces`, which sleeps often, and in `whole`.
pub fn build_stalls(scratch: &Scratch) {
    scratch.compile("stalls.c", &["-O2", "-fno-omit-frame-pointer"]);
}

/// A script that records `./stalls blocking`, on user cycles, and prints each sample's function.
pub fn blocking_script(milliseconds: u32, period: u32) -> String {
    format!(
        "perf record -q -N -B --no-bpf-event -e cycles:u -c {period} -o blocking.data ./stalls blocking {milliseconds}
         perf script -i blocking.data -F ip,sym"
    )
}

/// Asserts that the result of [`blocking_script`] gives both functions the same share, within a tenth.
#[track_caller]
pub fn assert_blocking_is_fair(output: &Output) {
    let text = output.success().stdout();
    let samples = |name| text.lines().filter(|line| line.ends_with(name)).count();
    let (pieces, whole) = (samples(" pieces"), samples(" whole"));
    println!("blocking: {pieces} samples in pieces, {whole} in whole");
    assert!(whole > 300 && pieces.abs_diff(whole) * 10 <= whole, "{pieces} against {whole}");
}
