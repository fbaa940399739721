//! Serves a port exit, which for a string instruction holds several accesses.
#![allow(unsafe_code, reason = "kvm-ioctls joins the accesses, and drops the size of each")]

use executor::Platform;
use kvm_bindings::{KVM_EXIT_IO, KVM_EXIT_IO_IN};
use kvm_ioctls::VcpuFd;

pub fn serve(vcpu: &mut VcpuFd, platform: &mut dyn Platform) {
    let run = vcpu.get_kvm_run();
    assert_eq!(run.exit_reason, KVM_EXIT_IO);
    // SAFETY: the exit reason selects this field of the union.
    let io = unsafe { run.__bindgen_anon_1.io };
    let size = usize::from(io.size);
    // SAFETY: the kernel put the data at this offset in the vCPU's mapping, which `vcpu` keeps.
    let data = unsafe {
        let start = std::ptr::from_mut(run).cast::<u8>().add(io.data_offset as usize);
        std::slice::from_raw_parts_mut(start, size * io.count as usize)
    };
    for access in data.chunks_exact_mut(size) {
        if u32::from(io.direction) == KVM_EXIT_IO_IN {
            platform.port_read(io.port, access);
        } else {
            platform.port_write(io.port, access);
        }
    }
}
