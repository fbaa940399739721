//! Works out which of the host's folders the command sees, and in what way.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result};
use devices::virtio::fs::{Base, Exports, Overlay, Share};
use rustix::fs::Access;

use super::kept::{Kept, Place};

const OPEN_TO_ALL: u32 = 0o1777;
/// Each costs the boot a little.
const MAX_ENTERED_MOUNTS: usize = 64;
/// To look at one of these could wait for a server.
const REMOTE_FILE_SYSTEMS: [&str; 8] =
    ["9p", "afs", "autofs", "ceph", "cifs", "fuse", "nfs", "smb"];

/// The host's files as the guest sees them.
pub struct View {
    pub exports: Exports,
    /// The current directory.
    pub directory: PathBuf,
    /// Whether the guest can use the user's home folder.
    pub has_home: bool,
    /// The folders of which the guest sees nothing but what it makes, and the shares.
    pub blanks: Vec<PathBuf>,
}

/// Reads `DIR`, `DIR:ro` or `DIR:rw`. The last is for a folder whose own name ends in `:ro`.
fn parse_share(argument: &OsStr) -> Result<Share> {
    let bytes = argument.as_bytes();
    let (path, is_writable) = match bytes.strip_suffix(b":ro") {
        Some(path) => (path, false),
        None => (bytes.strip_suffix(b":rw").unwrap_or(bytes), true),
    };
    let path = Path::new(OsStr::from_bytes(path));
    let path = path.canonicalize().with_context(|| {
        format!("cannot share {path:?} (--share takes a folder, as DIR or DIR:ro)")
    })?;
    Ok(Share { path, is_writable })
}

/// The real path of a folder that we may enter.
fn usable(path: impl AsRef<Path>) -> Option<PathBuf> {
    let path = Some(path.as_ref()).filter(|path| path.is_absolute())?.canonicalize().ok()?;
    let is_open = rustix::fs::access(&path, Access::READ_OK | Access::EXEC_OK).is_ok();
    (is_open && path.is_dir() && path != Path::new("/")).then_some(path)
}

impl View {
    pub fn plan(share_arguments: &[OsString], kept: &Kept) -> Result<Self> {
        let directory = env::current_dir()
            .context("cannot find the current directory; change to one that exists")?;
        let named = share_arguments.iter().map(|argument| parse_share(argument));
        let named = named.collect::<Result<Vec<_>>>()?;
        // A container starts in /, and nobody means to hand over the whole host that way.
        let own = (directory != Path::new("/"))
            .then(|| Share { path: directory.clone(), is_writable: true });
        Exports::new(Path::new("/"), own.as_slice())
            .context("cannot share the current directory; change to another one")?;
        if own.is_none() && named.iter().all(|share| share.path != directory) {
            log::warn!("the current directory is /, which stays read-only unless --share names it");
        }
        let shares: Vec<_> = own.into_iter().chain(named.iter().cloned()).collect();
        let exports = Exports::new(Path::new("/"), &shares).context("bad --share")?;
        let mut view = Self { exports, directory, has_home: false, blanks: Vec::new() };

        // The share that a path is in. The root does not count where it is read-only anyway.
        let share_of = |path: &Path| {
            let holder = shares.iter().filter(|share| path.starts_with(&share.path));
            let holder = holder.max_by_key(|share| &share.path);
            holder.filter(|share| share.is_writable || share.path != Path::new("/"))
        };
        let is_named = |share: &Share| named.iter().any(|named| named.path == share.path);
        let tmp = usable("/tmp");
        let is_free = |path: &PathBuf| share_of(path).is_none() && Some(path) != tmp.as_ref();

        if let Some(tmp) = &tmp
            && share_of(tmp).is_none_or(|share| share.path == Path::new("/"))
        {
            view.overlay(tmp, Base::Blank, kept.add(Place::Tmp, OPEN_TO_ALL)?);
        }
        let var_tmp = usable("/var/tmp").filter(is_free);
        if let Some(var_tmp) = &var_tmp {
            view.overlay(var_tmp, Base::Contents, kept.add(Place::VarTmp, OPEN_TO_ALL)?);
        }
        let Some(home) = env::home_dir().and_then(usable) else { return Ok(view) };
        let base = match share_of(&home) {
            None if is_free(&home) && Some(&home) != var_tmp.as_ref() => Base::Contents,
            Some(share) if !is_named(share) => Base::DotEntries,
            _ => return Ok(Self { has_home: true, ..view }),
        };
        let mode = |path: &Path| path.metadata().map_or(0, |status| status.mode() & 0o777);
        view.has_home = view.overlay(&home, base, kept.add(Place::Home, mode(&home))?);

        // Programs fail where they cannot write to their cache, so a private one starts empty.
        let cache = env::var_os("XDG_CACHE_HOME").map_or(home.join(".cache"), PathBuf::from);
        let is_guarded = |cache: &Path| {
            let inner = cache.strip_prefix(&home).map(|inner| inner.as_os_str().as_bytes());
            let is_dot_entry = inner.is_ok_and(|inner| inner.starts_with(b"."));
            share_of(cache) == share_of(&home) && is_dot_entry
        };
        if let Some(cache) = usable(cache).filter(|it| is_guarded(it) && mode(it) & 0o005 != 0o005)
            && !named.iter().any(|share| share.path == Path::new("/"))
        {
            view.overlay(&cache, Base::Blank, kept.add(Place::Cache, mode(&cache))?);
        }
        Ok(view)
    }

    /// Returns false for a folder that is never exported, such as one in `/dev/shm`.
    fn overlay(&mut self, path: &Path, base: Base, kept_in: PathBuf) -> bool {
        let result = self.exports.overlay(&Overlay { path: path.into(), base, kept_in });
        let is_made = result.inspect_err(|error| log::info!("{error}")).is_ok();
        self.blanks.extend((is_made && base == Base::Blank).then(|| path.into()));
        is_made
    }

    /// The host's mount points that the guest can reach, those in its writable folders first.
    pub fn host_mounts(&self) -> Vec<PathBuf> {
        let table = fs::read("/proc/self/mounts").unwrap_or_default();
        let local = table.split(|&byte| byte == b'\n').filter_map(|line| {
            let mut fields = line.split(|&byte| byte == b' ').skip(1);
            let (path, kind) = (fields.next()?, fields.next()?);
            let is_remote = REMOTE_FILE_SYSTEMS.iter().any(|it| kind.starts_with(it.as_bytes()));
            (!is_remote).then(|| unescape(path))
        });
        let mut mounts: Vec<_> = local.filter(|path| self.exports.shows(path)).collect();
        let own = self.exports.mounts();
        mounts.retain(|path| own.iter().all(|mount| mount.path != *path));
        mounts.sort_by_key(|path| !own[1..].iter().any(|mount| path.starts_with(&mount.path)));
        mounts.truncate(MAX_ENTERED_MOUNTS);
        mounts
    }
}

/// The table of mounts has a backslash and three octal digits for a blank, and for a backslash.
fn unescape(field: &[u8]) -> PathBuf {
    let mut parts = field.split(|&byte| byte == b'\\');
    let mut path = parts.next().unwrap_or_default().to_vec();
    for (digits, rest) in parts.filter_map(|part| part.split_at_checked(3)) {
        path.push(digits.iter().fold(0, |byte, digit| byte << 3 | digit & 7));
        path.extend_from_slice(rest);
    }
    OsString::from_vec(path).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mount_points_lose_their_escapes() {
        assert_eq!(unescape(br"/media/My\040Disk/a\134b"), Path::new(r"/media/My Disk/a\b"));
    }
}
