//! The seam between the machine and what executes its instructions, and the choice among those.

use anyhow::Result;
use cpuid::{CpuidTable, Features};
use devices::GuestRam;
use engine::{Cpu, Exit};

use crate::boot::Kernel;
use crate::config::{Accel, MachineConfig};
use crate::vcpu::VcpuPlatform;

/// A way of executing a whole machine.
pub trait Accelerator: Send + Sync {
    /// The CPU features that it can give the guest.
    fn features(&self) -> Features;

    /// The guest's IA32_ARCH_CAPABILITIES: the speculative attacks that cannot work under it.
    fn arch_capabilities(&self) -> u64;

    /// Makes the executor for one vCPU, on the thread that will run it.
    fn executor(&self, cpuid: &CpuidTable, platform: &VcpuPlatform) -> Result<Box<dyn Executor>>;
}

/// Executes one vCPU's instructions. HLT, INIT and SIPI are left to the machine.
pub trait Executor {
    /// Runs the guest until it halts, it cannot go on, or the platform says to stop.
    ///
    /// After [`Exit::Halted`], `cpu.state` is current enough to say which events would wake it.
    fn run(&mut self, cpu: &mut Cpu, platform: &mut VcpuPlatform) -> Result<Exit>;

    /// Puts all of the vCPU's state in `cpu`, where the machine is about to read or change it.
    fn release(&mut self, cpu: &mut Cpu, platform: &mut VcpuPlatform) -> Result<()>;
}

/// Picks the accelerator for this machine and guest.
pub fn select(
    config: &MachineConfig,
    _kernel: &Kernel,
    _ram: &GuestRam,
) -> Result<Box<dyn Accelerator>> {
    match config.accel {
        Accel::Auto | Accel::Soft => Ok(Box::new(Soft)),
    }
}

/// The engine alone.
pub struct Soft;

impl Accelerator for Soft {
    fn features(&self) -> Features {
        Features::host()
    }

    /// The engine's core has no speculation, fill buffers or predictors for a guest to attack, so
    /// the guest is spared the mitigations.
    fn arch_capabilities(&self) -> u64 {
        const RDCL_NO: u64 = 1 << 0;
        const SSB_NO: u64 = 1 << 4;
        const MDS_NO: u64 = 1 << 5;
        const IF_PSCHANGE_MC_NO: u64 = 1 << 6;
        const TAA_NO: u64 = 1 << 8;
        const SBDR_SSDP_NO: u64 = 1 << 13;
        const FBSDP_NO: u64 = 1 << 14;
        const PSDP_NO: u64 = 1 << 15;
        const BHI_NO: u64 = 1 << 20;
        const PBRSB_NO: u64 = 1 << 24;
        const GDS_NO: u64 = 1 << 26;
        const RFDS_NO: u64 = 1 << 27;
        const ITS_NO: u64 = 1 << 62;
        let data_leaks = RDCL_NO | MDS_NO | TAA_NO | GDS_NO | RFDS_NO;
        let stale_mmio_data = SBDR_SSDP_NO | FBSDP_NO | PSDP_NO;
        let mispredictions = SSB_NO | BHI_NO | PBRSB_NO | ITS_NO;
        data_leaks | stale_mmio_data | mispredictions | IF_PSCHANGE_MC_NO
    }

    fn executor(&self, _: &CpuidTable, _: &VcpuPlatform) -> Result<Box<dyn Executor>> {
        Ok(Box::new(Self))
    }
}

impl Executor for Soft {
    fn run(&mut self, cpu: &mut Cpu, platform: &mut VcpuPlatform) -> Result<Exit> {
        Ok(cpu.run(platform, u64::MAX))
    }

    /// The engine works on `cpu` itself.
    fn release(&mut self, _: &mut Cpu, _: &mut VcpuPlatform) -> Result<()> {
        Ok(())
    }
}
