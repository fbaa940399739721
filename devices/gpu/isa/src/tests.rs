//! Tests of the encoding, of the validator, and of the reference page.

use super::Operand::{Literal, Register};
use super::*;

const HEADER_BYTES: usize = 32;

fn every_instruction() -> Kernel {
    let address = Address { space: Space::Buffer(1), base: Register(2), offset: 8 };
    let (destination, value) = (3, Literal(7));
    let mut code = vec![
        Instruction::Barrier,
        Instruction::Jump { target: 2 },
        Instruction::Branch { condition: Register(1), when: false, target: 0 },
        Instruction::Branch { condition: Register(1), when: true, target: 0 },
        Instruction::Special { destination, value: Special::GroupId(2) },
        Instruction::Size { destination, space: Space::Shared },
        Instruction::Load { destination, address },
        Instruction::Store { address, value },
    ];
    for &operation in Atomic::ALL {
        code.push(Instruction::Atomic { operation, destination, address, value });
    }
    for &operation in Alu::ALL {
        let mut sources = [Register(0), value, Register(3)];
        sources[operation.arity()..].fill(Operand::ZERO);
        code.push(Instruction::Alu { operation, destination, sources });
    }
    code.push(Instruction::Exit);
    let workgroup_size = [8, 4, 2];
    Kernel { workgroup_size, registers: 4, bindings: 2, shared_bytes: 64, private_bytes: 8, code }
}

#[test]
fn every_instruction_survives_encoding() {
    let kernel = every_instruction();
    assert_eq!(Kernel::decode(&kernel.encode()), Ok(kernel));
}

#[test]
fn no_bit_of_a_code_object_is_ignored() {
    let mut kernel = every_instruction();
    kernel.code.drain(9..kernel.code.len() - 2);
    let bytes = kernel.encode();
    for bit in 0..bytes.len() * 8 {
        let mut changed = bytes.clone();
        changed[bit / 8] ^= 1 << (bit % 8);
        assert_ne!(Kernel::decode(&changed).as_ref(), Ok(&kernel), "bit {bit}");
    }
}

#[test]
fn the_validator_names_each_problem() {
    let refuses = |change: fn(&mut Kernel), message: &str| {
        let mut kernel = every_instruction();
        change(&mut kernel);
        let error = Kernel::decode(&kernel.encode()).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    };
    refuses(|kernel| kernel.registers = 3, "instruction 4 names a register");
    refuses(|kernel| kernel.registers = 257, "257 registers");
    refuses(|kernel| kernel.bindings = 1, "instruction 6 names a buffer");
    refuses(|kernel| kernel.workgroup_size = [1 << 16; 3], "invocations");
    refuses(|kernel| kernel.workgroup_size[1] = 0, "empty");
    refuses(|kernel| kernel.shared_bytes = 1 << 20, "shared memory");
    refuses(|kernel| kernel.private_bytes = 6, "multiple of 4");
    refuses(|kernel| kernel.code[1] = Instruction::Jump { target: 999 }, "outside the code");
    refuses(|kernel| kernel.code.truncate(5), "does not end");
    refuses(|kernel| kernel.code.clear(), "does not end");
}

#[test]
fn the_reference_page_has_every_opcode() {
    let page = include_str!("../../../../docs/device-abi.md");
    let kernel = every_instruction();
    let bytes = kernel.encode();
    let encodings = bytes[HEADER_BYTES..].chunks(INSTRUCTION_BYTES as usize);
    for (instruction, encoding) in kernel.code.iter().zip(encodings) {
        let listing = instruction.to_string();
        let entry = format!("{:02x} `{}", encoding[0], listing.split(' ').next().unwrap());
        assert!(page.contains(&entry), "{entry}");
    }
}
