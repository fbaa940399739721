//! The guest's locks of one kind on one file, by the rules of POSIX.

use super::super::abi::FileLock;

/// A range of bytes that one owner has locked.
#[derive(Clone, Copy)]
pub struct Lock {
    /// A process, or for `flock` and OFD locks an open file.
    pub owner: u64,
    /// The handle that it was taken through.
    pub fh: u64,
    pub range: FileLock,
}

#[derive(Default)]
pub struct Table(pub Vec<Lock>);

fn overlap(a: &FileLock, b: &FileLock) -> bool {
    a.start <= b.end && b.start <= a.end
}

impl Table {
    /// Another owner's lock that stands in the way.
    pub fn conflict(&self, wanted: &Lock) -> Option<Lock> {
        let conflicts = |held: &&Lock| {
            held.owner != wanted.owner
                && overlap(&held.range, &wanted.range)
                && [held.range.kind, wanted.range.kind].contains(&libc::F_WRLCK)
        };
        self.0.iter().find(conflicts).copied()
    }

    /// Replaces whatever the owner has in the range, with nothing if the kind is `F_UNLCK`.
    pub fn set(&mut self, mut new: Lock) {
        let FileLock { start, end, kind, .. } = new.range;
        let touches = |held: &mut Lock| {
            held.owner == new.owner && held.range.start <= end + 1 && start <= held.range.end + 1
        };
        for held in self.0.extract_if(.., touches).collect::<Vec<_>>() {
            let old = held.range;
            if old.kind == kind && held.fh == new.fh {
                new.range.start = new.range.start.min(old.start);
                new.range.end = new.range.end.max(old.end);
                continue;
            }
            if old.start < start {
                self.0.push(Lock { range: FileLock { end: start - 1, ..old }, ..held });
            }
            if old.end > end {
                self.0.push(Lock { range: FileLock { start: end + 1, ..old }, ..held });
            }
        }
        if kind != libc::F_UNLCK {
            self.0.push(new);
        }
    }

    /// The parts of a range that nobody has locked, each as a request to unlock it.
    pub fn gaps(&self, within: FileLock) -> Vec<FileLock> {
        let ranges = self.0.iter().map(|lock| lock.range);
        let mut held: Vec<_> = ranges.filter(|range| overlap(range, &within)).collect();
        held.sort_by_key(|range| range.start);
        let gap = |start, end| FileLock { start, end, kind: libc::F_UNLCK, pid: 0 };
        let (mut gaps, mut next) = (Vec::new(), within.start);
        for range in held {
            gaps.extend((range.start > next).then(|| gap(next, range.start - 1)));
            next = next.max(range.end + 1);
        }
        gaps.extend((next <= within.end).then(|| gap(next, within.end)));
        gaps
    }
}
