//! An open device node, and the ioctls on it.

#![allow(unsafe_code, reason = "ioctl takes a raw pointer")]

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use anyhow::{Error, Result, anyhow};
use zerocopy::{FromBytes, IntoBytes};

pub struct Node(File);

impl Node {
    /// Opens `path`, which `--device device` provides. Any `io::Error` stays in the error's chain.
    pub fn open(path: &str, device: &str, is_writable: bool) -> Result<Self> {
        match File::options().read(true).write(is_writable).open(path) {
            Ok(file) => Ok(Self(file)),
            Err(error) if error.kind() == ErrorKind::NotFound => Err(anyhow!(
                "there is no {path}; start the guest with `perfvisor --device {device}`, and \
                 outside `-- COMMAND`, load the driver that `perfvisor guest-tools` writes"
            )),
            Err(error) => Err(Error::new(error).context(format!("cannot open {path}"))),
        }
    }

    /// Makes a request whose number gives the size of its argument. `&mut ()` stands for none.
    ///
    /// The driver also reads or writes whatever addresses in `argument` point to, so take those
    /// from live buffers of the sizes that go with them.
    pub fn call<T: FromBytes + IntoBytes>(&self, request: u32, argument: &mut T) -> io::Result<()> {
        assert_eq!(abi::ioctl::size(request), size_of::<T>(), "{request:#x} takes another type");
        // SAFETY: the driver keeps to the size in the request's number, which is the argument's.
        unsafe { self.call_unchecked(request, argument.as_mut_bytes()) }
    }

    /// Makes a request whose argument has no fixed size.
    ///
    /// # Safety
    ///
    /// `argument` must be as long as the driver takes it to be.
    pub unsafe fn call_unchecked(&self, request: u32, argument: &mut [u8]) -> io::Result<()> {
        // SAFETY: the caller vouches for the length, and any bytes may be written.
        match unsafe { libc::ioctl(self.0.as_raw_fd(), request.into(), argument.as_mut_ptr()) } {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(()),
        }
    }
}

impl AsFd for Node {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
