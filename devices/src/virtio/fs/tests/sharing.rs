//! A share in which the host is at work too.

use std::os::fd::OwnedFd;

use libc::{F_RDLCK, F_UNLCK, F_WRLCK};
use rustix::fs::FlockOperation;

use super::*;
use crate::virtio::fs::host;

impl Client {
    fn open_on_host(&self) -> OwnedFd {
        fs::File::options().read(true).write(true).open(self.host("work/file")).unwrap().into()
    }

    fn handles<const N: usize>(&mut self, flags: [OFlags; N]) -> [u64; N] {
        let file = self.node("work/file");
        flags.map(|flags| self.open(file, flags).unwrap())
    }

    /// What the kernel is told when a process calls `read`.
    fn mtime_before_read(&mut self, node: u64, fh: u64) -> u32 {
        let request = GetattrIn { getattr_flags: FUSE_GETATTR_FH, dummy: 0, fh };
        parse::<AttrOut>(self.call(FUSE_GETATTR, node, &[request.as_bytes()]).unwrap())
            .attr
            .mtimensec
    }
}

fn lock_on_host(file: &OwnedFd, kind: i32, (start, end): (u64, u64)) -> Result<()> {
    host::set_lock(file, FileLock { start, end, kind, pid: 0 })
}

/// What a host process finds in each of the first bytes: `r` or `w` for a lock, or `-`.
fn seen_from_host(file: &OwnedFd) -> String {
    let probe = |start| FileLock { start, end: start, kind: F_WRLCK, pid: 0 };
    let letter = |byte| match host::holder(file, probe(byte)).unwrap() {
        Some(held) if held.kind == F_WRLCK => 'w',
        Some(_) => 'r',
        None => '-',
    };
    (0..8).map(letter).collect()
}

#[test]
fn random_locks_behave_as_the_hosts_own_and_show_there() {
    let mut client = Client::new();
    let (observer, handles) = (client.open_on_host(), client.handles([OFlags::RDWR; 3]));
    let open = || fs::File::options().read(true).write(true).open(client.host("other/file"));
    let [reference_observer, references @ ..] = [(); 4].map(|()| OwnedFd::from(open().unwrap()));
    let mut rng = fastrand::Rng::with_seed(14);
    for _ in 0..3000 {
        let (owner, kind, start) = (rng.usize(..3), rng.i32(0..3), rng.u64(..8));
        let range = (start, if rng.u8(..8) == 0 { host::END } else { rng.u64(start..8) });
        let expected = lock_on_host(&references[owner], kind, range);
        assert_eq!(client.lock(FUSE_SETLK, handles[owner], kind, range), expected);
        assert_eq!(seen_from_host(&observer), seen_from_host(&reference_observer));
    }
    handles.into_iter().for_each(|fh| client.release(fh));
    assert_eq!(seen_from_host(&observer), "--------");
    assert_eq!((client.server.lock_count, client.server.locked_files), (0, 0));
}

#[test]
fn locks_through_handles_of_each_direction_add_up() {
    let mut client = Client::new();
    let observer = client.open_on_host();
    let [reader, writer] = client.handles([OFlags::RDONLY, OFlags::WRONLY]);
    client.lock(FUSE_SETLK, reader, F_RDLCK, (0, 1)).unwrap();
    client.lock(FUSE_SETLK, writer, F_WRLCK, (3, 4)).unwrap();
    client.lock(FUSE_SETLK, reader, F_RDLCK, (6, 6)).unwrap();
    assert_eq!(seen_from_host(&observer), "rr-ww-r-");
    let close = FlushIn { fh: writer, lock_owner: reader, ..FlushIn::default() };
    client.call(FUSE_FLUSH, 0, &[close.as_bytes()]).unwrap();
    assert_eq!(seen_from_host(&observer), "---ww---");
}

#[test]
fn a_wait_for_the_host_holds_up_no_other_request() {
    let mut client = Client::new();
    let (on_host, [fh]) = (client.open_on_host(), client.handles([OFlags::RDWR]));
    lock_on_host(&on_host, F_WRLCK, (0, 0)).unwrap();
    rustix::fs::flock(&on_host, FlockOperation::LockShared).unwrap();
    assert_eq!(client.lock(FUSE_SETLK, fh, F_RDLCK, (0, 0)), Err(Errno::AGAIN));
    assert_eq!(client.lock(FUSE_SETLKW, fh, F_RDLCK, (0, 0)), Err(WAITS));
    assert_eq!(client.flock(FUSE_SETLKW, fh, F_WRLCK), Err(WAITS));
    client.node("etc/passwd");
    assert_eq!(client.resume(), []);

    lock_on_host(&on_host, F_UNLCK, (0, 0)).unwrap();
    assert_eq!(client.resume(), [0]);
    rustix::fs::flock(&on_host, FlockOperation::Unlock).unwrap();
    assert_eq!(client.resume(), [0]);
    let try_shared = || rustix::fs::flock(&on_host, FlockOperation::NonBlockingLockShared);
    assert_eq!(try_shared(), Err(Errno::AGAIN));
    client.release(fh);
    assert_eq!(try_shared(), Ok(()));
}

#[test]
fn waits_are_bounded_and_end_at_a_signal_or_a_deadlock() {
    let mut client = Client::new();
    let [first, second] = client.handles([OFlags::RDWR; 2]);
    client.lock(FUSE_SETLK, first, F_WRLCK, (0, 0)).unwrap();
    client.lock(FUSE_SETLK, second, F_WRLCK, (1, 1)).unwrap();
    assert_eq!(client.lock(FUSE_SETLKW, first, F_WRLCK, (1, 1)), Err(WAITS));
    assert_eq!(client.lock(FUSE_SETLKW, second, F_WRLCK, (0, 0)), Err(Errno::DEADLK));

    let (waiters, thread) = (client.node("dev/waiters"), 0u32);
    let write = WriteIn { size: 4, ..WriteIn::default() };
    client.call(FUSE_WRITE, waiters, &[write.as_bytes(), thread.as_bytes()]).unwrap();
    assert_eq!(client.resume(), [libc::EINTR]);

    let results = [(); 600].map(|()| client.lock(FUSE_SETLKW, first, F_WRLCK, (1, 1)));
    assert_eq!((results[0], results[599]), (Err(WAITS), Err(Errno::NOLCK)));
}

#[test]
fn a_lock_outside_the_shares_stays_in_the_guest() {
    let mut client = Client::new();
    let file = client.node("etc/passwd");
    let [first, second] = [(); 2].map(|()| client.open(file, OFlags::RDONLY).unwrap());
    client.flock(FUSE_SETLK, first, F_WRLCK).unwrap();
    assert_eq!(client.flock(FUSE_SETLK, second, F_RDLCK), Err(Errno::AGAIN));
    fs::File::open(client.host("etc/passwd")).unwrap().try_lock().unwrap();
}

#[test]
fn a_mapped_file_is_locked_against_the_host_and_never_written_over_it() {
    let mut client = Client::new();
    let (on_host, [fh]) = (client.open_on_host(), client.handles([OFlags::RDWR]));
    // Both took a shared lock before either mapped the file.
    lock_on_host(&on_host, F_RDLCK, (7, 7)).unwrap();
    client.lock(FUSE_SETLK, fh, F_RDLCK, (7, 7)).unwrap();
    assert_eq!(client.read(fh), Err(WAITS));
    assert_eq!(seen_from_host(&on_host), "-------r");
    lock_on_host(&on_host, F_UNLCK, (7, 7)).unwrap();
    assert_eq!(client.resume(), [0]);
    assert_eq!(seen_from_host(&on_host), "wwwwwwww");
    assert!(rustix::fs::flock(&on_host, FlockOperation::NonBlockingLockShared).is_err());

    let mut write_back = |page: &[u8]| {
        let (size, write_flags) = (page.len() as u32, FUSE_WRITE_CACHE);
        let request = WriteIn { fh, size, write_flags, ..WriteIn::default() };
        client.call(FUSE_WRITE, 0, &[request.as_bytes(), page]).map(drop)
    };
    write_back(b"guest one").unwrap();
    write_back(b"guest two").unwrap();
    rustix::io::pwrite(&on_host, b"HOST ", 0).unwrap();
    assert_eq!(write_back(b"guest 333"), Err(Errno::BUSY));
    assert_eq!(fs::read(client.host("work/file")).unwrap(), b"HOST  two");
    assert_eq!(client.events.try_recv(), Ok(Event::Conflict(client.host("work/file"))));
    client.release(fh);
    assert_eq!(seen_from_host(&on_host), "--------");
}

#[test]
fn a_change_that_keeps_size_and_mtime_drops_the_guests_pages() {
    let mut client = Client::new();
    let (file, [fh]) = (client.node("work/file"), client.handles([OFlags::RDONLY]));
    let (truth, on_host) = (client.attr(file).unwrap().mtimensec, client.open_on_host());
    // The pages count as good once the file's last change lies a tick back.
    while client.mtime_before_read(file, fh) != truth {
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    let on_host = fs::File::from(on_host);
    let modified = on_host.metadata().unwrap().modified().unwrap();
    rustix::io::pwrite(&on_host, b"WORK", 0).unwrap();
    on_host.set_modified(modified).unwrap();
    assert_ne!(client.mtime_before_read(file, fh), truth);
    assert_eq!(client.attr(file).unwrap().mtimensec, truth);
}

#[test]
fn a_link_that_is_made_anew_is_another_node() {
    // With no descriptor to hold the old link, the host is likely to use its inode number again.
    let mut client = Client::with(&SHARES, Limits { descriptors: 4, ..ROOMY });
    let work = client.node("work");
    let old = client.symlink(work, "link", "old").unwrap();
    client.node("etc/passwd");
    fs::remove_file(client.host("work/link")).unwrap();
    std::os::unix::fs::symlink("new", client.host("work/link")).unwrap();
    assert_ne!(client.node("work/link"), old);
}

#[test]
fn a_running_program_may_be_touched_or_replaced_but_not_overwritten() {
    let mut client = Client::new();
    let file = client.node("work/file");
    let [fh] = client.handles([OFlags::from_bits_retain(FMODE_EXEC)]);
    let on_host = fs::File::from(client.open_on_host());
    on_host.set_modified(std::time::UNIX_EPOCH).unwrap();
    fs::rename(client.host("work/file"), client.host("work/old")).unwrap();
    assert_eq!(client.read(fh).unwrap(), b"work/file");

    rustix::io::pwrite(&on_host, b"WORK", 0).unwrap();
    assert_eq!(client.read(fh), Err(Errno::TXTBSY));
    assert_eq!(client.attr(file).map(drop), Err(Errno::TXTBSY));
    assert_eq!(client.events.try_recv(), Ok(Event::Overwritten(client.host("work/old"))));
    client.release(fh);
    assert_eq!(client.contents(file).unwrap(), "WORK/file");
}
