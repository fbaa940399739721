//! Other people's tools and test suites, in a guest under the default accelerator.

mod suites;

use perfvisor_tests::{Kernel, Scratch, Series, Vm, need, tool};

#[test]
fn rr_papi_bpf_and_watchpoints_work() {
    let kernel = need!(Kernel::find(Series::V6_12));
    let _ = (need!(tool("rr")), need!(tool("/usr/include/papi.h")));
    let scratch = Scratch::new();
    scratch.compile("replayed.c", &["-O1", "-pthread"]);
    scratch.compile("papi_counts.c", &["-O1", "-lpapi"]);
    scratch.compile("branch_snapshot.c", &["-O1"]);
    scratch.compile("watched.c", &["-O1"]);
    let run = Vm::linux(&kernel)
        .args(["--vpmu", "lbr"])
        .dir(scratch.path())
        .step("snapshot", "./branch_snapshot")
        .step("record", "rr record -A 'Intel Icelake' -o /tmp/trace ./replayed")
        .step("replay", "rr replay -A 'Intel Icelake' -a /tmp/trace")
        .step("papi", "LIBPFM_FORCE_PMU=icx ./papi_counts")
        .step("watch", "./watched")
        .run();

    let recorded = run.step("record");
    recorded.success().stdout_has("mixed");
    assert_eq!(run.step("replay").success().stdout(), recorded.stdout());
    assert_eq!(run.step("papi").success().stdout(), "400000 200000 100000\n");
    assert_eq!(run.step("snapshot").success().stdout(), "100 of 100 whole\n");
    run.step("watch").success();
}
