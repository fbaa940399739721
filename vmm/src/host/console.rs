//! Where the serial console's output goes, and the thread that writes it there.
//!
//! The guest sends one byte at a time. A spool turns those into few system calls, and keeps a
//! reader that has stalled from holding up `--timeout` or Ctrl-C.

use std::fs::{self, File};
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;
use std::{mem, thread};

use anyhow::{Context, Result, bail};
use sync::lock;

/// How much output may wait. Beyond it the guest waits too, so that nothing is lost.
const SPOOL_LIMIT: usize = 64 * 1024;
/// How long output gathers between two writes.
const BATCH_INTERVAL: Duration = Duration::from_millis(2);

/// Standard output, without the standard library's buffering.
pub fn stdout() -> Result<Box<dyn Write + Send>> {
    let descriptor = io::stdout().as_fd().try_clone_to_owned();
    let file = File::from(descriptor.context("cannot use standard output")?);
    Ok(if file.is_terminal() {
        Box::new(Screen { file, is_mid_line: false })
    } else {
        Box::new(file)
    })
}

/// A terminal. The guest's last line is ended for it, so that what is printed next has its own.
struct Screen {
    file: File,
    is_mid_line: bool,
}

impl Write for Screen {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.file.write(bytes)?;
        if let Some(&last) = bytes[..count].last() {
            self.is_mid_line = last != b'\n';
        }
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        if self.is_mid_line {
            // It is only a courtesy.
            let _ = self.file.write(b"\n");
        }
    }
}

/// Creates the file for `--console`, unless that would destroy one of the run's `inputs`.
pub fn create_file<'a>(path: &Path, inputs: impl IntoIterator<Item = &'a PathBuf>) -> Result<File> {
    refuse_overwrite("--console", path, inputs)?;
    File::create(path).with_context(|| format!("cannot create the console file {}", path.display()))
}

/// Fails if `path`, the file that `option` names, is one of the run's `inputs`.
pub fn refuse_overwrite<'a>(
    option: &str,
    path: &Path,
    inputs: impl IntoIterator<Item = &'a PathBuf>,
) -> Result<()> {
    let identity = |path: &Path| {
        let metadata = fs::metadata(path)
            .ok()
            .filter(|it| it.is_file() || it.file_type().is_block_device())?;
        Some((metadata.dev(), metadata.ino()))
    };
    let existing = identity(path);
    if let Some(input) = inputs.into_iter().find(|input| identity(input) == existing)
        && existing.is_some()
    {
        bail!("{option} would overwrite {}; name another file", input.display());
    }
    Ok(())
}

/// A bounded queue of output. Clones share it.
#[derive(Clone, Default)]
pub struct Spool(Arc<Shared>);

#[derive(Default)]
struct Shared {
    queue: Mutex<Queue>,
    changed: Condvar,
}

#[derive(Default)]
struct Queue {
    bytes: Vec<u8>,
    is_closed: bool,
}

impl Spool {
    /// Copies the queue to `output` until it is closed and empty.
    pub fn drain_into(&self, output: &mut dyn Write) -> io::Result<()> {
        loop {
            let batch = self.update_when(|queue| !queue.bytes.is_empty(), mem::take);
            let Some(batch) = batch.filter(|batch| !batch.is_empty()) else { return Ok(()) };
            write_patiently(output, &batch)?;
            thread::sleep(BATCH_INTERVAL);
        }
    }

    /// Takes no more output, and releases a writer that waits for room.
    pub fn close(&self) {
        lock(&self.0.queue).is_closed = true;
        self.0.changed.notify_all();
    }

    /// Waits until the queue `is_ready`, then applies `update`. Gives up if it closes first.
    fn update_when<T>(
        &self,
        is_ready: impl Fn(&Queue) -> bool,
        update: impl FnOnce(&mut Vec<u8>) -> T,
    ) -> Option<T> {
        let must_wait = |queue: &mut Queue| !is_ready(queue) && !queue.is_closed;
        let queue = self.0.changed.wait_while(lock(&self.0.queue), must_wait);
        let mut queue = queue.unwrap_or_else(PoisonError::into_inner);
        if !is_ready(&queue) {
            return None;
        }
        // Only an empty or a full queue can have a waiter.
        if !(1..SPOOL_LIMIT).contains(&queue.bytes.len()) {
            self.0.changed.notify_all();
        }
        Some(update(&mut queue.bytes))
    }
}

impl Write for Spool {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let has_room = |queue: &Queue| queue.bytes.len() < SPOOL_LIMIT;
        self.update_when(has_room, |queue| queue.extend(bytes));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Like `write_all`, also on a descriptor that another program has made non-blocking.
fn write_patiently(output: &mut dyn Write, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match output.write(bytes) {
            Ok(0) => return Err(ErrorKind::WriteZero.into()),
            Ok(count) => bytes = &bytes[count..],
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
            {
                thread::sleep(BATCH_INTERVAL);
            }
            Err(error) => return Err(error),
        }
    }
    output.flush()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn more_than_the_limit_arrives_whole_and_in_order() {
        let sent: Vec<u8> = (0..5 * SPOOL_LIMIT).map(|index| (index % 251) as u8).collect();
        let (mut spool, mut received) = (Spool::default(), Vec::new());
        let reader = spool.clone();
        thread::scope(|scope| {
            scope.spawn(|| reader.drain_into(&mut received).unwrap());
            sent.iter().for_each(|&byte| spool.write_all(&[byte]).unwrap());
            spool.close();
        });
        assert!(received == sent);
    }
}
