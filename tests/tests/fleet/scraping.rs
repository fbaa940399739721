//! Three VMs on one host, found and read by Prometheus, pprof and BOLT.

use std::fs::{self, File};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use perfvisor_tests::fleet::{Answer, eventually};
use perfvisor_tests::perf::{PerfData, Program};
use perfvisor_tests::{Kernel, Scratch, Series, Vm, need, tool, unpacked_tool};
use rustix::process::Signal;
use serde_json::Value;

use crate::{AWKWARD, run};

const PROMETHEUS_CONFIG: &str = "
scrape_configs:
  - job_name: perfvisor
    scrape_interval: 2s
    honor_labels: true
    file_sd_configs:
      - files: [targets/*.json]
";

/// The addresses in a discovery folder.
pub fn targets(folder: &Path) -> Vec<String> {
    let files = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let texts =
        files.filter(|path| path.extension().is_some_and(|end| end == "json")).flat_map(fs::read);
    let entries = texts.map(|text| serde_json::from_slice::<Value>(&text).unwrap());
    entries.map(|entry| entry[0]["targets"][0].as_str().unwrap().into()).collect()
}

fn get(address: &str, target: &str) -> Answer {
    let answer = Answer::get(TcpStream::connect(address).unwrap(), target);
    assert_eq!(answer.status, 200, "{}", answer.text());
    answer
}

struct Prometheus {
    process: Child,
    address: String,
}

impl Prometheus {
    fn start(program: &Path, scratch: &Scratch) -> Self {
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        let mut command = Command::new(program);
        command.arg("--config.file").arg(scratch.write("prometheus.yml", PROMETHEUS_CONFIG));
        command.args(["--storage.tsdb.path", "tsdb", "--web.listen-address", &address]);
        command.current_dir(scratch.path()).stdin(Stdio::null());
        command.stderr(File::create(scratch.join("prometheus.log")).unwrap());
        Self { process: command.spawn().unwrap(), address }
    }

    fn query(&mut self, metric: &str) -> Option<Vec<Value>> {
        assert!(self.process.try_wait().unwrap().is_none(), "see prometheus.log");
        let stream = TcpStream::connect(&self.address).ok()?;
        let answer = Answer::get(stream, &format!("/api/v1/query?query={metric}"));
        serde_json::from_slice::<Value>(&answer.body).ok()?["data"]["result"].as_array().cloned()
    }
}

impl Drop for Prometheus {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

#[test]
fn three_vms_are_scraped_and_their_branches_optimise_a_program() {
    let kernel = need!(Kernel::find(Series::V6_12));
    let [prometheus, promtool, pprof] = ["prometheus", "promtool", "pprof"].map(unpacked_tool);
    let (prometheus, promtool, pprof) = (need!(prometheus), need!(promtool), need!(pprof));
    let llvm = need!(tool("/usr/lib/llvm-19/bin/perf2bolt")).with_file_name("");
    let scratch = Scratch::new();
    fs::create_dir(scratch.join("targets")).unwrap();
    let flags = "-O2 -g -fno-pie -no-pie -fno-reorder-blocks-and-partition -Wl,--emit-relocs";
    let program = scratch.compile("branches.c", &flags.split(' ').collect::<Vec<_>>());

    let mut vms = ["a", "b", "c"].map(|name| {
        Vm::linux(&kernel)
            .dir(scratch.path())
            .args("--api 127.0.0.1:0 --discovery-dir targets --profile-hz 1000".split(' '))
            .args(["--label", &format!("vm={name}"), "--label", &format!("note={AWKWARD}")])
            .shell(
                "echo is-idle; until ls | grep -qx go; do sleep 2; done
                 echo is-busy; exec ./branches 1000000000",
            )
            .spawn()
    });
    let mut server = Prometheus::start(&prometheus, &scratch);
    vms.iter_mut().for_each(|vm| vm.wait_for("is-idle"));
    let addresses = targets(&scratch.join("targets"));
    assert_eq!(addresses.len(), 3);

    // An idle vCPU is not woken: 2 s at 1000 Hz yields only the samples of its own brief work.
    get(&addresses[0], "/debug/pprof/profile?seconds=2");
    let metrics = get(&addresses[0], "/metrics");
    assert!(metrics.metric("perfvisor_profile_samples_total") < 500.0, "{}", metrics.text());
    let page = File::open(scratch.write("metrics", &metrics.body)).unwrap();
    let lint = Command::new(promtool).args(["check", "metrics"]).stdin(page).output().unwrap();
    assert!(lint.status.success() && lint.stdout.is_empty() && lint.stderr.is_empty(), "{lint:?}");

    let series = eventually("Prometheus to scrape all three", || {
        server.query("perfvisor_engine_instructions_total").filter(|series| series.len() == 3)
    });
    let mut names: Vec<_> =
        series.iter().map(|one| one["metric"]["vm"].as_str().unwrap()).collect();
    names.sort_unstable();
    assert_eq!(names, ["a", "b", "c"]);
    assert!(series.iter().all(|one| one["metric"]["note"] == AWKWARD), "{series:?}");
    drop(server);

    scratch.write("go", "");
    vms.iter_mut().for_each(|vm| vm.wait_for("is-busy"));
    let profiles = std::thread::scope(|scope| {
        let fetch = |address| scope.spawn(move || get(address, "/debug/lbr/profile?seconds=3"));
        let clients: Vec<_> = addresses.iter().map(String::as_str).map(fetch).collect();
        let live = format!("-top http://{}/debug/pprof/profile?seconds=3", addresses[0]);
        run(&scratch, &pprof, &live).stdout_has("Type: cpu").stdout_has("execute");
        // A store makes a series of each set of labels, and has ours from the discovery entry.
        let keys = |query: &str| {
            let tags =
                format!("-tags http://{}/debug/pprof/profile?seconds=1{query}", addresses[1]);
            let tags = run(&scratch, &pprof, &tags).stdout().into_owned();
            let keys = tags.lines().filter_map(|line| line.trim().split_once(": Total"));
            keys.map(|(key, _)| key).collect::<Vec<_>>().join(" ")
        };
        assert_eq!(keys(""), "cgroup comm");
        assert_eq!(keys("&labels=all"), "address_space cgroup comm note pid ring vcpu vm");
        clients.into_iter().map(|client| client.join().unwrap()).collect::<Vec<_>>()
    });
    vms.iter().for_each(|vm| vm.signal(Signal::TERM));
    vms.into_iter().for_each(|vm| drop(vm.wait()));
    assert!(targets(&scratch.join("targets")).is_empty());

    for (index, profile) in profiles.iter().enumerate() {
        let data = PerfData::read(scratch.write(format!("{index}.data"), &profile.body)).unwrap();
        let checked = Program::load(&program).unwrap().check_branches(&data).unwrap();
        assert!(checked.runs > 500, "{checked:?}");
        run(
            &scratch,
            llvm.join("perf2bolt"),
            &format!("-p {index}.data -o {index}.fdata branches"),
        )
        .stdout_has("traces mismatching disassembled function contents: 0 ");
    }
    run(&scratch, "perf", "report -i 0.data --stdio").stdout_has("fibonacci");
    run(&scratch, llvm.join("merge-fdata"), "0.fdata 1.fdata 2.fdata -o all.fdata");
    let optimise = "branches -o bolted -data all.fdata -reorder-blocks=ext-tsp -split-functions";
    run(&scratch, llvm.join("llvm-bolt"), optimise).stdout_has("reordering modified layout of");
    let results = [program, scratch.join("bolted")].map(|program| run(&scratch, program, "100"));
    assert_eq!(results[0].stdout(), results[1].stdout());
    let autofdo = "--binary branches --perfdata 0.data --format text --output 0.prof";
    run(&scratch, llvm.join("llvm-profgen"), autofdo);
    assert!(scratch.read("0.prof").contains("execute:"));
}
