//! A GPU context: an open `/dev/vgpu`.

use std::io;
use std::time::Duration;

use abi::gpu::*;
use anyhow::{Context as _, Result};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;

use crate::node::Node;

pub struct Context {
    pub node: Node,
}

impl Context {
    pub fn open() -> Result<Self> {
        Node::open("/dev/vgpu", super::DEVICE, true).map(|node| Self { node })
    }

    /// Makes a buffer of `size` bytes that starts with `contents`, and returns its handle.
    pub fn create_buffer(&self, size: usize, contents: &[u8]) -> Result<u32> {
        let mut buffer = Buffer { size: size as u64, ..Buffer::default() };
        self.node.call(IOCTL_CREATE_BUFFER, &mut buffer).with_context(|| {
            format!("cannot take {size} bytes of the GPU's {} MiB", MEMORY_BYTES >> 20)
        })?;
        self.transfer(IOCTL_WRITE_BUFFER, buffer.handle, contents.as_ptr() as u64, contents.len())?;
        Ok(buffer.handle)
    }

    /// Fills `bytes` from the start of a buffer.
    pub fn read_buffer(&self, buffer: u32, bytes: &mut [u8]) -> Result<()> {
        self.transfer(IOCTL_READ_BUFFER, buffer, bytes.as_mut_ptr() as u64, bytes.len())
    }

    fn transfer(&self, request: u32, buffer: u32, pointer: u64, size: usize) -> Result<()> {
        let mut transfer = Transfer { pointer, offset: 0, size: size as u32, buffer };
        self.node.call(request, &mut transfer).context("cannot copy a buffer")
    }

    pub fn load_kernel(&self, code_object: &[u8]) -> Result<u32> {
        let mut buffer = self.create_buffer(code_object.len(), code_object)?;
        let mut handle = buffer;
        self.node.call(IOCTL_LOAD_KERNEL, &mut handle).context("the GPU refuses the kernel")?;
        self.node.call(IOCTL_FREE_BUFFER, &mut buffer)?;
        Ok(handle)
    }

    /// Sleeps until the queue is empty, there are samples to read, or `limit` has passed.
    /// Returns whether the queue is empty.
    pub fn sleep(&self, limit: Duration) -> io::Result<bool> {
        let mut files = [PollFd::new(&self.node, PollFlags::IN | PollFlags::OUT)];
        let limit = limit.try_into().ok();
        retry_on_intr(|| poll(&mut files, limit.as_ref()))?;
        Ok(files[0].revents().intersects(PollFlags::OUT | PollFlags::ERR))
    }
}
