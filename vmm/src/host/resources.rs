//! How much of the host this process may use.

use std::fs;
use std::path::Path;

use rustix::process::{Resource, getrlimit};

/// Where each version of cgroups is mounted, and the files that limit memory in it.
const CGROUP_V2: (&str, &[&str]) = ("sys/fs/cgroup", &["memory.max", "memory.high"]);
const CGROUP_V1: (&str, &[&str]) = ("sys/fs/cgroup/memory", &["memory.limit_in_bytes"]);

/// The CPUs that its affinity and its cgroup's quota allow.
pub fn cpus() -> u32 {
    std::thread::available_parallelism().map_or(1, |count| count.get() as u32)
}

/// The bytes of memory that the host has, or fewer if its cgroups or `ulimit` say so.
pub fn memory() -> u64 {
    let installed = rustix::system::sysinfo();
    let installed = installed.totalram * u64::from(installed.mem_unit);
    // Much of the address space goes to mappings that are never filled.
    let mapped = [Resource::As, Resource::Data].map(|limit| Some(getrlimit(limit).current? / 2));
    mapped.into_iter().chain([cgroup_memory(Path::new("/"))]).flatten().fold(installed, u64::min)
}

/// The lowest limit of the process's cgroups and those above them.
fn cgroup_memory(root: &Path) -> Option<u64> {
    let groups = fs::read_to_string(root.join("proc/self/cgroup")).ok()?;
    let limit_of = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        let (mount, files) = match controllers {
            "" => CGROUP_V2,
            _ => controllers.split(',').any(|name| name == "memory").then_some(CGROUP_V1)?,
        };
        let folders = Path::new(group).ancestors().map(|group| root.join(mount).join(group));
        let paths = folders.flat_map(|folder| files.iter().map(move |file| folder.join(file)));
        paths.filter_map(|path| fs::read_to_string(path).ok()?.trim().parse().ok()).min()
    };
    groups.lines().filter_map(limit_of).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limit(files: &[(&str, &str)]) -> Option<u64> {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        cgroup_memory(root.path())
    }

    #[test]
    fn the_lowest_limit_on_the_way_up_counts() {
        let nested = [
            ("proc/self/cgroup", "0::/a/b\n"),
            ("sys/fs/cgroup/a/b/memory.max", "max\n"),
            ("sys/fs/cgroup/a/b/memory.high", "9000\n"),
            ("sys/fs/cgroup/a/memory.max", "8000\n"),
            ("sys/fs/cgroup/other/memory.max", "1\n"),
        ];
        assert_eq!(limit(&nested), Some(8000));
        assert_eq!(limit(&nested[..2]), None);
    }

    #[test]
    fn a_container_has_its_own_group_at_the_top() {
        let files = [
            ("proc/self/cgroup", "5:cpu,cpuacct:/docker/x\n4:memory:/docker/x\n0::/\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "7000\n"),
        ];
        assert_eq!(limit(&files), Some(7000));
    }
}
