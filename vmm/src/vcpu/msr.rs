//! The MSRs that only hold a value: identification, MTRRs, machine checks, and the addresses of KVM's
//! clock. Any other raises #GP.

use cpuid::{CpuidTable, PHYSICAL_ADDRESS_BITS, PmuModel};
use devices::kvm_clock::{SYSTEM_TIME_MSR, WALL_CLOCK_MSR};
use vpmu::GeneralProtection;

use crate::layout::DEVICE_HOLE;

const IA32_PLATFORM_ID: u32 = 0x17;
const IA32_FEATURE_CONTROL: u32 = 0x3A;
const IA32_BIOS_SIGN_ID: u32 = 0x8B;
const MSR_PLATFORM_INFO: u32 = 0xCE;
const IA32_MTRRCAP: u32 = 0xFE;
const IA32_ARCH_CAPABILITIES: u32 = 0x10A;
const IA32_MCG_CAP: u32 = 0x179;
const IA32_MCG_STATUS: u32 = 0x17A;
const IA32_MISC_ENABLE: u32 = 0x1A0;
const IA32_MTRR_PHYSBASE0: u32 = 0x200;
const IA32_MTRR_PHYSMASK7: u32 = 0x20F;
const IA32_MTRR_DEF_TYPE: u32 = 0x2FF;
const AMD_SYSCFG: u32 = 0xC001_0010;
const AMD_HWCR: u32 = 0xC001_0015;
const AMD_NB_CFG: u32 = 0xC001_001F;
const AMD_MMIO_CFG_BASE: u32 = 0xC001_0058;

const FEATURE_CONTROL_LOCK: u64 = 1 << 0;
const MICROCODE_REVISION: u64 = 1 << 32;
const HWCR_TSC_FREQ_SEL: u64 = 1 << 24;
const MCG_STATUS_BITS: u64 = 0b111;

const MISC_FAST_STRINGS: u64 = 1 << 0;
const MISC_PERFMON_AVAILABLE: u64 = 1 << 7;
const MISC_BTS_UNAVAILABLE: u64 = 1 << 11;
const MISC_PEBS_UNAVAILABLE: u64 = 1 << 12;
/// Fast strings, thermal control, SpeedStep, MONITOR, the limit on CPUID, xTPR and XD disable.
const MISC_WRITABLE: u64 =
    MISC_FAST_STRINGS | 1 << 3 | 1 << 16 | 1 << 18 | 1 << 22 | 1 << 23 | 1 << 34;

const VARIABLE_MTRRS: usize = 8;
const MTRRCAP_WC: u64 = 1 << 10;
const MTRR_ENABLE: u64 = 1 << 11;
const MTRR_TYPE: u64 = 0xFF;
const MTRR_ADDRESS: u64 = (1 << PHYSICAL_ADDRESS_BITS) - 0x1000;
const UNCACHEABLE: u64 = 0;
const WRITE_BACK: u64 = 6;

/// One vCPU's values. Memory types are remembered, and have no effect.
#[derive(Clone, Debug)]
pub struct Msrs {
    arch_capabilities: u64,
    microcode: u64,
    is_amd: bool,
    misc_enable: u64,
    mcg_status: u64,
    mtrr_def_type: u64,
    /// PHYSBASE and PHYSMASK, in turn.
    variable_mtrrs: [u64; 2 * VARIABLE_MTRRS],
    kvm_clock: Option<[u64; 2]>,
}

impl Msrs {
    /// The values as firmware leaves them: all write-back, but for the device hole.
    pub fn new(pmu: &PmuModel, arch_capabilities: u64) -> Self {
        let perfmon = if pmu.has_counters() { MISC_PERFMON_AVAILABLE } else { 0 };
        let pebs = if pmu.has_pebs() { 0 } else { MISC_PEBS_UNAVAILABLE };
        let mut variable_mtrrs = [0; 2 * VARIABLE_MTRRS];
        variable_mtrrs[0] = DEVICE_HOLE.start | UNCACHEABLE;
        variable_mtrrs[1] =
            DEVICE_HOLE.start.wrapping_sub(DEVICE_HOLE.end) & MTRR_ADDRESS | MTRR_ENABLE;
        Self {
            arch_capabilities,
            microcode: MICROCODE_REVISION,
            is_amd: false,
            misc_enable: MISC_FAST_STRINGS | MISC_BTS_UNAVAILABLE | pebs | perfmon,
            mcg_status: 0,
            mtrr_def_type: MTRR_ENABLE | WRITE_BACK,
            variable_mtrrs,
            kvm_clock: None,
        }
    }

    /// For the processor that `cpuid` shows. A real one has its host's IA32_BIOS_SIGN_ID, by which
    /// Linux tells which of its errata are mended.
    pub fn of_processor(self, cpuid: &CpuidTable, microcode: Option<u64>) -> Self {
        Self {
            microcode: microcode.unwrap_or(self.microcode),
            is_amd: cpuid.is_amd(),
            kvm_clock: cpuid.has_kvm_clock().then_some([0; 2]),
            ..self
        }
    }

    pub fn read(&self, msr: u32) -> Result<u64, GeneralProtection> {
        Ok(match msr {
            // No CPUID faulting, no turbo ratios, and no machine-check banks.
            IA32_PLATFORM_ID | MSR_PLATFORM_INFO | IA32_MCG_CAP => 0,
            IA32_FEATURE_CONTROL => FEATURE_CONTROL_LOCK,
            IA32_BIOS_SIGN_ID => self.microcode,
            AMD_SYSCFG | AMD_NB_CFG | AMD_MMIO_CFG_BASE if self.is_amd => 0,
            AMD_HWCR if self.is_amd => HWCR_TSC_FREQ_SEL,
            IA32_MTRRCAP => MTRRCAP_WC | VARIABLE_MTRRS as u64,
            IA32_ARCH_CAPABILITIES => self.arch_capabilities,
            IA32_MCG_STATUS => self.mcg_status,
            IA32_MISC_ENABLE => self.misc_enable,
            IA32_MTRR_PHYSBASE0..=IA32_MTRR_PHYSMASK7 => {
                self.variable_mtrrs[(msr - IA32_MTRR_PHYSBASE0) as usize]
            }
            IA32_MTRR_DEF_TYPE => self.mtrr_def_type,
            WALL_CLOCK_MSR | SYSTEM_TIME_MSR => {
                self.kvm_clock.ok_or(GeneralProtection)?[(msr - WALL_CLOCK_MSR) as usize]
            }
            _ => return Err(GeneralProtection),
        })
    }

    /// The number and value of each MSR that remembers a write.
    pub fn writable(&self) -> impl Iterator<Item = (u32, u64)> {
        let mtrrs = (IA32_MTRR_PHYSBASE0..).zip(self.variable_mtrrs);
        let kvm_clock = (WALL_CLOCK_MSR..).zip(self.kvm_clock.into_iter().flatten());
        mtrrs.chain(kvm_clock).chain([
            (IA32_MTRR_DEF_TYPE, self.mtrr_def_type),
            (IA32_MISC_ENABLE, self.misc_enable),
            (IA32_MCG_STATUS, self.mcg_status),
        ])
    }

    pub fn write(&mut self, msr: u32, value: u64) -> Result<(), GeneralProtection> {
        let (register, allowed) = match msr {
            // Software clears it, and CPUID then loads the revision again.
            IA32_BIOS_SIGN_ID => return Ok(()),
            // Linux asks for extended PCI configuration through ports, and then uses ECAM.
            AMD_NB_CFG if self.is_amd => return Ok(()),
            // A write to its read-only bits is ignored.
            IA32_MISC_ENABLE => {
                self.misc_enable = self.misc_enable & !MISC_WRITABLE | value & MISC_WRITABLE;
                return Ok(());
            }
            IA32_MCG_STATUS => (&mut self.mcg_status, MCG_STATUS_BITS),
            IA32_MTRR_PHYSBASE0..=IA32_MTRR_PHYSMASK7 => {
                let low_bits = if msr.is_multiple_of(2) { MTRR_TYPE } else { MTRR_ENABLE };
                let index = (msr - IA32_MTRR_PHYSBASE0) as usize;
                (&mut self.variable_mtrrs[index], MTRR_ADDRESS | low_bits)
            }
            IA32_MTRR_DEF_TYPE => (&mut self.mtrr_def_type, MTRR_ENABLE | MTRR_TYPE),
            WALL_CLOCK_MSR | SYSTEM_TIME_MSR => {
                let registers = self.kvm_clock.as_mut().ok_or(GeneralProtection)?;
                (&mut registers[(msr - WALL_CLOCK_MSR) as usize], u64::MAX)
            }
            _ => return Err(GeneralProtection),
        };
        if value & !allowed != 0 {
            return Err(GeneralProtection);
        }
        *register = value;
        Ok(())
    }
}

#[cfg(any(test, feature = "fuzzing"))]
pub mod tests {
    use super::*;

    /// Writes of any kind. One that is refused changes nothing, and none changes another MSR.
    /// Returns how many were taken.
    pub fn fuzz(input: &[u8]) -> usize {
        let mut rng = choices::Rng::from_bytes(input);
        let mut msrs = Msrs::new(&PmuModel::default(), 0);
        let known: Vec<u32> = (0..=IA32_MTRR_DEF_TYPE).filter(|&n| msrs.read(n).is_ok()).collect();
        let mut taken = 0;
        while rng.has_input() {
            let msr = if rng.bool() { *rng.choice(&known).unwrap() } else { rng.u32(..) };
            let before = msrs.clone();
            let is_taken = msrs.write(msr, rng.u64(..) >> rng.u8(..64)).is_ok();
            assert!(!is_taken || known.contains(&msr), "{msr:#x} cannot be read back");
            let mut kept = known.iter().filter(|&&other| !is_taken || other != msr);
            assert!(kept.all(|&other| msrs.read(other) == before.read(other)), "{msr:#x}");
            taken += usize::from(is_taken);
        }
        taken
    }

    #[test]
    fn random_writes_reach_only_their_own_register() {
        assert!(choices::inputs(10, 4096).map(|input| fuzz(&input)).sum::<usize>() > 100);
    }

    #[test]
    fn writes_keep_to_the_defined_bits() {
        let mut msrs = Msrs::new(&PmuModel::default(), 0);
        assert_eq!(msrs.read(IA32_MTRR_PHYSBASE0 + 1), Ok(0xFF_C000_0800));
        assert_eq!(msrs.write(IA32_MTRR_PHYSMASK7, 0xFF_FFF0_0800), Ok(()));
        assert_eq!(msrs.write(IA32_MTRR_PHYSMASK7, 1 << 40), Err(GeneralProtection));
        assert_eq!(msrs.read(IA32_MTRR_PHYSMASK7), Ok(0xFF_FFF0_0800));

        assert_eq!(msrs.write(IA32_MISC_ENABLE, MISC_PERFMON_AVAILABLE), Ok(()));
        assert_eq!(msrs.read(IA32_MISC_ENABLE), Ok(MISC_BTS_UNAVAILABLE | MISC_PEBS_UNAVAILABLE));
        assert_eq!(msrs.write(IA32_MISC_ENABLE, u64::MAX), Ok(()));
        assert_eq!(msrs.read(IA32_MISC_ENABLE), Ok(0x4_00C5_1809));
        assert_eq!(msrs.write(IA32_ARCH_CAPABILITIES, 0), Err(GeneralProtection));
        assert_eq!(msrs.read(0x1234), Err(GeneralProtection));
        assert_eq!(msrs.write(SYSTEM_TIME_MSR, 1), Err(GeneralProtection));
    }
}
