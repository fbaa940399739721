//! The file server with no VM: a client that sends whatever it likes, and a made-up host tree.

mod hostile;
mod ordinary;
mod overlays;
pub mod random;
mod sharing;

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::mpsc;

use rustix::fs::OFlags;
use rustix::io::{Errno, Result};
use tempfile::TempDir;
use zerocopy::{FromBytes, IntoBytes};

use super::abi::*;
use super::server::Server;
use super::{Base, Event, Exports, Limits, Overlay, Share};

const ROOMY: Limits = Limits { descriptors: 400, nodes: 10_000 };
/// Each share, and whether it is writable.
const SHARES: [(&str, bool); 5] = [
    ("/work", true),
    ("/work/way/fixed", false),
    ("/other", true),
    ("/tmp/way/job", true),
    ("/run/data", false),
];
/// Each overlay. What the guest writes there goes to the folder of the same name in `kept`.
const OVERLAYS: [(&str, Base); 3] =
    [("tmp", Base::Blank), ("home", Base::Contents), ("work/me", Base::DotEntries)];
/// What "other" users may not read.
const PRIVATE: [&str; 6] =
    ["etc/secret", "home", "home/.ssh", "home/secret", "work/me/.ssh", "work/me/own"];
const FILES: [&str; 22] = [
    "etc/passwd",
    "etc/secret",
    "home/file",
    "home/secret",
    "home/a/file",
    "home/a/b/file",
    "home/.ssh/secret",
    "work/me/own",
    "work/me/.profile",
    "work/me/.cache/file",
    "work/me/.ssh/secret",
    "proc/secret",
    "sys/secret",
    "dev/secret",
    "run/secret",
    "run/data/file",
    "tmp/secret",
    "tmp/way/secret",
    "tmp/way/job/file",
    "work/file",
    "work/way/fixed/file",
    "other/file",
];

/// Stands for the answer to a request that has been set aside.
const WAITS: Errno = Errno::INPROGRESS;

struct Client {
    server: Server,
    root: TempDir,
    kept: TempDir,
    events: mpsc::Receiver<Event>,
}

fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
}

fn text(name: &str) -> Vec<u8> {
    [name.as_bytes(), b"\0"].concat()
}

fn parse<T: FromBytes>(reply: Vec<u8>) -> T {
    T::read_from_prefix(&reply).expect("the reply is long enough").0
}

impl Client {
    fn new() -> Self {
        Self::with(&SHARES, ROOMY)
    }

    fn with(shares: &[(&str, bool)], limits: Limits) -> Self {
        let root = tempfile::tempdir().unwrap();
        for file in FILES {
            let path = root.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, file).unwrap();
        }
        for (path, status) in all_files(root.path()) {
            let is_private = PRIVATE.iter().any(|private| path == root.path().join(private));
            let mode = if status.is_dir() { 0o755 } else { 0o644 };
            set_mode(&path, if is_private { mode & 0o700 } else { mode });
        }
        let share = |&(path, is_writable): &(&str, bool)| Share { path: path.into(), is_writable };
        let shares: Vec<_> = shares.iter().map(share).collect();
        let (mut exports, kept) =
            (Exports::new(root.path(), &shares).unwrap(), TempDir::new().unwrap());
        for (name, base) in OVERLAYS {
            let (path, kept_in) = (Path::new("/").join(name), kept.path().join(name));
            fs::create_dir_all(&kept_in).unwrap();
            if shares.iter().all(|share| share.path != path) {
                exports.overlay(&Overlay { path, base, kept_in }).unwrap();
            }
        }
        let (mut server, (sender, events)) = (Server::new(exports, limits), mpsc::channel());
        server.on_event = Box::new(move |event| drop(sender.send(event)));
        Self { server, root, kept, events }
    }

    /// Where a path of the made-up host really is.
    fn host(&self, path: &str) -> PathBuf {
        self.root.path().join(path)
    }

    fn send(&mut self, opcode: u32, nodeid: u64, parts: &[&[u8]]) -> Vec<u8> {
        let body = parts.concat();
        let len = (size_of::<InHeader>() + body.len()) as u32;
        let header = InHeader { len, opcode, unique: 7, nodeid, ..InHeader::default() };
        let mut reply = Vec::new();
        let ticket = self.server.serve(&[header.as_bytes(), &body].concat(), &mut reply);
        if ticket.is_some() {
            let (len, error) = (size_of::<OutHeader>() as u32, -WAITS.raw_os_error());
            return OutHeader { len, error, unique: 7 }.as_bytes().to_vec();
        }
        reply
    }

    /// The error numbers of the waiting requests that can now be answered.
    fn resume(&mut self) -> Vec<i32> {
        self.server.waits.wake();
        let mut reply = Vec::new();
        let next =
            || self.server.resume(&mut reply).map(|_| -parse::<OutHeader>(reply.clone()).error);
        std::iter::from_fn(next).collect()
    }

    fn call(&mut self, opcode: u32, node: u64, parts: &[&[u8]]) -> Result<Vec<u8>> {
        let reply = self.send(opcode, node, parts);
        let (header, body) = OutHeader::read_from_prefix(&reply).unwrap();
        assert_eq!((header.len as usize, header.unique), (reply.len(), 7));
        match header.error {
            0 => Ok(body.to_vec()),
            error => Err(Errno::from_raw_os_error(-error)),
        }
    }

    fn entry(&mut self, opcode: u32, parent: u64, parts: &[&[u8]]) -> Result<u64> {
        match parse::<EntryOut>(self.call(opcode, parent, parts)?).nodeid {
            0 => Err(Errno::NOENT),
            node => Ok(node),
        }
    }

    fn lookup(&mut self, parent: u64, name: &str) -> Result<u64> {
        self.entry(FUSE_LOOKUP, parent, &[&text(name)])
    }

    fn walk(&mut self, path: &str) -> Result<u64> {
        path.split('/').try_fold(ROOT_ID, |parent, name| self.lookup(parent, name))
    }

    fn node(&mut self, path: &str) -> u64 {
        self.walk(path).unwrap()
    }

    fn forget(&mut self, node: u64, nlookup: u64) {
        assert_eq!(self.send(FUSE_FORGET, node, &[ForgetIn { nlookup }.as_bytes()]), []);
    }

    fn attr(&mut self, node: u64) -> Result<Attr> {
        Ok(parse::<AttrOut>(self.call(FUSE_GETATTR, node, &[])?).attr)
    }

    fn setattr(&mut self, node: u64, change: SetattrIn) -> Result<()> {
        self.call(FUSE_SETATTR, node, &[change.as_bytes()]).map(drop)
    }

    fn chmod(&mut self, node: u64, mode: u32) -> Result<()> {
        self.setattr(node, SetattrIn { valid: FATTR_MODE, mode, ..SetattrIn::default() })
    }

    fn truncate(&mut self, node: u64) -> Result<()> {
        self.setattr(node, SetattrIn { valid: FATTR_SIZE, ..SetattrIn::default() })
    }

    fn open(&mut self, node: u64, flags: OFlags) -> Result<u64> {
        let request = OpenIn { flags: flags.bits(), open_flags: 0 };
        Ok(parse::<OpenOut>(self.call(FUSE_OPEN, node, &[request.as_bytes()])?).fh)
    }

    fn release(&mut self, fh: u64) {
        self.call(FUSE_RELEASE, 0, &[ReleaseIn { fh, ..ReleaseIn::default() }.as_bytes()]).unwrap();
    }

    /// Returns the node and the handle.
    fn create(&mut self, parent: u64, name: &str, mode: u32) -> Result<(u64, u64)> {
        let flags = (OFlags::RDWR | OFlags::CREATE | OFlags::TRUNC).bits();
        let request = CreateIn { flags, mode, ..CreateIn::default() };
        let reply = self.call(FUSE_CREATE, parent, &[request.as_bytes(), &text(name)])?;
        let (entry, opened) = EntryOut::read_from_prefix(&reply).unwrap();
        Ok((entry.nodeid, OpenOut::read_from_bytes(opened).unwrap().fh))
    }

    fn read(&mut self, fh: u64) -> Result<Vec<u8>> {
        self.call(FUSE_READ, 0, &[ReadIn { fh, size: 4096, ..ReadIn::default() }.as_bytes()])
    }

    fn contents(&mut self, node: u64) -> Result<String> {
        let fh = self.open(node, OFlags::RDONLY)?;
        let bytes = self.read(fh)?;
        self.release(fh);
        Ok(String::from_utf8(bytes).unwrap())
    }

    fn write(&mut self, fh: u64, flags: OFlags, data: &[u8]) -> Result<()> {
        let (size, flags) = (data.len() as u32, flags.bits());
        let request = WriteIn { fh, size, flags, ..WriteIn::default() };
        self.call(FUSE_WRITE, 0, &[request.as_bytes(), data]).map(drop)
    }

    /// Asks for a POSIX lock on the bytes `start..=end`, for a process that is named after its handle.
    fn lock(&mut self, opcode: u32, fh: u64, kind: i32, (start, end): (u64, u64)) -> Result<()> {
        let request =
            LkIn { fh, owner: fh, lk: FileLock { start, end, kind, pid: 1 }, ..LkIn::default() };
        self.call(opcode, 0, &[request.as_bytes()]).map(drop)
    }

    fn flock(&mut self, opcode: u32, fh: u64, kind: i32) -> Result<()> {
        let lk = FileLock { kind, ..FileLock::default() };
        let request = LkIn { fh, owner: fh, lk, lk_flags: FUSE_LK_FLOCK, padding: 0 };
        self.call(opcode, 0, &[request.as_bytes()]).map(drop)
    }

    fn setxattr(&mut self, node: u64, name: &str) -> Result<()> {
        let request = SetxattrIn { size: 1, flags: 0 };
        self.call(FUSE_SETXATTR, node, &[request.as_bytes(), &text(name), b"v"]).map(drop)
    }

    fn mkdir(&mut self, parent: u64, name: &str) -> Result<u64> {
        self.entry(FUSE_MKDIR, parent, &[MkdirIn { mode: 0o755, umask: 0 }.as_bytes(), &text(name)])
    }

    fn mknod(&mut self, parent: u64, name: &str, mode: u32) -> Result<u64> {
        let request = MknodIn { mode, ..MknodIn::default() };
        self.entry(FUSE_MKNOD, parent, &[request.as_bytes(), &text(name)])
    }

    fn symlink(&mut self, parent: u64, name: &str, target: &str) -> Result<u64> {
        self.entry(FUSE_SYMLINK, parent, &[&text(name), &text(target)])
    }

    fn link(&mut self, oldnodeid: u64, parent: u64, name: &str) -> Result<u64> {
        self.entry(FUSE_LINK, parent, &[LinkIn { oldnodeid }.as_bytes(), &text(name)])
    }

    fn remove(&mut self, opcode: u32, parent: u64, name: &str) -> Result<()> {
        self.call(opcode, parent, &[&text(name)]).map(drop)
    }

    fn rename(&mut self, from: (u64, &str), to: (u64, &str), flags: u32) -> Result<()> {
        let request = Rename2In { newdir: to.0, flags, padding: 0 };
        self.call(FUSE_RENAME2, from.0, &[request.as_bytes(), &text(from.1), &text(to.1)]).map(drop)
    }

    /// The sorted names in a folder, but for the dots, read in small pieces.
    fn list(&mut self, node: u64) -> Result<Vec<String>> {
        let fh = parse::<OpenOut>(self.call(FUSE_OPENDIR, node, &[])?).fh;
        let (mut names, mut offset) = (Vec::new(), 0);
        loop {
            let request = ReadIn { fh, offset, size: 100, ..ReadIn::default() };
            let reply = self.call(FUSE_READDIR, node, &[request.as_bytes()]);
            let reply = reply.inspect_err(|_| self.release(fh))?;
            assert!(reply.len() <= 100);
            if reply.is_empty() {
                break;
            }
            let mut rest = reply.as_slice();
            while let Ok((entry, after)) = Dirent::read_from_prefix(rest) {
                let length = entry.namelen as usize;
                names.push(after[..length].escape_ascii().to_string());
                (offset, rest) = (entry.off, &after[length.next_multiple_of(8)..]);
            }
        }
        self.release(fh);
        names.retain(|name| name != "." && name != "..");
        names.sort();
        Ok(names)
    }

    /// Everything about every file that lies in no writable share.
    fn protected_files(&self) -> BTreeMap<PathBuf, String> {
        let is_protected = |path: &Path| {
            let holds = |(share, _): &&(&str, bool)| path.starts_with(self.host(&share[1..]));
            let home = self.host("work/me/.").into_os_string();
            path.as_os_str().as_encoded_bytes().starts_with(home.as_encoded_bytes())
                || !SHARES.iter().rfind(holds).is_some_and(|&(_, is_writable)| is_writable)
        };
        let describe = |(path, status): (PathBuf, fs::Metadata)| {
            let contents = status.is_file().then(|| fs::read(&path).unwrap());
            let facts = (status.ino(), status.mode(), status.nlink(), status.uid());
            let changed = (status.ctime(), status.ctime_nsec());
            (path, format!("{facts:?} {changed:?} {contents:?}"))
        };
        let files = all_files(self.root.path()).into_iter();
        files.filter(|(path, _)| is_protected(path)).map(describe).collect()
    }

    /// How many descriptors of this process lead into the made-up host.
    fn open_descriptors(&self) -> usize {
        let tops = [&self.root, &self.kept].map(|top| top.path().canonicalize().unwrap());
        let links = fs::read_dir("/proc/self/fd").unwrap().flatten();
        let targets = links.flat_map(|link| fs::read_link(link.path()));
        targets.filter(|to| tops.iter().any(|top| to.starts_with(top))).count()
    }
}

fn all_files(top: &Path) -> Vec<(PathBuf, fs::Metadata)> {
    let status = fs::symlink_metadata(top).unwrap();
    let entries = status.is_dir().then(|| fs::read_dir(top).unwrap()).into_iter().flatten();
    let below = entries.flat_map(|entry| all_files(&entry.unwrap().path()));
    below.chain([(top.to_owned(), status)]).collect()
}
