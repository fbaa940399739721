//! A Debian system on a disk image, made by debootstrap on first use and then cached.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{Kernel, Missing, host, tool};

const SUITE: &str = "bookworm";

/// The recipe of `docs/machine.md`. The kernel is the cached one and not a package of
/// the guest's own, because the devices' driver is built against its headers.
const RECIPE: &str = r#"
    debootstrap --variant=minbase \
        --include=systemd-sysv,udev,iproute2,initramfs-tools,linux-perf "$SUITE" root "$MIRROR"
    rm root/var/cache/apt/archives/*.deb
    cp -a "$KERNEL/lib/modules" root/lib/
    cp "$KERNEL/boot/config-$RELEASE" root/boot/
    echo MODULES=list > root/etc/initramfs-tools/conf.d/modules
    printf 'virtio_pci\nvirtio_blk\n' >> root/etc/initramfs-tools/modules
    chroot root depmod "$RELEASE"
    chroot root mkinitramfs -o /initrd "$RELEASE"
    mv root/initrd .

    echo guest > root/etc/hostname
    printf '[Match]\nDriver=virtio_net\n[Network]\nAddress=%s/24\n' "$ADDRESS" \
        > root/etc/systemd/network/host.network
    chroot root systemctl enable systemd-networkd
    chroot root passwd --delete root
    mke2fs -q -t ext4 -d root disk 1G
    rm -r --one-file-system root
"#;

/// The cached system. Root has no password.
pub struct Debian(PathBuf);

impl Debian {
    /// The guest's address, on the network of [`Namespace`](crate::Namespace).
    pub const ADDRESS: &str = "192.0.2.2";

    /// Finds or makes the system that goes with `kernel`. Making it takes root, and a minute or two.
    pub fn find(kernel: &Kernel) -> Result<Self, Missing> {
        let cache =
            crate::kernel::cache().ok_or_else(|| Missing::on_this_host("no home folder"))?;
        let (cache, mut key) = (cache.with_file_name("debian"), DefaultHasher::new());
        (RECIPE, SUITE, Self::ADDRESS, kernel.release()).hash(&mut key);
        let folder = cache.join(format!("{SUITE}-{:016x}", key.finish()));
        fs::create_dir_all(&cache).expect("the cache is writable");
        let lock = File::open(&cache).expect("the cache is readable");
        lock.lock().expect("the cache can be locked");
        if !folder.is_dir() {
            make(kernel, &cache, &folder)?;
        }
        Ok(Self(folder))
    }

    /// The initial RAM disk, which finds the root on a virtio disk.
    pub fn initrd(&self) -> PathBuf {
        self.0.join("initrd")
    }

    /// Makes a sparse copy of the disk, for one guest to write to.
    pub fn copy_disk(&self, to: &Path) {
        host(Command::new("cp").arg("--sparse=always").arg(self.0.join("disk")).arg(to)).success();
    }
}

fn make(kernel: &Kernel, cache: &Path, folder: &Path) -> Result<(), Missing> {
    if !rustix::process::geteuid().is_root() {
        return Err(Missing::on_this_host("debootstrap needs root"));
    }
    let (_, _, unshare, mirror) =
        (tool("debootstrap")?, tool("mke2fs")?, tool("unshare")?, mirror()?);
    // What is there is for another kernel, or was left half made.
    for stale in fs::read_dir(cache).expect("the cache is readable").flatten() {
        fs::remove_dir_all(stale.path()).expect("an old system is removed");
    }
    let work = cache.join("making");
    fs::create_dir(&work).expect("the cache is writable");
    eprintln!("making a Debian system in {}", folder.display());
    // With mounts of its own, a debootstrap that is interrupted leaves none behind.
    let mut shell = Command::new(unshare);
    shell.args(["--mount", "sh", "-ec", RECIPE]).current_dir(&work);
    shell.env_remove("TMPDIR").env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").env("LC_ALL", "C");
    shell.envs([("SUITE", SUITE), ("MIRROR", &mirror), ("ADDRESS", Debian::ADDRESS)]);
    host(shell.env("KERNEL", kernel.root()).env("RELEASE", kernel.release())).success();
    fs::rename(work, folder).expect("the system is put in place");
    Ok(())
}

/// Where this host's APT gets [`SUITE`] from.
fn mirror() -> Result<String, Missing> {
    let mut apt = Command::new(tool("apt-get")?);
    apt.args(["indextargets", "--no-release-info", "--format", "$(REPO_URI)"]);
    let sources = host(apt.arg(format!("Release: {SUITE}")).arg("Component: main"));
    let mirror = sources.stdout().lines().next().map(str::to_owned);
    mirror.ok_or_else(|| Missing::on_this_host(format!("APT has no source for Debian {SUITE}")))
}
