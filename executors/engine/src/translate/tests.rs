//! Audits the host code made from random guest bytes, without running it.

use cpuid::{CpuModel, Features, PmuModel};
use iced_x86::{
    Code, Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, Mnemonic,
    OpAccess, Register, UsedMemory,
};

use super::LONGEST_TRANSLATION;
use super::builder::{Builder, Position, Scratch};
use super::frame::{ANCHOR, slot};
use super::runtime::Tests;
use super::store::{LARGEST_CODE, MOST_SITES, Store};
use crate::code::Key;
use crate::decode::Decoded;
use crate::fpu::HostFpu;
use crate::memory::tlb::Tables;

/// Whether a host access lies in the vCPU's own tables, whatever a 16-bit index holds.
fn is_in_tables(memory: &UsedMemory) -> bool {
    let start = (ANCHOR as u64).wrapping_add(memory.displacement());
    let reach =
        if memory.index() == Register::None { 0 } else { 0xFFFF * u64::from(memory.scale()) };
    memory.base() == Register::RSP && start + reach + 8 <= size_of::<Tables>() as u64
}

/// Checks one translation, and returns how many accesses to guest RAM it makes.
fn audit(code: &[u8], guest: &Instruction) -> usize {
    let mut factory = InstructionInfoFactory::new();
    // Whether R15 holds a base from the TLB, or that and 16 bits, until it is overwritten.
    let (mut holds_base, mut holds_address, mut accesses) = (false, false, 0);
    let (mut previous, mut has_16_bits) = (Instruction::default(), None);
    for host in Decoder::new(64, code, DecoderOptions::NONE) {
        let context = || format!("`{host}`, made from `{guest}`");
        let info = factory.info(&host);
        assert!(!host.is_invalid() && !host.is_privileged(), "{}", context());
        match host.flow_control() {
            FlowControl::Next
            | FlowControl::UnconditionalBranch
            | FlowControl::ConditionalBranch => {}
            FlowControl::Call => assert!(host.is_call_near()),
            FlowControl::IndirectCall if host.op0_register() == Register::RCX => {}
            FlowControl::Return => assert_eq!(previous.mnemonic(), Mnemonic::Push),
            _ => assert_eq!(host.memory_base(), Register::RSP),
        }
        // A short jump into the next instruction finds a way out there, through the frame.
        if (previous.is_jcx_short() || previous.is_loop())
            && previous.near_branch_target() < host.next_ip()
        {
            let hidden = &code[previous.near_branch_target() as usize..host.next_ip() as usize];
            let hidden = Decoder::new(64, hidden, DecoderOptions::NONE).decode();
            assert!(hidden.is_call_near_indirect() || hidden.is_jmp_near_indirect());
            assert_eq!(
                (hidden.memory_base(), hidden.memory_index()),
                (Register::RSP, Register::None)
            );
        }
        previous = host;
        let is_base_and_16_bits = holds_base
            && (host.memory_base(), Some(host.memory_index())) == (Register::R15, has_16_bits)
            && (host.memory_index_scale(), host.memory_displacement64()) == (1, 0);
        for memory in info.used_memory().iter().filter(|memory| !is_in_tables(memory)) {
            // No register that the guest controls has a part, so a mispredicted test reaches no further.
            let through_tlb = match (memory.base(), memory.index()) {
                (Register::R15, Register::None) => holds_address && memory.displacement() < 256,
                (base, _) => base == Register::R15 && is_base_and_16_bits,
            };
            let is_flat = matches!(memory.segment(), Register::DS | Register::SS);
            assert!(through_tlb && is_flat, "{}", context());
            accesses += 1;
        }
        let reads = [OpAccess::Read, OpAccess::CondRead];
        for written in info.used_registers().iter().filter(|used| !reads.contains(&used.access())) {
            has_16_bits.take_if(|it| *it == written.register().full_register());
            match written.register().full_register() {
                Register::RSP => {
                    use Mnemonic::{Call, Pop, Push, Pushfq, Ret};
                    let balanced = [Pushfq, Push, Pop, Call, Ret];
                    assert!(balanced.contains(&host.mnemonic()), "{}", context());
                }
                Register::R13 => assert_eq!(host.memory_base(), Register::R13, "{}", context()),
                Register::R15 => {
                    let from_r15 = host.memory_index() == Register::R15;
                    let from_tlb = host.memory_base() == Register::RSP;
                    let windows = slot!(windows).displacement as u64;
                    let from_window =
                        (windows..windows + 16 * 8).contains(&host.memory_displacement64());
                    holds_address = from_tlb && from_window
                        || host.mnemonic() == Mnemonic::Lea && is_base_and_16_bits;
                    holds_base = from_tlb && from_r15;
                }
                register => assert!(!register.is_segment_register(), "{}", context()),
            }
        }
        if host.code() == Code::Movzx_r32_rm16 && host.op1_register() != Register::None {
            has_16_bits = Some(host.op0_register().full_register());
        }
    }
    accesses
}

#[test]
fn host_code_reaches_memory_only_through_the_tlb_and_its_own_tables() {
    const PREFIXES: [&[u8]; 12] = [
        &[],
        &[0x66],
        &[0x67],
        &[0x64],
        &[0xF0],
        &[0x0F],
        &[0x4D, 0x0F],
        &[0x66, 0x0F],
        &[0xF3, 0x0F],
        &[0x66, 0x0F, 0x38],
        &[0xC4, 0x42],
        &[0xC5],
    ];
    let model = CpuModel::new(PmuModel::default(), 1, 2_000_000, Features::host());
    let host_fpu = HostFpu::new(&model.table().unwrap());
    if let Err(reason) = crate::Translation::check_host() {
        return skip::because(reason);
    }
    let mut store = Store::new(Tests::One).unwrap();
    let (mut rng, mut scratch, mut accesses) = (fastrand::Rng::with_seed(0), Scratch::default(), 0);
    for _ in 0..200_000 {
        let mut bytes = PREFIXES[rng.usize(..PREFIXES.len())].to_vec();
        bytes.resize_with(15, || rng.u8(..));
        let guest = Decoder::new(64, &bytes, DecoderOptions::NONE).decode();
        let key = Key(0).with_offset(rng.usize(..4096 - 30));
        store.tests = [Tests::Zero, Tests::One][rng.usize(..2)];
        store.entries.clear();
        let mut builder = Builder::new(&mut store, &mut scratch, &host_fpu, Position::start(key));
        builder.begin();
        builder.add_run(&[Decoded::new(&guest); 2], true);
        let times = usize::from(LONGEST_TRANSLATION) / 2;
        assert!(scratch.code.code.len() * times <= LARGEST_CODE, "{guest}");
        assert!(scratch.sites.len() * times <= MOST_SITES, "{guest}");
        accesses += audit(&scratch.code.code, &guest);
    }
    assert!(accesses > 20_000, "only {accesses} guest accesses were seen");
}
