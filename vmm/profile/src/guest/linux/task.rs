//! The task that a CPU is running: its ids, its names and its cgroup.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::Facts;
use crate::guest::{PAGE_SIZE, Space, read_u64};

const PF_KTHREAD: u32 = 0x0020_0000;
const TASK_COMM_LEN: usize = 16;
const DEEPEST_CGROUP: usize = 32;
const LONGEST_CGROUP_NAME: usize = 255;
const LONGEST_CGROUP_PATH: usize = 1024;
const MOST_CGROUPS: usize = 1024;

/// A task's name, padded with zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Comm([u8; TASK_COMM_LEN]);

impl Comm {
    fn read(kernel: &Space, address: u64) -> Option<Self> {
        let mut bytes: [u8; TASK_COMM_LEN] = kernel.bytes(address)?;
        let length = memchr::memchr(0, &bytes).unwrap_or(TASK_COMM_LEN);
        bytes[length..].fill(0);
        Some(Self(bytes))
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.0).trim_end_matches('\0').into()
    }
}

/// The ids are those of the guest's outermost PID namespace.
#[derive(Clone, Debug)]
pub struct Task {
    pub pid: u32,
    pub tid: u32,
    pub process_name: Comm,
    pub thread_name: Comm,
    pub is_kernel_thread: bool,
    /// Its path in the unified hierarchy.
    pub cgroup: Option<Arc<str>>,
    /// The address of its `mm_struct`, if that holds a whole program and the CPU is using it.
    pub mm: Option<u64>,
    /// The address just above its kernel stack.
    pub top_of_stack: Option<u64>,
}

/// The paths of cgroups, by the address and the id of their nodes.
#[derive(Default)]
pub struct CgroupPaths(FxHashMap<(u64, u64), Arc<str>>);

#[derive(Debug)]
pub struct Tasks {
    /// The distances of two per-CPU variables from the CPU's task state segment, which is one too.
    /// GS would lead to them only in the kernel, and only between its two SWAPGS.
    current: u64,
    top_of_stack: Option<u64>,
    flags: u64,
    tid: u64,
    pid: u64,
    comm: u64,
    leader: u64,
    mm: u64,
    page_tables: u64,
    start_code: u64,
    cgroups: Option<Cgroups>,
}

impl Tasks {
    pub fn new(facts: &dyn Facts) -> Option<Self> {
        let tss = facts.symbol("cpu_tss_rw")?;
        // Linux 6.2 to 6.14 gather these in one structure.
        let per_cpu = |alone, gathered| {
            let within = || Some(facts.symbol("pcpu_hot")?.wrapping_add(facts.offset(gathered)?));
            facts.symbol(alone).or_else(within).map(|address| address.wrapping_sub(tss))
        };
        Some(Self {
            current: per_cpu("current_task", "pcpu_hot.current_task")?,
            top_of_stack: per_cpu("cpu_current_top_of_stack", "pcpu_hot.top_of_stack"),
            flags: facts.offset("task_struct.flags")?,
            tid: facts.offset("task_struct.pid")?,
            pid: facts.offset("task_struct.tgid")?,
            comm: facts.offset("task_struct.comm")?,
            leader: facts.offset("task_struct.group_leader")?,
            mm: facts.offset("task_struct.mm")?,
            page_tables: facts.offset("mm_struct.pgd")?,
            start_code: facts.offset("mm_struct.start_code")?,
            cgroups: Cgroups::new(facts),
        })
    }

    /// The task of the CPU whose task state segment is at `tss`, and whose tables are `kernel`.
    pub fn current(&self, kernel: &Space, tss: u64, paths: &mut CgroupPaths) -> Option<Task> {
        let tss = kernel.physical(tss)?;
        let per_cpu = |distance: u64| read_u64(kernel.memory, tss.wrapping_add(distance));
        let task = per_cpu(self.current)?;
        let name = |task: u64| Comm::read(kernel, task.wrapping_add(self.comm));
        // In a switch the tables change before the task does, and in an exec before the program.
        let is_in_use = |&mm: &u64| {
            let root = kernel.word(mm, self.page_tables).and_then(|at| kernel.physical(at));
            root.is_some_and(|root| root | PAGE_SIZE == kernel.root | PAGE_SIZE)
                && kernel.word(mm, self.start_code).is_some_and(|start| start != 0)
        };
        Some(Task {
            pid: kernel.integer(task, self.pid)?,
            tid: kernel.integer(task, self.tid)?,
            process_name: name(kernel.pointer(task, self.leader)?)?,
            thread_name: name(task)?,
            is_kernel_thread: kernel.integer(task, self.flags)? & PF_KTHREAD != 0,
            cgroup: self.cgroups.as_ref().and_then(|cgroups| cgroups.path(kernel, task, paths)),
            mm: kernel.pointer(task, self.mm).filter(is_in_use),
            top_of_stack: self.top_of_stack.and_then(per_cpu),
        })
    }
}

#[derive(Debug)]
struct Cgroups {
    /// The pointers that lead from a task to its cgroup's `kernfs_node`.
    route: [u64; 3],
    id: u64,
    name: u64,
    parent: u64,
}

impl Cgroups {
    fn new(facts: &dyn Facts) -> Option<Self> {
        let route = ["task_struct.cgroups", "css_set.dfl_cgrp", "cgroup.kn"];
        let [set, cgroup, node] = route.map(|path| facts.offset(path));
        let parent = ["kernfs_node.parent", "kernfs_node.__parent"];
        Some(Self {
            route: [set?, cgroup?, node?],
            id: facts.offset("kernfs_node.id")?,
            name: facts.offset("kernfs_node.name")?,
            parent: parent.into_iter().find_map(|path| facts.offset(path))?,
        })
    }

    fn path(&self, kernel: &Space, task: u64, paths: &mut CgroupPaths) -> Option<Arc<str>> {
        let node = self.route.iter().try_fold(task, |at, &offset| kernel.pointer(at, offset))?;
        let key = (node, kernel.word(node, self.id)?);
        if let Some(path) = paths.0.get(&key) {
            return Some(path.clone());
        }
        let (mut path, mut node) = (String::new(), node);
        for _ in 0..DEEPEST_CGROUP {
            let Some(parent) = kernel.pointer(node, self.parent) else { break };
            let name = kernel.text(kernel.pointer(node, self.name)?, LONGEST_CGROUP_NAME)?;
            (path, node) = (format!("/{name}{path}"), parent);
        }
        path.truncate(path.floor_char_boundary(LONGEST_CGROUP_PATH));
        let path = Arc::<str>::from(if path.is_empty() { "/" } else { &path });
        if paths.0.len() >= MOST_CGROUPS {
            paths.0.clear();
        }
        paths.0.insert(key, path.clone());
        Some(path)
    }
}
