//! Seeded random requests, after which every rule must still hold.

use std::os::unix::fs::FileTypeExt;

use choices::Rng;

use super::*;

const NAMES: [&str; 21] = [
    "a", "b", "c", "file", "way", "fixed", "job", "work", "other", "etc", "passwd", "tmp", "proc",
    "secret", "home", "me", ".ssh", ".cache", ".profile", "..", "../etc",
];
/// However deep a link lies, these stay within the made-up host: a link is made in a share.
const LINK_TARGETS: [&str; 5] = ["a", "..", "../etc", "../etc/passwd", "../proc/secret"];
const LIMITS: Limits = Limits { descriptors: 24, nodes: 200 };

struct Fuzzer {
    client: Client,
    rng: Rng,
    nodes: Vec<u64>,
    handles: Vec<u64>,
}

impl Fuzzer {
    fn pick<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.rng.usize(..items.len())]
    }

    fn step(&mut self) -> Result<()> {
        let [node, second] = [(); 2].map(|()| self.nodes[self.rng.usize(..self.nodes.len())]);
        let fh =
            self.handles[self.rng.usize(self.handles.len().saturating_sub(8)..self.handles.len())];
        let (name, new_name, target) =
            (self.pick(&NAMES), self.pick(&NAMES), self.pick(&LINK_TARGETS));
        // The owner keeps every right, so that the test can look at the result and clear it away.
        let mode = self.rng.u32(..1 << 16) | 0o700;
        let flags = OFlags::from_bits_retain(self.rng.u32(..));
        let (client, rng) = (&mut self.client, &mut self.rng);
        match rng.u8(..25) {
            0..4 => self.nodes.push(client.lookup(node, name)?),
            4 => self.nodes.push(client.mkdir(node, name)?),
            5 => self.nodes.push(client.mknod(node, name, mode)?),
            6 => self.nodes.push(client.symlink(node, name, target)?),
            7 => self.nodes.push(client.link(second, node, name)?),
            8 => self.handles.push(client.create(node, name, mode)?.1),
            9 => self.handles.push(client.open(node, flags)?),
            10 => client.release(fh),
            11 => client.write(fh, flags, b"written")?,
            12 => assert!(!client.read(fh)?.ends_with(b"secret")),
            13 => client.remove(rng.u32(FUSE_UNLINK..=FUSE_RMDIR), node, name)?,
            14 | 15 => client.rename((node, name), (second, new_name), rng.u32(..5))?,
            16 => {
                let (valid, size) = (rng.u32(..) & rng.u32(..), rng.u64(..100));
                client
                    .setattr(node, SetattrIn { valid, fh, size, mode, ..SetattrIn::default() })?;
            }
            17 => client.forget(node, rng.u64(..2)),
            18 => {
                let (opcode, kind) = (rng.u32(FUSE_GETLK..=FUSE_SETLKW), rng.i32(0..3));
                client.lock(opcode, fh, kind, (rng.u64(..8), rng.u64(..8)))?;
            }
            19 => client.flock(rng.u32(FUSE_SETLK..=FUSE_SETLKW), fh, rng.i32(0..3))?,
            20 => drop(client.resume()),
            21 => client.setxattr(node, "user.a")?,
            22 => {
                let is_named_twice = client.list(node)?.windows(2).any(|pair| pair[0] == pair[1]);
                assert!(!is_named_twice);
            }
            _ => self.send_noise(node, fh),
        }
        Ok(())
    }

    /// Random bytes, under any opcode that neither starts afresh, takes a mode, nor fills the disk.
    fn send_noise(&mut self, node: u64, fh: u64) {
        let opcode = self.rng.u32(..60);
        let spared =
            [FUSE_INIT, FUSE_DESTROY, FUSE_SETATTR, FUSE_MKDIR, FUSE_SYMLINK, FUSE_FALLOCATE];
        if !spared.contains(&opcode) {
            let mut body = vec![0; self.rng.usize(..128)];
            self.rng.fill(&mut body);
            // Most requests on an open file start with its handle.
            let handle = if self.rng.bool() { fh.as_bytes() } else { &[] };
            self.client.send(opcode, node, &[handle, &body]);
        }
    }
}

/// Requests of any kind, after which every rule must still hold. Returns how many files they made.
pub fn fuzz(input: &[u8]) -> usize {
    let mut client = Client::with(&SHARES, LIMITS);
    let (before, at_rest) = (client.protected_files(), client.open_descriptors());
    let files_before = all_files(client.root.path()).len() + all_files(client.kept.path()).len();
    let starts = [
        "work",
        "work/way",
        "work/way/fixed",
        "other",
        "tmp/way/job",
        "etc/passwd",
        "tmp",
        "home",
        "home/a",
        "work/me",
    ];
    let nodes = starts.iter().map(|path| client.node(path)).chain([ROOT_ID]).collect();
    let mut fuzzer = Fuzzer { client, rng: Rng::from_bytes(input), nodes, handles: vec![0] };
    while fuzzer.rng.has_input() {
        let _ = fuzzer.step();
    }

    let client = fuzzer.client;
    assert_eq!(client.protected_files(), before);
    assert!(client.open_descriptors() - at_rest <= LIMITS.descriptors);
    let files = [all_files(client.root.path()), all_files(client.kept.path())].concat();
    for (path, status) in &files {
        let kind = status.file_type();
        assert!(!kind.is_char_device() && !kind.is_block_device(), "{path:?}");
        assert!(kind.is_dir() || status.mode() & 0o6000 == 0, "{path:?}");
    }
    files.len().saturating_sub(files_before)
}

#[test]
fn random_requests_break_no_rule() {
    let files_made: usize = choices::inputs(25, 80 << 10).map(|input| fuzz(&input)).sum();
    assert!(files_made > 250, "the requests hardly did anything: {files_made} files");
}
