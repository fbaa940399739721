//! What is fixed about the XSAVE state components that Linux 6.12 keeps for a task.

use crate::Register::{Ebx, Ecx, Edx};
use crate::{Location, Register, leaf};

pub const PKRU: u32 = 9;
pub const PASID: u32 = 10;
pub const TILE_CONFIG: u32 = 17;
pub const TILE_DATA: u32 = 18;

/// A state component for which Linux has a structure.
#[derive(Debug)]
pub struct Known {
    /// Its bit in XCR0 or IA32_XSS, and its subleaf.
    pub index: u32,
    pub name: &'static str,
    /// The size of Linux's structure.
    pub size: u32,
    /// Its standard offset on Intel's processors and on AMD's. Supervisor state has none.
    pub offsets: Option<[u32; 2]>,
    /// The feature flag without which Linux leaves the component off.
    pub feature: (Location, u32),
    /// What Linux's log calls it now, and what older kernels called it, in lower case.
    pub log_names: [&'static str; 2],
}

const fn leaf_7(register: Register, bit: u32) -> (Location, u32) {
    (Location::new(leaf::EXTENDED_FEATURES, 0, register), 1 << bit)
}

const AVX: (Location, u32) = (Location::new(leaf::FEATURES, 0, Ecx), 1 << 28);
const MPX: (Location, u32) = leaf_7(Ebx, 14);
const AVX512F: (Location, u32) = leaf_7(Ebx, 16);
const PKU: (Location, u32) = leaf_7(Ecx, 3);
const SHADOW_STACK: (Location, u32) = leaf_7(Ecx, 7);
const ENQCMD: (Location, u32) = leaf_7(Ecx, 29);
const AMX_TILE: (Location, u32) = leaf_7(Edx, 24);

macro_rules! known {
    ($($index:literal $name:literal: $size:literal, $offsets:expr, $feature:ident, $log_names:expr;)*) => {
        &[$(Known { index: $index, name: $name, size: $size, offsets: $offsets, feature: $feature, log_names: $log_names },)*]
    };
}

pub const KNOWN: &[Known] = known! {
    2 "AVX": 256, Some([0x240, 0x240]), AVX, ["avx registers", "xfeature_ymm"];
    3 "MPX bounds": 64, Some([0x3C0, 0x3C0]), MPX, ["mpx bounds registers", "xfeature_bndregs"];
    4 "MPX CSR": 64, Some([0x400, 0x400]), MPX, ["mpx csr", "xfeature_bndcsr"];
    5 "opmask": 64, Some([0x440, 0x340]), AVX512F, ["avx-512 opmask", "xfeature_opmask"];
    6 "ZMM_Hi256": 512, Some([0x480, 0x380]), AVX512F, ["avx-512 hi256", "xfeature_zmm_hi256"];
    7 "Hi16_ZMM": 1024, Some([0x680, 0x580]), AVX512F, ["avx-512 zmm_hi256", "xfeature_hi16_zmm"];
    9 "PKRU": 8, Some([0xA80, 0x980]), PKU, ["protection keys user registers", "xfeature_pkru"];
    10 "PASID": 8, None, ENQCMD, ["pasid state", "xfeature_pasid"];
    11 "CET user": 16, None, SHADOW_STACK, ["control-flow user registers", "xfeature_cet_user"];
    17 "TILECFG": 64, Some([0xAC0, 0xAC0]), AMX_TILE, ["amx tile config", "xfeature_xtile_cfg"];
    18 "TILEDATA": 8192, Some([0xB00, 0xB00]), AMX_TILE, ["amx tile data", "xfeature_xtile_data"];
};

impl Known {
    pub fn find(index: u32) -> Option<&'static Self> {
        KNOWN.iter().find(|known| known.index == index)
    }

    pub fn is_supervisor(&self) -> bool {
        self.offsets.is_none()
    }

    /// Whether it starts on a 64-byte boundary in the compacted format.
    pub fn is_aligned(&self) -> bool {
        matches!(self.index, TILE_CONFIG | TILE_DATA)
    }
}
