//! KVM as a native executor: runs one vCPU from exit to exit.

#[cfg(test)]
mod tests;

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use cpuid::CpuidTable;
use executor::bits::rflags;
use executor::{
    Clock, Exits, NativeExecutor, NativeExit, NativePlatform, Pending, Stretch, VcpuState,
};
use kvm_ioctls::{SyncReg, VcpuExit, VcpuFd};
use vpmu::Ring;

use super::kick::{Kicker, Kicks};
use super::progress::Progress;
use super::registers::{self, Registers};
use super::vm::{self, Vm};

/// A guest that stands still for this fraction of a millisecond is spinning.
const PATIENCE_DIVISOR: u64 = 5;

/// One vCPU in KVM.
pub struct KvmVcpu {
    fd: VcpuFd,
    /// Keeps the guest's RAM mapped.
    _vm: Arc<Vm>,
    registers: Registers,
    kicks: Kicks,
    progress: Progress,
    /// The host has AMD's idle HLT intercept. Only a guest that is told of another vendor has traps.
    might_skip_trap: bool,
    tsc_offset: Option<u64>,
    /// The machine's clock at which the timer will kick.
    alarm: Option<u64>,
    /// The last exit, or the last `load`, takes effect only in the next `KVM_RUN`.
    unfinished: bool,
    /// Finishing the last exit will raise #GP.
    will_fault: bool,
    /// That #GP is ours, to leave the instruction unexecuted for the engine.
    cancelled: bool,
}

impl KvmVcpu {
    /// Adds a vCPU to `vm`. Call this on the thread that will run it.
    pub fn new(vm: Arc<Vm>, apic_id: u32, cpuid: &CpuidTable, kicker: Arc<Kicker>) -> Result<Self> {
        let mut fd = vm.create_vcpu(apic_id, cpuid)?;
        Ok(Self {
            registers: Registers::new(&mut fd, cpuid.supported_xcr0(), vm.speculation_msrs())?,
            kicks: Kicks::new(&fd, kicker).context("cannot make a vCPU's timer")?,
            progress: Progress::default(),
            might_skip_trap: vm.skips_hlt_exits && !cpuid.is_amd(),
            fd,
            _vm: vm,
            tsc_offset: None,
            alarm: None,
            unfinished: false,
            will_fault: false,
            cancelled: false,
        })
    }

    /// Queues the interrupt that the guest can take now, or asks for an exit when it can. Returns
    /// false if what is pending must be left to the engine.
    fn inject(&mut self, platform: &mut dyn NativePlatform, pending: Pending) -> bool {
        // KVM may pass an NMI on to AMD's virtual NMI, from where it cannot be taken back at the
        // next hand-over. The guest would then get it twice.
        if pending.nmi {
            return false;
        }
        let page = self.fd.sync_regs_mut();
        let events = &mut page.events;
        let busy = [
            events.exception.injected,
            events.exception.pending,
            events.interrupt.injected,
            events.interrupt.shadow,
            events.nmi.injected,
        ];
        // Finishing the last exit may raise #GP or a single-step trap, which must go first.
        let is_open = page.regs.rflags & (rflags::IF | rflags::TF) == rflags::IF
            && busy == [0; 5]
            && !self.will_fault;
        let is_open = is_open || self.window_has_opened();
        // A window is a pending virtual interrupt, with which a trap's HLT might not exit.
        if pending.interrupt && !is_open && self.might_skip_trap {
            return false;
        }
        let events = &mut self.fd.sync_regs_mut().events;
        let vector = if pending.interrupt && is_open { platform.take_interrupt() } else { None };
        if let Some(vector) = vector {
            (events.interrupt.injected, events.interrupt.nr, events.interrupt.soft) =
                (1, vector, 0);
            self.fd.set_sync_dirty_reg(SyncReg::VcpuEvents);
        }
        self.fd.get_kvm_run().request_interrupt_window = (pending.interrupt && !is_open).into();
        true
    }

    /// KVM derives CPUID's APIC bit from its own copy of IA32_APIC_BASE.
    fn show_apic(&mut self, has_apic: bool) {
        const ENABLE: u64 = 1 << 11;
        let base = &mut self.fd.sync_regs_mut().sregs.apic_base;
        if (*base & ENABLE != 0) != has_apic {
            *base ^= ENABLE;
            self.fd.set_sync_dirty_reg(SyncReg::SystemRegister);
        }
    }

    fn window_has_opened(&mut self) -> bool {
        let run = self.fd.get_kvm_run();
        run.exit_reason == kvm_bindings::KVM_EXIT_IRQ_WINDOW_OPEN && run.kvm_dirty_regs == 0
    }

    /// Has the timer kick at `deadline` or before. Setting it costs as much as an exit does.
    fn set_alarm(&mut self, deadline: u64, clock: &Clock) -> Result<()> {
        if self.alarm.is_some_and(|alarm| alarm <= deadline) {
            return Ok(());
        }
        self.alarm = Some(deadline);
        self.kicks.after(clock.until(deadline)).context("cannot set a vCPU's timer")
    }

    /// One `KVM_RUN`, with the exit served if the machine can serve it. Returns the time of the exit.
    fn enter(
        &mut self,
        VcpuState { pmu, speculation, .. }: &VcpuState,
        platform: &mut dyn NativePlatform,
        exits: &mut Exits,
    ) -> Result<(NativeExit, u64)> {
        let cr8 = platform.cr8().into();
        self.fd.get_kvm_run().cr8 = cr8;
        let was_finishing = self.fd.get_kvm_run().immediate_exit != 0;
        let result = self.fd.run();
        self.kicks.ignore();
        let now = platform.clock().now();
        (self.unfinished, self.will_fault) = (result.is_ok(), false);
        let mut uncounted = 0;
        let (counter, exit) = match result {
            Err(error) if error.errno() == libc::EINTR && was_finishing => {
                (&mut uncounted, NativeExit::Served)
            }
            Err(error) if matches!(error.errno(), libc::EINTR | libc::EAGAIN) => {
                let was_timer = self.kicks.acknowledge();
                self.alarm.take_if(|_| was_timer);
                (if was_timer { &mut exits.timer } else { &mut exits.kick }, NativeExit::Served)
            }
            Err(error) => return Err(error).context("KVM cannot run the vCPU"),
            Ok(VcpuExit::IoIn(..) | VcpuExit::IoOut(..)) => {
                super::port_io::serve(&mut self.fd, platform);
                (&mut exits.port, NativeExit::Served)
            }
            Ok(VcpuExit::MmioRead(address, data)) => {
                platform.mmio_read(address, data);
                (&mut exits.mmio, NativeExit::Served)
            }
            Ok(VcpuExit::MmioWrite(address, data)) => {
                platform.mmio_write(address, data);
                (&mut exits.mmio, NativeExit::Served)
            }
            Ok(
                VcpuExit::X86Rdmsr(kvm_ioctls::ReadMsrExit { index, error, .. })
                | VcpuExit::X86Wrmsr(kvm_ioctls::WriteMsrExit { index, error, .. }),
            ) if pmu.handles_msr(index) || speculation.has(index) => {
                (*error, self.cancelled) = (1, true);
                let is_pmu = pmu.handles_msr(index);
                (
                    if is_pmu { &mut exits.pmu_msr } else { &mut exits.other_msr },
                    NativeExit::Trapped,
                )
            }
            Ok(VcpuExit::X86Rdmsr(access)) => {
                let value = platform.read_msr(access.index);
                self.will_fault = value.is_err();
                (*access.data, *access.error) = (value.unwrap_or(0), self.will_fault.into());
                (&mut exits.other_msr, NativeExit::Served)
            }
            Ok(VcpuExit::X86Wrmsr(access)) => {
                self.will_fault = platform.write_msr(access.index, access.data).is_err();
                *access.error = self.will_fault.into();
                (&mut exits.other_msr, NativeExit::Served)
            }
            Ok(VcpuExit::Hlt) => {
                self.unfinished = false;
                (&mut uncounted, NativeExit::Halted)
            }
            Ok(VcpuExit::IrqWindowOpen) => (&mut exits.interrupt_window, NativeExit::Served),
            Ok(VcpuExit::SetTpr | VcpuExit::Intr) => (&mut exits.other, NativeExit::Served),
            Ok(VcpuExit::Shutdown) => (&mut exits.other, NativeExit::TripleFault),
            Ok(VcpuExit::InternalError) => (&mut exits.emulation_failure, NativeExit::Trapped),
            Ok(exit) => bail!("KVM stopped the vCPU with {exit:x?}; try --accel soft"),
        };
        *counter += 1;
        let new_cr8 = self.fd.get_kvm_run().cr8;
        if new_cr8 != cr8 {
            platform.set_cr8(new_cr8 as u8);
        }
        Ok((exit, now))
    }
}

impl NativeExecutor for KvmVcpu {
    fn load(&mut self, vcpu: &mut VcpuState, flush_tlb: bool) -> Result<()> {
        self.unfinished = true;
        self.registers.load(&mut self.fd, &mut vcpu.state, &mut vcpu.speculation, flush_tlb)
    }

    fn run(
        &mut self,
        vcpu: &mut VcpuState,
        platform: &mut dyn NativePlatform,
        limit: Option<u64>,
        exits: &mut Exits,
    ) -> Result<Stretch> {
        self.kicks.listen();
        let pending = platform.poll();
        let (exit, ticks) = if pending.stop {
            self.kicks.ignore();
            (NativeExit::Stopped, 0)
        } else if !self.inject(platform, pending) {
            self.kicks.ignore();
            (NativeExit::Trapped, 0)
        } else {
            self.show_apic(platform.has_apic());
            let offset = platform.tsc_offset();
            if self.tsc_offset.replace(offset) != Some(offset) {
                vm::set_tsc_offset(&self.fd, offset)?;
            }
            let start = platform.clock().now();
            let shortest = self.progress.shortest_run();
            let overflow = limit.map(|ticks| start.saturating_add(ticks.max(shortest)));
            if let Some(deadline) = overflow.into_iter().chain(platform.timer_deadline()).min() {
                self.set_alarm(deadline, &platform.clock())?;
            }
            let (registers, timer_exits) = (self.fd.sync_regs_mut().regs, exits.timer);
            let (exit, end) = self.enter(vcpu, platform, exits)?;
            let has_stood_still =
                exits.timer != timer_exits && self.fd.sync_regs_mut().regs == registers;
            let patience = u64::from(platform.clock().khz()) / PATIENCE_DIVISOR;
            (exit, self.progress.count(end.saturating_sub(start), has_stood_still, patience))
        };
        let ring =
            if self.fd.sync_regs_mut().sregs.ss.dpl == 0 { Ring::Kernel } else { Ring::User };
        Ok(Stretch { exit, ticks, ring })
    }

    fn show(&mut self, vcpu: &mut VcpuState) {
        registers::show(&mut self.fd, &mut vcpu.state);
    }

    fn store(
        &mut self,
        vcpu: &mut VcpuState,
        platform: &mut dyn NativePlatform,
        exits: &mut Exits,
    ) -> Result<()> {
        // An access that spans pages, or a string instruction, can exit again as it finishes.
        self.fd.set_kvm_immediate_exit(1);
        while self.unfinished {
            self.enter(vcpu, platform, exits)?;
        }
        self.fd.set_kvm_immediate_exit(0);
        let undelivered =
            self.registers.store(&mut self.fd, &mut vcpu.state, &mut vcpu.speculation)?;
        let cancelled = std::mem::take(&mut self.cancelled);
        vcpu.pending_exception = undelivered.filter(|_| !cancelled);
        Ok(())
    }
}
