//! The registers that gdb sees. One table gives their description and their order on the wire.

use std::fmt::Write;
use std::sync::LazyLock;

use engine::bits::gpr::{RAX, RBP, RBX, RCX, RDI, RDX, RSI, RSP};
use engine::bits::{rflags, seg};
use engine::{CpuState, FpuState};
use gdbstub::arch::Arch;

/// Places in the legacy XSAVE area.
const FPU_STATUS: usize = 2;
const FPU_TAGS: usize = 4;
const FPU_STACK: usize = 32;
const VECTOR_SIZE: usize = 16;
/// The bits of RFLAGS that a debugger may change. VM would need a mode that the engine lacks.
const FREE_FLAGS: u64 = {
    use rflags::*;
    STATUS | TF | IF | DF | IOPL | NT | RF | AC | ID
};

const FLAGS_TYPE: &str = r#"<flags id="x86_flags" size="4">
<field name="CF" start="0" end="0"/><field name="PF" start="2" end="2"/>
<field name="AF" start="4" end="4"/><field name="ZF" start="6" end="6"/>
<field name="SF" start="7" end="7"/><field name="TF" start="8" end="8"/>
<field name="IF" start="9" end="9"/><field name="DF" start="10" end="10"/>
<field name="OF" start="11" end="11"/><field name="NT" start="14" end="14"/>
<field name="RF" start="16" end="16"/><field name="AC" start="18" end="18"/>
<field name="ID" start="21" end="21"/></flags>"#;

/// The views of an XMM register: the name that gdb's users know, the element, and how many.
const VECTOR_VIEWS: [(&str, &str, u32); 6] = [
    ("v4_float", "ieee_single", 4),
    ("v2_double", "ieee_double", 2),
    ("v16_int8", "int8", 16),
    ("v8_int16", "int16", 8),
    ("v4_int32", "int32", 4),
    ("v2_int64", "int64", 2),
];

#[derive(Clone, Copy)]
enum Place {
    General(usize),
    Rip,
    Flags,
    Base(usize),
    /// An offset and a length in the XSAVE image.
    Fpu(usize, usize),
    Tags,
    Mxcsr,
    /// Changing these takes the checks and side effects of an instruction.
    Selector(usize),
    System(fn(&CpuState) -> u64),
}

struct Register {
    name: String,
    size: usize,
    kind: &'static str,
    place: Place,
}

struct Feature {
    name: &'static str,
    types: String,
    registers: Vec<Register>,
}

static FEATURES: LazyLock<[Feature; 5]> = LazyLock::new(|| {
    let feature = |name, types, registers| Feature { name, types, registers };
    let vectors = |name: fn(usize) -> String, kind, start| {
        let place = move |n| Place::Fpu(start + n * VECTOR_SIZE, VECTOR_SIZE);
        (0..16).map(move |n| register(name(n), VECTOR_SIZE, kind, place(n)))
    };
    let sse = vectors(|n| format!("xmm{n}"), "vec128", FpuState::XMM).chain([register(
        "mxcsr",
        4,
        "int",
        Place::Mxcsr,
    )]);
    let avx = vectors(|n| format!("ymm{n}h"), "uint128", FpuState::YMM_HIGH);
    let bases = [("fs_base", seg::FS), ("gs_base", seg::GS)]
        .map(|(name, segment)| register(name, 8, "int", Place::Base(segment)));
    let system = |name, read| register(name, 8, "int", Place::System(read));
    let system = vec![
        system("k_gs_base", |state| state.kernel_gs_base),
        system("cr0", |state| state.cr0),
        system("cr2", |state| state.cr2),
        system("cr3", |state| state.cr3),
        system("cr4", |state| state.cr4),
        system("efer", |state| state.efer),
    ];
    [
        feature("org.gnu.gdb.i386.core", FLAGS_TYPE.into(), core_registers()),
        feature("org.gnu.gdb.i386.sse", vector_type(), sse.collect()),
        feature("org.gnu.gdb.i386.avx", String::new(), avx.collect()),
        feature("org.gnu.gdb.i386.segments", String::new(), bases.into()),
        feature("perfvisor.system", String::new(), system),
    ]
});

fn register(name: impl Into<String>, size: usize, kind: &'static str, place: Place) -> Register {
    Register { name: name.into(), size, kind, place }
}

fn core_registers() -> Vec<Register> {
    let general = |name: String, kind, index| register(name, 8, kind, Place::General(index));
    let data = [("rax", RAX), ("rbx", RBX), ("rcx", RCX), ("rdx", RDX), ("rsi", RSI), ("rdi", RDI)];
    let mut all = Vec::from(data.map(|(name, index)| general(name.into(), "int64", index)));
    all.extend([("rbp", RBP), ("rsp", RSP)].map(|(name, at)| general(name.into(), "data_ptr", at)));
    all.extend((8..16).map(|n| general(format!("r{n}"), "int64", n)));
    all.push(register("rip", 8, "code_ptr", Place::Rip));
    all.push(register("eflags", 4, "x86_flags", Place::Flags));

    let segments = [seg::CS, seg::SS, seg::DS, seg::ES, seg::FS, seg::GS].map(Place::Selector);
    let selectors = ["cs", "ss", "ds", "es", "fs", "gs"].into_iter().zip(segments);
    all.extend(selectors.map(|(name, place)| register(name, 4, "int32", place)));

    let stack = |n| Place::Fpu(FPU_STACK + n * VECTOR_SIZE, 10);
    all.extend((0..8).map(|n| register(format!("st{n}"), 10, "i387_ext", stack(n))));
    let control = [
        ("fctrl", Place::Fpu(0, 2)),
        ("fstat", Place::Fpu(FPU_STATUS, 2)),
        ("ftag", Place::Tags),
        ("fiseg", Place::Fpu(12, 4)),
        ("fioff", Place::Fpu(8, 4)),
        ("foseg", Place::Fpu(20, 4)),
        ("fooff", Place::Fpu(16, 4)),
        ("fop", Place::Fpu(6, 2)),
    ];
    all.extend(control.map(|(name, place)| register(name, 4, "int", place)));
    all
}

fn vector_type() -> String {
    let (mut vectors, mut fields) = (String::new(), String::new());
    for (name, element, count) in VECTOR_VIEWS {
        let _ = write!(vectors, r#"<vector id="{name}" type="{element}" count="{count}"/>"#);
        let _ = write!(fields, r#"<field name="{name}" type="{name}"/>"#);
    }
    format!(r#"{vectors}<union id="vec128">{fields}<field name="uint128" type="uint128"/></union>"#)
}

static DESCRIPTION: LazyLock<String> = LazyLock::new(|| {
    let mut xml = String::from(r#"<target version="1.0"><architecture>i386:x86-64</architecture>"#);
    for Feature { name, types, registers } in &*FEATURES {
        let _ = write!(xml, r#"<feature name="{name}">{types}"#);
        for Register { name, size, kind, .. } in registers {
            let _ = write!(xml, r#"<reg name="{name}" bitsize="{}" type="{kind}"/>"#, 8 * size);
        }
        xml.push_str("</feature>");
    }
    xml + "</target>"
});

fn all() -> impl Iterator<Item = &'static Register> {
    FEATURES.iter().flat_map(|feature| &feature.registers)
}

fn number(bytes: &[u8]) -> u128 {
    bytes.iter().rev().fold(0, |number, &byte| number << 8 | u128::from(byte))
}

impl Place {
    fn read(self, state: &CpuState) -> u128 {
        let fpu = &state.fpu.0;
        match self {
            Self::General(index) => state.gpr[index].into(),
            Self::Rip => state.rip.into(),
            Self::Flags => state.rflags.into(),
            Self::Base(segment) => state.segments[segment].base.into(),
            Self::Fpu(start, length) => number(&fpu[start..][..length]),
            // The image has a bit for each register in use. gdb wants two, both set if it is empty.
            Self::Tags => {
                (0..8).filter(|n| fpu[FPU_TAGS] >> n & 1 == 0).map(|n| 3 << (2 * n)).sum()
            }
            Self::Mxcsr => Self::Fpu(FpuState::MXCSR, 4).read(state),
            Self::Selector(segment) => state.segments[segment].selector.into(),
            Self::System(read) => read(state).into(),
        }
    }

    /// Refuses a value that no core could hold, since the host's would refuse it less kindly.
    fn write(self, state: &mut CpuState, value: u128) -> Option<()> {
        let word = value as u64;
        let address = Some(word).filter(|&word| ((word << 16) as i64 >> 16) as u64 == word);
        match self {
            Self::General(index) => state.gpr[index] = word,
            Self::Rip => (state.rip, state.halted) = (address?, false),
            Self::Flags if (word ^ state.rflags) & !FREE_FLAGS == 0 => state.rflags = word,
            Self::Base(segment) => state.segments[segment].base = address?,
            Self::Fpu(start, length) => {
                state.fpu.0[start..][..length].copy_from_slice(&value.to_le_bytes()[..length]);
            }
            Self::Tags => {
                let in_use = (0..8).filter(|n| value >> (2 * n) & 3 != 3);
                state.fpu.0[FPU_TAGS] = in_use.map(|n| 1 << n).sum();
            }
            Self::Mxcsr if value >> 16 == 0 => Self::Fpu(FpuState::MXCSR, 4).write(state, value)?,
            Self::Flags | Self::Mxcsr | Self::Selector(_) | Self::System(_) => return None,
        }
        Some(())
    }
}

/// The values of all the registers, in the table's order.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Registers(Vec<u128>);

impl Registers {
    pub fn of(state: &CpuState) -> Self {
        Self(all().map(|register| register.place.read(state)).collect())
    }

    /// Makes all the changes, or if one is refused, none.
    pub fn apply(&self, state: &mut CpuState) -> Option<()> {
        let mut changed = state.clone();
        for (register, &value) in all().zip(&self.0) {
            if register.place.read(state) != value {
                register.place.write(&mut changed, value)?;
            }
        }
        *state = changed;
        Some(())
    }
}

impl gdbstub::arch::Registers for Registers {
    type ProgramCounter = u64;

    fn pc(&self) -> u64 {
        let rip = all().zip(&self.0).find(|(register, _)| matches!(register.place, Place::Rip));
        rip.map_or(0, |(_, &value)| value as u64)
    }

    fn gdb_serialize(&self, mut write: impl FnMut(Option<u8>)) {
        for (register, value) in all().zip(&self.0) {
            value.to_le_bytes()[..register.size].iter().for_each(|&byte| write(Some(byte)));
        }
    }

    fn gdb_deserialize(&mut self, mut bytes: &[u8]) -> Result<(), ()> {
        let values = all().map(|register| bytes.split_off(..register.size).map(number));
        self.0 = values.collect::<Option<_>>().ok_or(())?;
        if bytes.is_empty() { Ok(()) } else { Err(()) }
    }
}

/// gdb cannot change architecture in mid-session, so 16-bit and 32-bit code get this one too.
pub enum X86_64 {}

impl Arch for X86_64 {
    type Usize = u64;
    type Registers = Registers;
    type BreakpointKind = usize;
    type RegId = ();

    fn target_description_xml() -> Option<&'static str> {
        Some(&DESCRIPTION)
    }
}
