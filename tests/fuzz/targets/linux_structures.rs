//! What the profiler reads of a guest's kernel: BTF, tasks, mappings, the page cache, modules and ORC tables.

#![no_main]

use perfvisor_fuzz::{one_of, random_seeds, target};
use profile::fuzz::{btf, btf_seed, linux};

fn fuzz(input: &[u8]) {
    one_of(input, &[|it| _ = btf(it), |it| _ = linux(it)]);
}

target!(random_seeds(2048).chain([[vec![0], btf_seed()].concat()]), fuzz);
