//! Which system calls each kind of thread may make.
//!
//! The C library, `std` and `rustix` pick among equivalent calls by their version and the kernel's,
//! so a group lists all of the equivalents, and not only those that one host shows.

use libc::{
    CLONE_THREAD, MAP_SHARED, O_ACCMODE, O_CLOEXEC, O_CREAT, O_RDONLY, O_TRUNC, PROT_EXEC,
    PROT_READ, STDIN_FILENO,
};
use syscalls::Sysno::{self, *};

use crate::filter::Rule;

/// What a thread is for, which settles the system calls that it may make.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The main thread, once the guest runs: it waits for the end, and cleans up.
    Main,
    /// The same, in a run that has profiles to write or an API to close.
    MainWithFiles,
    /// A vCPU, or a pool of them, in the engine.
    EngineVcpu,
    /// A vCPU that moves between KVM and the engine.
    KvmVcpu,
    /// A vCPU whose ring 3 runs in stubs.
    ProcessVcpu,
    /// Works on memory alone, and writes to descriptors that it was given.
    Compute,
    /// Moves bytes to and from descriptors that it was given: the keyboard, or a virtio device.
    Stream,
    /// Serves a disk image that it was given.
    Disk,
    /// Serves a tap that it was given.
    Network,
    /// Serves the host's files to a guest.
    FileServer,
    /// Talks to the guest's init, and carries the command's streams, connections and samples.
    Command,
    /// Collects samples, and reads symbols.
    Profiler,
    /// Accepts and serves the API's clients.
    Api,
    /// Accepts and serves a debugger.
    Debugger,
}

impl Role {
    pub(crate) fn allowed(self) -> Vec<Rule> {
        let own = match self {
            Self::Main => vec![event_loop()],
            Self::MainWithFiles => vec![event_loop(), symbols(), replace_files()],
            Self::EngineVcpu => vec![engine()],
            Self::KvmVcpu => vec![engine(), kvm()],
            Self::ProcessVcpu => vec![engine(), stubs()],
            Self::Compute => vec![],
            Self::Stream => vec![streams()],
            Self::Disk => vec![streams(), disk()],
            Self::Network => vec![streams(), ioctls(&[libc::TUNSETOFFLOAD])],
            Self::FileServer => vec![streams(), file_server()],
            Self::Command => vec![streams(), threads(), command(), connections(), ports()],
            Self::Profiler => vec![symbols()],
            Self::Api => vec![
                streams(),
                threads(),
                server(),
                symbols(),
                scratch_files(),
                save(),
                connections(),
            ],
            Self::Debugger => vec![streams(), server(), debugger()],
        };
        [memory(), waiting(), signals(), ending(), own.concat()].concat()
    }

    /// The calls that fail with ENOSYS, since libraries try them and can do without.
    pub(crate) fn refused(self) -> Vec<Rule> {
        // A filter cannot see the flags of `clone3`. The C library falls back on `clone`.
        let mut rules = any(&[clone3]);
        if !self.allowed().iter().any(|rule| rule.call == openat) {
            // `malloc` looks in /proc and /sys when it adds or trims an arena.
            let flags = O_RDONLY | O_CLOEXEC;
            rules.extend([Rule::new(openat).with(2, flags), Rule::new(open).with(1, flags)]);
        }
        rules
    }
}

fn any(calls: &[Sysno]) -> Vec<Rule> {
    calls.iter().copied().map(Rule::new).collect()
}

/// The call, where an argument is one of `values`.
fn one_of(call: Sysno, argument: u8, values: &[i32]) -> Vec<Rule> {
    values.iter().map(|&value| Rule::new(call).with(argument, value)).collect()
}

fn ioctls(requests: &[libc::Ioctl]) -> Vec<Rule> {
    requests.iter().map(|&request| Rule::new(ioctl).with(1, request as i32)).collect()
}

/// For every thread: memory that cannot be executed.
fn memory() -> Vec<Rule> {
    use libc::{MADV_DONTNEED, MADV_FREE, MADV_HUGEPAGE, MADV_NOHUGEPAGE};
    const MADV_COLLAPSE: i32 = 25;
    let advice = [MADV_DONTNEED, MADV_FREE, MADV_HUGEPAGE, MADV_NOHUGEPAGE, MADV_COLLAPSE];
    [
        any(&[brk, mremap, munmap]),
        [mmap, mprotect].map(|call| Rule::new(call).with_bits(2, PROT_EXEC, 0)).into(),
        one_of(madvise, 2, &advice),
        // `malloc` counts the processors, and may name its arenas. Hash maps want a seed.
        any(&[sched_getaffinity, getrandom]),
        one_of(prctl, 0, &[libc::PR_SET_VMA]),
    ]
    .concat()
}

/// For every thread: locks, sleep, and the clocks where the vDSO cannot read them.
fn waiting() -> Vec<Rule> {
    let clocks = any(&[clock_gettime, gettimeofday, time]);
    [any(&[futex, sched_yield, nanosleep, clock_nanosleep, restart_syscall]), clocks].concat()
}

/// For every thread: kicking a vCPU, `abort`, and running the handler of any signal.
fn signals() -> Vec<Rule> {
    let mut rules = any(&[getpid, gettid, rt_sigprocmask, rt_sigreturn, sigaltstack]);
    rules.extend([
        Rule::new(tgkill).with(0, std::process::id().cast_signed()),
        // This kicks a stub. A process that has not asked for it ignores it.
        Rule::new(tgkill).with(2, libc::SIGURG),
        Rule::new(rt_sigaction).without(0, libc::SIGSYS),
        // A handler wakes the main thread through a socket. With no address, this is `write`.
        Rule::new(sendto).with_null(4),
    ]);
    rules
}

/// For every thread: messages, dropping what it owns, and ending the process as a panic does.
fn ending() -> Vec<Rule> {
    let restore_terminal = [libc::TCSETS, libc::TCSETS2]
        .map(|request| Rule::new(ioctl).with(0, STDIN_FILENO).with(1, request as i32));
    [
        any(&[write, writev, close, exit, exit_group]),
        // With debug assertions, `std` checks a descriptor before it closes it.
        one_of(fcntl, 1, &[libc::F_GETFD]),
        one_of(prctl, 0, &[libc::PR_GET_NAME]),
        restore_terminal.into(),
    ]
    .concat()
}

/// Starting threads, which inherit the filter, but not processes.
fn threads() -> Vec<Rule> {
    const MADV_GUARD_INSTALL: i32 = 102;
    [
        vec![Rule::new(clone).with_bits(0, CLONE_THREAD, CLONE_THREAD)],
        any(&[rseq, set_robust_list]),
        one_of(madvise, 2, &[MADV_GUARD_INSTALL]),
        one_of(prctl, 0, &[libc::PR_SET_NAME]),
    ]
    .concat()
}

fn event_loop() -> Vec<Rule> {
    any(&[epoll_wait, epoll_pwait, epoll_ctl, read, recvfrom, shutdown])
}

fn streams() -> Vec<Rule> {
    any(&[read, readv, recvfrom, poll, ppoll])
}

/// Generated code lives in a memfd. Its executable mapping cannot be written.
fn engine() -> Vec<Rule> {
    let mut rules = any(&[memfd_create, ftruncate]);
    rules.extend([
        Rule::new(mmap).with(2, PROT_READ | PROT_EXEC).with_bits(3, MAP_SHARED, MAP_SHARED),
        Rule::new(madvise).with(2, libc::MADV_REMOVE),
        Rule::new(prctl).with(0, libc::PR_SET_TIMERSLACK),
    ]);
    rules
}

/// Making a vCPU, running it, moving its state and kicking it. Nothing here changes the VM's memory.
fn kvm() -> Vec<Rule> {
    // A request's type and number. The bits above them give the size of its argument.
    const REQUESTS: [i32; 15] = [
        0xAE41, // KVM_CREATE_VCPU
        0xAE80, // KVM_RUN
        0xAE83, // KVM_GET_SREGS
        0xAE84, // KVM_SET_SREGS
        0xAE88, // KVM_GET_MSRS
        0xAE89, // KVM_SET_MSRS
        0xAE8B, // KVM_SET_SIGNAL_MASK
        0xAE90, // KVM_SET_CPUID2
        0xAEA1, // KVM_GET_DEBUGREGS
        0xAEA2, // KVM_SET_DEBUGREGS
        0xAEA4, // KVM_GET_XSAVE
        0xAEA5, // KVM_SET_XSAVE
        0xAEA6, // KVM_GET_XCRS
        0xAEA7, // KVM_SET_XCRS
        0xAEE1, // KVM_SET_DEVICE_ATTR
    ];
    let requests = REQUESTS.map(|request| Rule::new(ioctl).with_bits(1, 0xFFFF, request));
    [requests.into(), any(&[timer_create, timer_settime, timer_delete, rt_sigtimedwait])].concat()
}

/// Hearing from stubs and answering them. The zygote makes the processes, under a filter of its own.
fn stubs() -> Vec<Rule> {
    const NOTIF_RECV: i32 = 0x2100;
    const NOTIF_SEND: i32 = 0x2101;
    let requests = [NOTIF_RECV, NOTIF_SEND].map(|it| Rule::new(ioctl).with_bits(1, 0xFFFF, it));
    [requests.into(), any(&[poll, ppoll, wait4])].concat()
}

fn disk() -> Vec<Rule> {
    any(&[pread64, pwrite64, fdatasync])
}

/// A snapshot flushes each disk.
fn save() -> Vec<Rule> {
    any(&[fdatasync])
}

fn file_status() -> Vec<Rule> {
    any(&[stat, lstat, fstat, newfstatat, statx])
}

/// The server itself decides which files a guest may touch; a filter cannot see paths.
fn file_server() -> Vec<Rule> {
    const F_SETSIG: i32 = 10;
    let nodes = [libc::S_IFREG, libc::S_IFIFO, libc::S_IFSOCK]
        .map(|kind| Rule::new(mknodat).with_bits(2, libc::S_IFMT as i32, kind as i32));
    [
        file_status(),
        any(&[openat, getdents64, readlink, readlinkat, fstatfs]),
        any(&[pread64, pwrite64, pwritev2, lseek, ftruncate, fallocate, fsync, fdatasync]),
        any(&[mkdirat, symlinkat, linkat, unlinkat, renameat, renameat2, fchmodat, utimensat]),
        nodes.into(),
        any(&[getxattr, listxattr, setxattr, removexattr, copy_file_range, sendfile]),
        any(&[faccessat, faccessat2, flock, timerfd_settime]),
        one_of(fcntl, 1, &[libc::F_OFD_GETLK, libc::F_OFD_SETLK, libc::F_SETLEASE]),
        vec![Rule::new(fcntl).with(1, F_SETSIG).with(2, libc::SIGURG)],
    ]
    .concat()
}

/// The terminal's modes and size, SIGWINCH, where standard input stands, and a recording's file.
fn command() -> Vec<Rule> {
    [
        ioctls(&[libc::TCGETS, libc::TCGETS2, libc::TIOCGWINSZ, libc::TIOCGPGRP]),
        any(&[fstat, getpgrp, getpgid, pwrite64]),
        one_of(lseek, 0, &[STDIN_FILENO]),
        one_of(socketpair, 0, &[libc::AF_UNIX]),
    ]
    .concat()
}

/// Carrying a socket that is connected already.
fn connections() -> Vec<Rule> {
    let options = [(libc::IPPROTO_TCP, libc::TCP_NODELAY), (libc::SOL_SOCKET, libc::SO_LINGER)];
    let options = options.map(|(level, name)| Rule::new(setsockopt).with(1, level).with(2, name));
    [options.into(), any(&[shutdown])].concat()
}

/// Getting sockets from a listener of `--publish`, and from the process that serves `--forward`.
fn ports() -> Vec<Rule> {
    let error = Rule::new(getsockopt).with(1, libc::SOL_SOCKET).with(2, libc::SO_ERROR);
    [vec![error], any(&[accept4, recvmsg])].concat()
}

/// Reading the host's programs, copying their symbols to memfds, and spooling samples.
fn symbols() -> Vec<Rule> {
    let changes = O_ACCMODE | O_CREAT | O_TRUNC;
    [
        vec![
            Rule::new(open).with_bits(1, changes, O_RDONLY),
            Rule::new(openat).with_bits(2, changes, O_RDONLY),
        ],
        file_status(),
        any(&[read, pread64, lseek, getdents64, readlink, readlinkat, getcwd, uname]),
        any(&[memfd_create, ftruncate, pwrite64]),
        one_of(fcntl, 1, &[libc::F_DUPFD_CLOEXEC]),
    ]
    .concat()
}

/// A file with no name. Where the file system has no O_TMPFILE, it is made and then removed.
fn scratch_files() -> Vec<Rule> {
    any(&[open, openat, unlink, unlinkat])
}

/// Writing a new file, and renaming it over an old one.
fn replace_files() -> Vec<Rule> {
    [scratch_files(), any(&[fsync, fdatasync, linkat, renameat, renameat2])].concat()
}

/// Taking clients from a socket that already listens, and finding them in the table of TCP sockets.
fn server() -> Vec<Rule> {
    [any(&[accept4, shutdown, getsockname, getpeername, lseek]), ioctls(&[libc::FIONBIO])].concat()
}

/// Answering a client promptly.
fn debugger() -> Vec<Rule> {
    vec![Rule::new(setsockopt).with(1, libc::IPPROTO_TCP).with(2, libc::TCP_NODELAY)]
}
