//! Moves a core's registers between [`CpuState`] and KVM.
//!
//! The general and system registers and the pending events travel in the `kvm_run` page, with no
//! system call. The rest takes one call for each group, so a group is written only if it changed.
#![allow(unsafe_code, reason = "KVM_SET_XSAVE reads a buffer whose size depends on the host")]

use anyhow::{Context, Result, anyhow, ensure};
use executor::bits::{cr0, msr, seg};
use executor::{CpuState, DescriptorTable, Exception, Segment, Speculation};
use kvm_bindings::{
    KVM_VCPUEVENT_VALID_NMI_PENDING, KVM_VCPUEVENT_VALID_SHADOW, KVMIO, Msrs, kvm_debugregs,
    kvm_dtable, kvm_msr_entry, kvm_regs, kvm_segment, kvm_sregs, kvm_vcpu_events, kvm_xcrs,
    kvm_xsave,
};
use kvm_ioctls::{SyncReg, VcpuFd};
use vmm_sys_util::ioctl::ioctl_with_mut_ref;
use vmm_sys_util::ioctl_ior_nr;
use zerocopy::IntoBytes;

ioctl_ior_nr!(KVM_GET_XSAVE, KVMIO, 0xA4, kvm_xsave);

type Field = fn(&mut CpuState) -> &mut u64;

/// The core MSRs that are not among KVM's system registers. TSC_AUX, which may be absent, is last.
const MSRS: [(u32, Field); 10] = [
    (msr::SYSENTER_CS, |state| &mut state.sysenter_cs),
    (msr::SYSENTER_ESP, |state| &mut state.sysenter_esp),
    (msr::SYSENTER_EIP, |state| &mut state.sysenter_eip),
    (msr::PAT, |state| &mut state.pat),
    (msr::STAR, |state| &mut state.star),
    (msr::LSTAR, |state| &mut state.lstar),
    (msr::CSTAR, |state| &mut state.cstar),
    (msr::FMASK, |state| &mut state.fmask),
    (msr::KERNEL_GS_BASE, |state| &mut state.kernel_gs_base),
    (msr::TSC_AUX, |state| &mut state.tsc_aux),
];

/// One vCPU's transfers.
pub struct Registers {
    /// What KVM holds, while the engine has the vCPU. `None` until the first transfer.
    in_kvm: Option<CpuState>,
    /// The first `core_msrs` of [`MSRS`], then the speculation controls that KVM keeps.
    msrs: Msrs,
    core_msrs: usize,
    makes_barriers: bool,
    xsave: Box<kvm_xsave>,
    supported_xcr0: u64,
}

impl Registers {
    pub fn new(vcpu: &mut VcpuFd, supported_xcr0: u64, speculation_msrs: &[u32]) -> Result<Self> {
        vcpu.sync_regs_mut().sregs = vcpu.get_sregs().context("cannot read KVM's registers")?;
        let entry = |index| kvm_msr_entry { index, ..Default::default() };
        let entries = MSRS.map(|(index, _)| entry(index));
        let known = vcpu.get_msrs(&mut Msrs::from_entries(&entries)?)?;
        ensure!(known >= MSRS.len() - 1, "KVM lacks MSR {:#x}", MSRS[known].0);
        let mut msrs = Msrs::from_entries(&entries[..known])?;
        for &index in speculation_msrs.iter().filter(|&&index| index != msr::PRED_CMD) {
            msrs.push(entry(index))?;
        }
        Ok(Self {
            in_kvm: None,
            msrs,
            core_msrs: known,
            makes_barriers: speculation_msrs.contains(&msr::PRED_CMD),
            xsave: Box::default(),
            supported_xcr0,
        })
    }

    /// Gives `state` to KVM, with no event or shadow. Part of it waits for the next `KVM_RUN`.
    pub fn load(
        &mut self,
        vcpu: &mut VcpuFd,
        state: &mut CpuState,
        speculation: &mut Speculation,
        flush_tlb: bool,
    ) -> Result<()> {
        let old = self.in_kvm.take();
        let differs = |same: &dyn Fn(&CpuState) -> bool| !old.as_ref().is_some_and(same);

        if differs(&|old| old.xcr0 == state.xcr0) && self.supported_xcr0 != 0 {
            let mut xcrs = kvm_xcrs { nr_xcrs: 1, ..Default::default() };
            xcrs.xcrs[0].value = state.xcr0;
            vcpu.set_xcrs(&xcrs).context("KVM refused XCR0")?;
        }
        if differs(&|old| old.fpu == state.fpu && old.avx512 == state.avx512) {
            self.load_fpu(vcpu, state)?;
        }
        if differs(&|old| (old.dr, old.dr6, old.dr7) == (state.dr, state.dr6, state.dr7)) {
            let (db, dr6, dr7) = (state.dr, state.dr6, state.dr7);
            vcpu.set_debug_regs(&kvm_debugregs { db, dr6, dr7, ..Default::default() })
                .context("KVM refused the debug registers")?;
        }
        self.load_msrs(vcpu, state, speculation, old.is_none())?;

        let before = kvm_sregs { interrupt_bitmap: [0; _], ..vcpu.sync_regs_mut().sregs };
        let sregs = system_registers(state, before);
        if flush_tlb {
            // There is no call for this, but KVM flushes when a paging control changes.
            vcpu.set_sregs(&kvm_sregs { cr0: sregs.cr0 ^ cr0::WP, ..sregs })
                .context("KVM refused the system registers")?;
        }
        let page = vcpu.sync_regs_mut();
        page.sregs = sregs;
        for (register, value) in general_registers(&mut page.regs).into_iter().zip(state.gpr) {
            *register = value;
        }
        (page.regs.rip, page.regs.rflags) = (state.rip, state.rflags);
        page.events = kvm_vcpu_events {
            flags: KVM_VCPUEVENT_VALID_NMI_PENDING | KVM_VCPUEVENT_VALID_SHADOW,
            ..Default::default()
        };
        page.events.nmi.masked = state.nmi_blocked.into();
        vcpu.set_sync_dirty_reg(SyncReg::Register);
        vcpu.set_sync_dirty_reg(SyncReg::VcpuEvents);
        if flush_tlb || sregs != before {
            vcpu.set_sync_dirty_reg(SyncReg::SystemRegister);
        }
        Ok(())
    }

    /// Takes the state from KVM. A `KVM_RUN` must have finished the last exit, and the last `load`.
    /// Returns the exception or interrupt whose delivery had begun.
    pub fn store(
        &mut self,
        vcpu: &mut VcpuFd,
        state: &mut CpuState,
        speculation: &mut Speculation,
    ) -> Result<Option<Exception>> {
        show(vcpu, state);
        let undelivered = store_events(&vcpu.sync_regs_mut().events, state);
        if undelivered.is_some_and(|event| event.vector == Exception::PF) {
            // KVM moves a fault's address to CR2 only as it reports the fault, after the page's copy.
            state.cr2 = vcpu.get_sregs()?.cr2;
            vcpu.sync_regs_mut().sregs.cr2 = state.cr2;
        }

        if self.supported_xcr0 != 0 {
            state.xcr0 = vcpu.get_xcrs().context("cannot read XCR0")?.xcrs[0].value;
        }
        self.store_fpu(vcpu, state)?;
        let debug = vcpu.get_debug_regs().context("cannot read the debug registers")?;
        (state.dr, state.dr6, state.dr7) = (debug.db, debug.dr6, debug.dr7);
        vcpu.get_msrs(&mut self.msrs).context("cannot read the MSRs")?;
        let (core, controls) = self.msrs.as_slice().split_at(self.core_msrs);
        for (entry, (_, field)) in core.iter().zip(MSRS) {
            *field(state) = entry.data;
        }
        controls.iter().for_each(|entry| speculation.adopt(entry.index, entry.data));
        self.in_kvm = Some(state.clone());
        Ok(undelivered)
    }

    fn load_msrs(
        &mut self,
        vcpu: &VcpuFd,
        state: &mut CpuState,
        speculation: &mut Speculation,
        mut is_changed: bool,
    ) -> Result<()> {
        for (position, entry) in self.msrs.as_mut_slice().iter_mut().enumerate() {
            let value = match position < self.core_msrs {
                true => *MSRS[position].1(state),
                false => speculation.read(entry.index).unwrap_or(0),
            };
            is_changed |= std::mem::replace(&mut entry.data, value) != value;
        }
        if is_changed {
            set_msrs(vcpu, &self.msrs)?;
        }
        if speculation.take_barrier() && self.makes_barriers {
            let (index, data) = (msr::PRED_CMD, Speculation::IBPB);
            let barrier = kvm_msr_entry { index, data, ..Default::default() };
            set_msrs(vcpu, &Msrs::from_entries(&[barrier])?)?;
        }
        Ok(())
    }

    fn load_fpu(&mut self, vcpu: &VcpuFd, state: &CpuState) -> Result<()> {
        state.write_host_xsave(self.supported_xcr0, self.xsave.region.as_mut_bytes());
        // SAFETY: the kernel reads past `kvm_xsave` only for features that a process asks for with
        // `arch_prctl`, and this one never does.
        unsafe { vcpu.set_xsave(&self.xsave) }.context("KVM refused the FPU state")
    }

    /// `VcpuFd::get_xsave` would clear and copy 4 KiB to do this, at every sample.
    fn store_fpu(&mut self, vcpu: &VcpuFd, state: &mut CpuState) -> Result<()> {
        // SAFETY: this call writes one `kvm_xsave`, and fails if the state is larger.
        let result = unsafe { ioctl_with_mut_ref(vcpu, KVM_GET_XSAVE(), &mut *self.xsave) };
        ensure!(result == 0, "cannot read the FPU state: {}", std::io::Error::last_os_error());
        const X87_AND_SSE: u64 = 0b11;
        state.read_host_xsave(self.supported_xcr0 | X87_AND_SSE, self.xsave.region.as_bytes());
        Ok(())
    }
}

fn set_msrs(vcpu: &VcpuFd, msrs: &Msrs) -> Result<()> {
    let refused = msrs.as_slice().get(vcpu.set_msrs(msrs)?);
    refused.map_or(Ok(()), |entry| Err(anyhow!("KVM refused MSR {:#x}", entry.index)))
}

/// Copies the general and system registers from the `kvm_run` page.
pub fn show(vcpu: &mut VcpuFd, state: &mut CpuState) {
    let page = vcpu.sync_regs_mut();
    state.gpr = general_registers(&mut page.regs).map(|register| *register);
    (state.rip, state.rflags) = (page.regs.rip, page.regs.rflags);
    store_system_registers(&page.sregs, state);
}

/// In encoding order.
fn general_registers(regs: &mut kvm_regs) -> [&mut u64; 16] {
    let kvm_regs {
        rax,
        rcx,
        rdx,
        rbx,
        rsp,
        rbp,
        rsi,
        rdi,
        r8,
        r9,
        r10,
        r11,
        r12,
        r13,
        r14,
        r15,
        ..
    } = regs;
    [rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15]
}

fn system_registers(state: &CpuState, rest: kvm_sregs) -> kvm_sregs {
    let [es, cs, ss, ds, fs, gs] = state.segments.map(to_kvm);
    let table = |DescriptorTable { base, limit }| kvm_dtable { base, limit, padding: [0; _] };
    let (tr, ldt) = (to_kvm(state.tr), to_kvm(state.ldtr));
    let (gdt, idt) = (table(state.gdtr), table(state.idtr));
    let CpuState { cr0, cr2, cr3, cr4, efer, .. } = *state;
    kvm_sregs { es, cs, ss, ds, fs, gs, tr, ldt, gdt, idt, cr0, cr2, cr3, cr4, efer, ..rest }
}

fn store_system_registers(sregs: &kvm_sregs, state: &mut CpuState) {
    let table = |kvm_dtable { base, limit, .. }| DescriptorTable { base, limit };
    state.segments = [sregs.es, sregs.cs, sregs.ss, sregs.ds, sregs.fs, sregs.gs].map(from_kvm);
    // A null SS still carries the privilege level.
    state.segments[seg::SS].attributes |= u16::from(sregs.ss.dpl) << Segment::DPL_SHIFT;
    (state.tr, state.ldtr) = (from_kvm(sregs.tr), from_kvm(sregs.ldt));
    (state.gdtr, state.idtr) = (table(sregs.gdt), table(sregs.idt));
    (state.cr0, state.cr2, state.cr3) = (sregs.cr0, sregs.cr2, sregs.cr3);
    (state.cr4, state.efer) = (sregs.cr4, sregs.efer);
}

fn store_events(events: &kvm_vcpu_events, state: &mut CpuState) -> Option<Exception> {
    let kvm_vcpu_events { exception, interrupt, nmi, .. } = events;
    state.interrupt_shadow = interrupt.shadow != 0;
    state.nmi_blocked = nmi.masked != 0 || nmi.injected != 0;
    let external = |vector| Some(Exception { vector, error_code: None });
    if exception.injected != 0 || exception.pending != 0 {
        let error_code = (exception.has_error_code != 0).then_some(exception.error_code as u16);
        Some(Exception { vector: exception.nr, error_code })
    } else if nmi.injected != 0 {
        external(Exception::NMI)
    } else if interrupt.injected != 0 {
        external(interrupt.nr)
    } else {
        None
    }
}

fn to_kvm(segment: Segment) -> kvm_segment {
    let bit = |mask| u8::from(segment.has(mask));
    kvm_segment {
        base: segment.base,
        limit: segment.limit,
        selector: segment.selector,
        type_: (segment.attributes & Segment::TYPE) as u8,
        present: bit(Segment::P),
        dpl: segment.dpl(),
        db: bit(Segment::DB),
        s: bit(Segment::S),
        l: bit(Segment::L),
        g: bit(Segment::G),
        avl: bit(Segment::AVL),
        unusable: 1 - bit(Segment::P),
        padding: 0,
    }
}

fn from_kvm(segment: kvm_segment) -> Segment {
    let bit = |value: u8, mask: u16| if value != 0 { mask } else { 0 };
    let attributes = u16::from(segment.type_) & Segment::TYPE
        | u16::from(segment.dpl) << Segment::DPL_SHIFT
        | bit(segment.present, Segment::P)
        | bit(segment.db, Segment::DB)
        | bit(segment.s, Segment::S)
        | bit(segment.l, Segment::L)
        | bit(segment.g, Segment::G)
        | bit(segment.avl, Segment::AVL);
    let attributes = if segment.unusable != 0 { 0 } else { attributes };
    Segment { selector: segment.selector, base: segment.base, limit: segment.limit, attributes }
}
