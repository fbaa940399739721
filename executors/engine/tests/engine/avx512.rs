//! Each AVX-512 instruction in the engine, against the host's own run of it in a stub.

use choices::Rng;
use cpuid::Features;
use executor::{Exits, UserExecutor, UserExit, UserTask};
use iced_x86::{
    Code, Decoder, DecoderOptions, Encoder, EncodingKind, Instruction, OpCodeOperandKind as K,
    OpKind, Register, RoundingControl,
};
use perfvisor_engine::bits::{cr4, gpr, rflags, seg};
use perfvisor_engine::{CpuState, Exception, Exit, Segment};
use process::{HostProcess, ProcessVcpu, Zygote};

use crate::support::guest::{CODE_FRAME, Guest};
use crate::support::seeds;
use crate::support::state::{CODE, DATA, DATA_SIZE, UserState};

/// The register that a gather or a scatter takes its indices from.
const INDICES: u32 = 30;

/// A random instance of `code`, whose memory operand is at RDI.
fn instance(rng: &mut Rng, code: Code) -> Option<Vec<u8>> {
    let (info, mut instruction, mut in_memory) = (code.op_code(), Instruction::default(), false);
    instruction.set_code(code);
    let count = if info.encoding() == EncodingKind::EVEX { INDICES } else { 16 };
    for (operand, &kind) in (0..).zip(info.op_kinds()) {
        let name = format!("{kind:?}");
        let register = match &name[..3] {
            _ if name.starts_with("mem") || name.ends_with("mem") && rng.bool() => None,
            "xmm" => Some(Register::XMM0 + rng.u32(..count)),
            "ymm" => Some(Register::YMM0 + rng.u32(..count)),
            "zmm" => Some(Register::ZMM0 + rng.u32(..count)),
            "r32" => Some(Register::R8D + rng.u32(..8)),
            "r64" => Some(Register::R8 + rng.u32(..8)),
            _ if name.starts_with('k') => Some(Register::K0 + rng.u32(..8)),
            _ => {
                (kind == K::imm8).then_some(())?;
                instruction.set_op_kind(operand, OpKind::Immediate8);
                instruction.set_immediate8(rng.u8(..));
                continue;
            }
        };
        instruction.set_op_register(operand, register.unwrap_or_default());
        if register.is_none() {
            in_memory = true;
            instruction.set_op_kind(operand, OpKind::Memory);
            instruction.set_memory_base(Register::RDI);
            let first = [('x', Register::XMM0), ('y', Register::YMM0), ('z', Register::ZMM0)];
            let index =
                first.into_iter().find(|(size, _)| name.contains("vsib") && name.ends_with(*size));
            instruction
                .set_memory_index(index.map_or(Register::None, |(_, first)| first + INDICES));
        }
    }
    if info.can_use_op_mask_register() && rng.u8(..4) != 0 {
        instruction.set_op_mask(Register::K1 + rng.u32(..7));
        instruction.set_zeroing_masking(info.can_use_zeroing_masking() && rng.bool());
    }
    instruction.set_is_broadcast(in_memory && info.can_broadcast() && rng.bool());
    if !in_memory && info.can_use_rounding_control() && rng.bool() {
        instruction.set_rounding_control(RoundingControl::RoundDown);
    }
    let mut encoder = Encoder::new(64);
    encoder.encode(&instruction, CODE).ok()?;
    let bytes = encoder.take_buffer();
    (Decoder::new(64, &bytes, DecoderOptions::NONE).decode().code() == code).then_some(bytes)
}

/// Half of the operands run off the end of the data, and half of the masks select few elements.
fn scramble(rng: &mut Rng, state: &mut CpuState) {
    rng.fill(&mut state.avx512.0);
    for mask in state.avx512.0[..64].as_chunks_mut::<8>().0 {
        *mask = (u64::from_le_bytes(*mask) >> [0, 62, 63, 56][rng.usize(..4)]).to_le_bytes();
    }
    for index in state.avx512.0[576 + 64 * (INDICES as usize - 16)..][..64].as_chunks_mut::<8>().0 {
        *index = rng.u64(..256).to_le_bytes();
    }
    let end = DATA + DATA_SIZE as u64;
    state.gpr[gpr::RDI] = [DATA + 0x100, DATA + 0x100, end - 16, end][rng.usize(..4)];
    state.fpu.0[24..28].copy_from_slice(&0x1F80_u32.to_le_bytes());
    state.cr4 |= cr4::FSGSBASE;
    state.segments = [Segment::null(0, 0); 6];
    (state.segments[seg::CS], state.segments[seg::SS]) =
        (Segment::flat_code(0x33, true), Segment::flat_data(0x2B));
}

/// What an instruction can change. After a fault, only its kind counts.
fn result(guest: &Guest, fault: Option<u8>) -> impl PartialEq + use<> {
    let CpuState { gpr, rflags, fpu, avx512, .. } = &guest.cpu.state;
    let registers = [&fpu.0[24..28], &fpu.0[160..416], &fpu.0[576..], &avx512.0].concat();
    fault.map_or_else(|| Ok((*gpr, rflags & rflags::STATUS, registers, guest.data())), Err)
}

#[test]
fn avx512_instructions_match_the_host() {
    let (features, host) = (Features::host_with_avx512(), HostProcess::probe());
    let Some(host) = host.ok().filter(|_| features.avx512_layout().is_some()) else {
        return skip::because("this host has no AVX-512, or no stubs");
    };
    let (mut native, file, memory) = Guest::in_file(features);
    let mut engine = Guest::with_features(features);
    let (zygote, xcr0) = (Zygote::start(&file).unwrap(), native.cpu.state.xcr0);
    let mut stubs = ProcessVcpu::new(host, zygote, memory, native.ram.watch(), xcr0).unwrap();
    // Some VEX instructions are here for what they do to the upper halves.
    let is_wanted = |code: &Code| {
        let name = format!("{code:?}");
        ["EVEX_", "VEX_K", "VEX_Vzero", "VEX_Vpadd", "VEX_Vpmaskmov"]
            .iter()
            .any(|it| name.starts_with(it))
            && code.op_code().decoder_option() == 0
    };
    let (mut failures, mut retired) = (Vec::new(), 0);
    for seed in seeds(8) {
        let mut rng = Rng::with_seed(seed);
        let start = UserState::random(&mut rng);
        for code in Code::values().filter(is_wanted) {
            let Some(bytes) = (0..8).find_map(|_| instance(&mut rng, code)) else { continue };
            for guest in [&mut native, &mut engine] {
                guest.write(CODE_FRAME, &[&bytes[..], &[0x0F, 0x0B]].concat());
                guest.start_program(&start);
            }
            scramble(&mut rng, &mut native.cpu.state);
            engine.cpu.state = native.cpu.state.clone();

            let Guest { cpu, board, .. } = &mut native;
            let mut run = || {
                let task = UserTask { limit: None, recording: None };
                stubs
                    .run(
                        &mut cpu.vcpu.state,
                        &mut cpu.engine.flushes,
                        board,
                        task,
                        &mut Exits::default(),
                    )
                    .unwrap()
                    .exit
            };
            let exit = std::iter::repeat_with(&mut run).find(|&exit| exit != UserExit::Interrupted);
            let Guest { cpu, board, .. } = &mut engine;
            let is_lacking = std::iter::repeat_with(|| {
                let exit = cpu.engine.run_until(&mut cpu.vcpu, board, 1000, &mut |_, _| true);
                cpu.pending_exception.map(|_| matches!(exit, Exit::UnknownInstruction(_)))
            })
            .find_map(|it| it);
            let vector = engine.cpu.pending_exception.take().map(|exception| exception.vector);
            let has_run = |guest: &Guest| guest.cpu.state.rip != CODE;
            let host_fault = match exit {
                _ if has_run(&native) => None,
                Some(UserExit::Raised(exception)) => Some(exception.vector),
                _ if is_lacking == Some(true) => continue,
                _ => Some(Exception::GP),
            };
            retired += usize::from(has_run(&native));
            if result(&native, host_fault) != result(&engine, vector.filter(|_| !has_run(&engine)))
            {
                let instruction = Decoder::new(64, &bytes, DecoderOptions::NONE).decode();
                failures.push(format!("seed {seed}: {instruction}: {host_fault:?} and {vector:?}"));
            }
        }
    }
    assert!(failures.is_empty(), "{} differ:\n{}", failures.len(), failures.join("\n"));
    assert!(retired > 1000 * seeds(8).count(), "only {retired} retired");
}
