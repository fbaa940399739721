//! Starts a zygote: the script that confines it, and the process that runs that.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use anyhow::{Context, Result};
use libc::{SIGALRM, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};
use rustix::fs::{MemfdFlags, memfd_create};

use super::layout::{Region, SIGNAL_STACK};
use super::script::{Call, Script, signal_bit};
use super::{KICK, filter, program};

const NAME: &str = "perfvisor-stub";
/// The signals that end a stretch of guest code. All others stay blocked.
const CAUGHT: [i32; 8] = [SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP, SIGSYS, SIGALRM, KICK];

/// The signals that are blocked while guest code runs.
pub fn blocked() -> u64 {
    !CAUGHT.into_iter().map(signal_bit).sum::<u64>()
}

/// What a zygote does first. It ends with a forbidden call, and so in the signal handler.
pub fn first_script(region: Region, secret: u32) -> Script {
    const SOCKET: u64 = 0;
    const LISTENER: u64 = 3;
    const SA_RESTORER: i32 = 0x0400_0000;
    let mut script = Script::new(region);
    let prctl = |script: &mut Script, option: i32, value| {
        script.call(libc::SYS_prctl, &[option as u64, value]);
    };
    let name = script.place(format!("{NAME}\0").as_bytes());
    prctl(&mut script, libc::PR_SET_NAME, name);
    prctl(&mut script, libc::PR_SET_DUMPABLE, 0);
    prctl(&mut script, libc::PR_SET_NO_NEW_PRIVS, 1);
    script.call(libc::SYS_close_range, &[LISTENER, u32::MAX.into()]);
    // The kernel's stack for it and its vDSO go, since the guest may want those addresses.
    script.calls.extend(region.surroundings().map(Call::unmap));
    script.calls.push(Call::map_own(region, 0, SIGNAL_STACK, libc::PROT_READ | libc::PROT_WRITE));

    let size = SIGNAL_STACK.end - SIGNAL_STACK.start;
    let stack = script.place(&[region.at(SIGNAL_STACK.start), 0, size]);
    script.call(libc::SYS_sigaltstack, &[stack]);
    let flags = (libc::SA_SIGINFO | libc::SA_ONSTACK | SA_RESTORER) as u64;
    let action = script.place(&[program::handler(region), flags, 0, u64::MAX]);
    for signal in CAUGHT {
        script.call(libc::SYS_rt_sigaction, &[signal as u64, action, 0, 8]);
    }
    // An ignored SIGCHLD is inherited, and would leave nothing to wait for.
    let default = script.place(&[0u64; 4]);
    script.call(libc::SYS_rt_sigaction, &[libc::SIGCHLD as u64, default, 0, 8]);
    let mask = script.place(&!signal_bit(SIGSYS));
    script.call(libc::SYS_rt_sigprocmask, &[libc::SIG_SETMASK as u64, mask, 0, 8]);

    let install = |script: &mut Script, filter: &[u64], flags: u64, expected| {
        let instructions = script.place(filter);
        let program = script.place(&[filter.len() as u64, instructions]);
        let arguments = [libc::SECCOMP_SET_MODE_FILTER.into(), flags, program];
        script.calls.push(Call::new(libc::SYS_seccomp, &arguments).expecting(expected));
    };
    install(&mut script, &filter::reporting(), libc::SECCOMP_FILTER_FLAG_NEW_LISTENER, LISTENER);
    let rights = libc::SOL_SOCKET as u64 | (libc::SCM_RIGHTS as u64) << 32;
    let (byte, control) = (script.place(&[name, 1]), script.place(&[20, rights, LISTENER]));
    let message = script.place(&[0, 0, byte, 1, control, 24, 0]);
    script.calls.push(Call::new(libc::SYS_sendmsg, &[SOCKET, message]).expecting(1));
    script.call(libc::SYS_close, &[LISTENER]);
    script.call(libc::SYS_close, &[SOCKET]);
    install(&mut script, &filter::confining(secret), 0, 0);
    script.call(libc::SYS_getpid, &[]);
    script
}

/// Starts the process, whose first script is in `mailbox`. It sends its listener on the socket.
pub fn spawn(region: Region, ram: &File, mailbox: &File) -> Result<(Child, UnixStream)> {
    let flags = MemfdFlags::CLOEXEC;
    // Kernels before 6.3 do not know the flag, and make every memfd executable.
    let file = memfd_create(NAME, flags | MemfdFlags::EXEC).or_else(|_| memfd_create(NAME, flags));
    let mut file = File::from(file.context("cannot create a memfd")?);
    file.write_all(&program::executable(region)).context("cannot write the stub's program")?;
    let path = |file: &File| format!("/proc/self/fd/{}", file.as_raw_fd());
    // Some kernels run no file that is open for writing.
    let program = File::open(path(&file)).context("cannot open a memfd through /proc")?;
    drop(file);

    let (ours, theirs) = UnixStream::pair().context("cannot create a socket pair")?;
    let mut command = Command::new(path(&program));
    command.arg0(NAME).env_clear().current_dir("/").process_group(0);
    command.stdin(OwnedFd::from(theirs)).stdout(ram.try_clone()?).stderr(mailbox.try_clone()?);
    Ok((command.spawn().context("this host does not run a program from a memfd")?, ours))
}
