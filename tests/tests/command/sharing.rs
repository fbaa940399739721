//! A host process and the guest, at work in one share at the same time.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{fs, thread};

use perfvisor_tests::{Kernel, Output, Scratch, Series, Vm, host, need, perfvisor, shared, tool};

use crate::unprivileged::SOMEBODY;

const KINDS: [&str; 3] = ["flock", "posix", "ofd"];

/// What both sides start with. `turn NAME` lets the other side past its `await NAME`.
const PRELUDE: &str = r#"
    set -e
    turn() { : > "$1.turn"; }
    await() { until [ -e "$1" ]; do [ ! -e failed ]; sleep .02; done; }
    trap '[ $? = 0 ] || : > failed' EXIT
    taken() { "$@" 2>/dev/null && return 1; [ $? = 3 ]; }
    commit() { git -C repo commit -q --allow-empty -m "$1" 2>>git.errors && echo "$1" >> "git.$side"; }
    insert() {
        { echo .bail on; echo .timeout 60000
          for row in $(seq $2); do echo "insert into t values('$side', randomblob(200));"; echo .print ok; done
        } | sqlite3 "$1.db" >> "$1.$side" 2>> "$1.errors" || :
    }
"#;

const SET_UP: &str = r#"
    git init -q repo; git -C repo config user.name a; git -C repo config user.email a@b
    git -C repo config gc.auto 0; git -C repo config maintenance.auto false
    for mode in delete wal; do
        sqlite3 $mode.db "pragma journal_mode=$mode; create table t(side, blob); create index i on t(side)"
    done
    for file in flock posix ofd; do : > $file.count; : > $file.host; : > $file.guest; done
    printf a > map.host; printf a > map.guest
    echo old > same; touch -d 2020-01-01 same; ln -s old link
"#;

/// Each part of the host's work lasts until the guest has done its own. Only the commits stop sooner,
/// since a quicker git can always get in between.
const HOST: &str = r#"
    await cached.turn
    echo new > same; touch -d 2020-01-01 same; rm link; ln -s new link; : > absent
    turn changed
    for kind in flock posix ofd; do
        ./locks count $kind $kind.count 1000000000 $kind.turn > $kind.by-host
    done
    for n in $(seq 20); do [ -e git.turn ] || { commit "host $n" || :; sleep .1; }; done; await git.turn
    for mode in delete wal; do
        until [ -e $mode.turn ]; do [ ! -e failed ]; insert $mode 2; sleep .1; done
    done
    for kind in flock posix ofd map; do
        ./locks hold $kind $kind.host $kind.tried.turn
        await $kind.guest.held
        if [ $kind = map ]; then taken ./locks try flock map.guest; taken ./locks try posix map.guest
        else taken ./locks try $kind $kind.guest; fi
        turn $kind.seen
    done
    ./locks hold flock flock.host over.turn
"#;

const GUEST: &str = r#"
    exec 3< same
    cat same > /dev/null; readlink link > /dev/null; [ ! -e absent ]
    turn cached; await changed.turn
    echo $(cat <&3) $(cat same) $(readlink link) $(ls absent)
    for kind in flock posix ofd; do
        until [ -s $kind.count ]; do sleep .02; done
        ./locks count $kind $kind.count $((10 * $1)) never > $kind.by-guest; turn $kind
    done
    for n in $(seq $1); do until commit "guest $n"; do :; done; done; turn git
    for mode in delete wal; do for n in $(seq $1); do insert $mode 3; done; turn $mode; done
    for kind in flock posix ofd map; do
        await $kind.host.held
        taken ./locks try $kind $kind.host
        [ $kind = map ] || ./locks alarm $kind $kind.host
        turn $kind.tried
        ./locks hold $kind $kind.guest $kind.seen.turn
    done
    # A process that still waits for a lock must not keep the run from ending.
    until taken ./locks try flock flock.host; do sleep .02; done
    ./locks hold flock flock.host never & sleep .3
"#;

/// A folder with all that a user needs who cannot see our own files.
struct Workplace {
    scratch: Scratch,
    user: Option<u32>,
}

impl Workplace {
    fn new(kernel: &Kernel, user: Option<u32>) -> Self {
        let scratch = Scratch::new();
        scratch.compile("locks.c", &["-O1", "-static"]);
        let script = r#"
            mkdir -p home bin; cp "$0" bin/perfvisor
            kernels=home/.cache/perfvisor/kernels; mkdir -p $kernels
            if [ -z "$2" ]; then ln -s "$1" $kernels; exit; fi
            mkdir "$kernels/${1##*/}"; cp -r "$1/boot" "$kernels/${1##*/}"; chown -R "$2:$2" .
        "#;
        let owner = user.map(|user| user.to_string()).unwrap_or_default();
        let mut shell = Command::new("sh");
        shell.args(["-ec", script]).arg(perfvisor()).arg(kernel.root()).arg(owner);
        host(shell.current_dir(scratch.path())).success();
        Self { scratch, user }
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        let path = format!("{}:/usr/bin:/bin", self.scratch.join("bin").display());
        command.env_clear().env("PATH", path).env("HOME", self.scratch.join("home"));
        if let Some(user) = self.user {
            command.uid(user).gid(user);
        }
        command.current_dir(self.scratch.path());
        command
    }

    fn shell(&self, script: &str) -> Output {
        host(self.command("sh").args(["-ec", script]))
    }

    fn lines(&self, name: &str) -> Vec<String> {
        let text = fs::read_to_string(self.scratch.join(name)).unwrap_or_default();
        text.lines().map(|line| line.trim().to_owned()).collect()
    }

    /// The guest does `amount` commits, and ten times as many steps of each counter.
    fn work_at_once(&self, amount: usize) {
        self.shell(SET_UP).success();
        let [on_host, in_guest] = [("host", HOST), ("guest", GUEST)]
            .map(|(side, it)| format!("side={side}{PRELUDE}{it}"));
        let on_host = Vm::with_process(self.command("sh")).args(["-c", &on_host]).spawn();
        let guest = Vm::with_process(self.command("perfvisor"));
        let run = guest.command(["sh", "-c", &in_guest, "sh", &amount.to_string()]).run();
        self.scratch.write("over.turn", "");
        assert_eq!(run.success().stdout(), "new new new absent\n");
        on_host.wait().success();

        for kind in KINDS {
            let number = |name| self.lines(&format!("{kind}.{name}"))[0].parse::<usize>().unwrap();
            assert_eq!(number("by-guest"), 10 * amount);
            assert_eq!(number("count"), number("by-guest") + number("by-host"), "{kind}");
        }
        assert_eq!([self.scratch.read("map.host"), self.scratch.read("map.guest")], ["b", "b"]);

        let log = self.shell("git -C repo fsck --strict >&2; git -C repo log --format=%s");
        let mut found: Vec<_> = log.success().stdout().lines().map(str::to_owned).collect();
        let mut made = [self.lines("git.host"), self.lines("git.guest")].concat();
        found.sort();
        made.sort();
        assert_eq!(found, made);

        for mode in ["delete", "wal"] {
            let query = "select count(*) from t not indexed where side";
            let check = format!("{query} = 'host'; {query} = 'guest'; pragma integrity_check");
            let [by_host, by_guest] =
                ["host", "guest"].map(|side| self.lines(&format!("{mode}.{side}")).len());
            let found = self.shell(&format!("sqlite3 {mode}.db \"{check}\""));
            assert_eq!(found.success().stdout(), format!("{by_host}\n{by_guest}\nok\n"), "{mode}");
            let errors = self.lines(&format!("{mode}.errors"));
            assert!(by_guest > 0 && errors.iter().all(|line| line.contains("lock")), "{errors:?}");
        }
    }
}

/// Ourselves, and somebody else if we are root.
fn users() -> Vec<Option<u32>> {
    let other = rustix::process::geteuid().is_root().then_some(Some(SOMEBODY));
    [None].into_iter().chain(other).collect()
}

#[test]
fn a_host_and_a_guest_writer_lose_nothing() {
    let kernel = need!(Kernel::find(Series::V6_12));
    need!(tool("/usr/bin/git").and(tool("/usr/bin/sqlite3")));
    Workplace::new(&kernel, users().pop().flatten()).work_at_once(2);
}

/// This one cannot map a file that it reads past its cache, so it is served another way.
#[test]
fn nor_do_they_under_an_older_kernel() {
    let kernel = need!(Kernel::find(Series::V6_1));
    need!(tool("/usr/bin/git").and(tool("/usr/bin/sqlite3")));
    Workplace::new(&kernel, None).work_at_once(2);
}

#[test]
fn overwriting_a_running_program_ends_the_run_and_names_it() {
    let kernel = need!(Kernel::find(Series::V6_12));
    let scratch = Scratch::new();
    let program = scratch.join("program");
    fs::copy("/bin/sh", &program).unwrap();
    let script = "echo under way; while :; do ls -l program > /dev/null; sleep .1; done";
    let mut vm =
        Vm::linux(&kernel).dir(scratch.path()).command(["./program", "-c", script]).spawn();
    vm.wait_for("under way");
    fs::copy("/bin/ls", &program).unwrap();
    vm.wait().exits(125).stderr_has(&format!("{program:?} was overwritten on the host"));
}

#[test]
#[ignore = "repeats each case twenty times: run `cargo xtask sharing`"]
fn twenty_times_running_as_each_user() {
    let kernel = need!(Kernel::find(Series::V6_12));
    need!(tool("/usr/bin/git").and(tool("/usr/bin/sqlite3")));
    let cases = shared("cases").inspect_err(|missing| eprintln!("only our own cases: {missing}"));
    let rows = "g|600\nh|600\nok\n";
    let expected = [
        ("git-one-at-a-time.sh", "", "rc 0: guest2 host guest1 0"),
        ("cp-over-running.sh", "", "/p\" was overwritten on the host"),
        ("sqlite-two-writers.sh", "delete", rows),
        ("sqlite-two-writers.sh", "wal", rows),
    ];
    let run = |round, user| {
        let place = Workplace::new(&kernel, user);
        place.work_at_once(5);
        for (cases, (name, argument, right)) in
            cases.iter().flat_map(|it| expected.map(|e| (it, e)))
        {
            fs::copy(cases.join(name), place.scratch.join(name)).unwrap();
            // On a busy host, 1,200 transactions can outlast the scripts' own limit of a minute.
            let script = format!(
                "mkdir {name}.{argument}; cd {name}.{argument}
                 PV='perfvisor --timeout 500 --' bash ../{name} {argument} 2>&1"
            );
            place.shell(&script).stdout_has(right);
        }
        eprintln!("round {round}, user {user:?}: right");
    };
    // A round mostly waits for the disk and for the other side, so the users work side by side.
    thread::scope(|scope| {
        for user in users() {
            scope.spawn(move || (1..=20).for_each(|round| run(round, user)));
        }
    });
}
