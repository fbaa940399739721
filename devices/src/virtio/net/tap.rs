//! Attaches to one of the host's tap interfaces.

#![allow(unsafe_code, reason = "the tun driver is set up by ioctls")]

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;

use super::HEADER_SIZE;

const CLONE_DEVICE: &str = "/dev/net/tun";

/// Why a tap cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum TapError {
    /// No interface has the name.
    #[error("there is no such interface; make it with `ip tuntap add {0} mode tap user $USER`")]
    Absent(String),
    /// The tun driver is out of reach.
    #[error(
        "cannot open {CLONE_DEVICE}: {0}; it takes the tun module, and the right to write to it"
    )]
    Driver(io::Error),
    /// The interface is of another kind.
    #[error(
        "the interface is not a tap with one queue; make one with `ip tuntap add NAME mode tap`"
    )]
    Kind,
    /// The tap has a user already.
    #[error("it is in use, by another process or an earlier --net; give each a tap of its own")]
    Busy,
    /// The tap is somebody else's.
    #[error("it belongs to another user; make it with `ip tuntap add {0} mode tap user $USER`")]
    Owner(String),
    /// The host refused for another reason.
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Attaches to the tap called `name`. Each read or write is one frame, behind a virtio header.
///
/// The tap must exist: one made here for a mistyped name would be down, and lead nowhere.
pub fn open_tap(name: &str) -> Result<OwnedFd, TapError> {
    let text = CString::new(name).ok().filter(|_| name.len() < libc::IFNAMSIZ);
    // SAFETY: the argument is a terminated string that outlives the call.
    if text.is_none_or(|text| unsafe { libc::if_nametoindex(text.as_ptr()) } == 0) {
        return Err(TapError::Absent(name.to_owned()));
    }
    let mut options = File::options();
    options.read(true).write(true).custom_flags(libc::O_NONBLOCK);
    let tap = OwnedFd::from(options.open(CLONE_DEVICE).map_err(TapError::Driver)?);

    let ifr_name = std::array::from_fn(|at| name.as_bytes().get(at).map_or(0, |&it| it as _));
    let ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR) as libc::c_short;
    let ifr_ifru = libc::__c_anonymous_ifr_ifru { ifru_flags };
    let mut request = libc::ifreq { ifr_name, ifr_ifru };
    // SAFETY: TUNSETIFF reads and writes one `ifreq`, which outlives the call.
    check(unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETIFF, &raw mut request) }).map_err(
        |error| match error.raw_os_error() {
            Some(libc::EINVAL) => TapError::Kind,
            Some(libc::EBUSY) => TapError::Busy,
            Some(libc::EPERM) => TapError::Owner(name.to_owned()),
            _ => error.into(),
        },
    )?;

    // A tap keeps both settings from its last user.
    let header_size = HEADER_SIZE as libc::c_int;
    // SAFETY: TUNSETVNETHDRSZ reads one `int`, which outlives the call.
    check(unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETVNETHDRSZ, &raw const header_size) })?;
    set_offloads(&tap, 0)?;
    Ok(tap)
}

/// Tells the host which work it may leave undone in the frames that it sends, as `TUN_F_` flags.
pub(super) fn set_offloads(tap: &OwnedFd, flags: libc::c_uint) -> io::Result<()> {
    // SAFETY: TUNSETOFFLOAD takes a number, and touches no memory.
    check(unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETOFFLOAD, libc::c_ulong::from(flags)) })
}

fn check(status: libc::c_int) -> io::Result<()> {
    if status < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
