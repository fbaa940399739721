//! The file server with no VM: a client that sends whatever it likes, and a made-up host tree.

mod hostile;
mod ordinary;
pub mod random;

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;
use rustix::io::{Errno, Result};
use tempfile::TempDir;
use zerocopy::{FromBytes, IntoBytes};

use super::abi::*;
use super::server::Server;
use super::{Exports, Limits, Share};

const ROOMY: Limits = Limits { descriptors: 400, nodes: 10_000 };
/// Each share, and whether it is writable.
const SHARES: [(&str, bool); 5] = [
    ("/work", true),
    ("/work/way/fixed", false),
    ("/other", true),
    ("/tmp/way/job", true),
    ("/run/data", false),
];
const FILES: [&str; 12] = [
    "etc/passwd",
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

struct Client {
    server: Server,
    root: TempDir,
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
        let share = |&(path, is_writable): &(&str, bool)| Share { path: path.into(), is_writable };
        let shares: Vec<_> = shares.iter().map(share).collect();
        Self { server: Server::new(Exports::new(root.path(), &shares).unwrap(), limits), root }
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
        self.server.serve(&[header.as_bytes(), &body].concat(), &mut reply);
        reply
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
            let reply = self.call(FUSE_READDIR, node, &[request.as_bytes()])?;
            assert!(reply.len() <= 100);
            if reply.is_empty() {
                break;
            }
            let mut rest = reply.as_slice();
            while let Ok((entry, after)) = Dirent::read_from_prefix(rest) {
                let length = entry.namelen as usize;
                names.push(String::from_utf8(after[..length].to_vec()).unwrap());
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
            !SHARES.iter().rfind(holds).is_some_and(|&(_, is_writable)| is_writable)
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
        let root = self.root.path().canonicalize().unwrap();
        let links = fs::read_dir("/proc/self/fd").unwrap().flatten();
        links.flat_map(|link| fs::read_link(link.path())).filter(|to| to.starts_with(&root)).count()
    }
}

fn all_files(top: &Path) -> Vec<(PathBuf, fs::Metadata)> {
    let status = fs::symlink_metadata(top).unwrap();
    let entries = status.is_dir().then(|| fs::read_dir(top).unwrap()).into_iter().flatten();
    let below = entries.flat_map(|entry| all_files(&entry.unwrap().path()));
    below.chain([(top.to_owned(), status)]).collect()
}
