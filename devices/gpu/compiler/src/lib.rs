//! Compiles WGSL and SPIR-V compute shaders for Perfvisor's virtual GPU.
//!
//! naga parses and validates the shader. The rest is here: every call is inlined, every vector is
//! split into words, and each instruction keeps the line that it came from.
//!
//! ```
//! let shader = "@group(0) @binding(0) var<storage, read_write> out: u32;
//!               @compute @workgroup_size(1) fn main() {
//!                   out = 6 * 7;
//!               }";
//! let compiled = perfvisor_gpu_compiler::compile(shader.as_bytes(), &Default::default()).unwrap();
//! assert_eq!(compiled.kernel.code[0].to_string(), "store buffer0[0], 42");
//! assert_eq!(compiled.lines[0], 3);
//! ```

mod allocate;
mod builder;
mod front;
mod layout;
mod lower;
mod optimize;
mod source;

use std::fmt;

use gpu_isa::Kernel;

/// The size of the largest shader.
pub const MAX_SHADER_BYTES: usize = 4 << 20;

/// Choices that a shader leaves open.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The entry point, if there are several.
    pub entry_point: Option<String>,
    /// Values for `override` declarations and specialisation constants, by name or by id.
    pub overrides: Vec<(String, f64)>,
}

/// A kernel, and what ties it to its source.
#[derive(Clone, Debug)]
pub struct Compiled {
    /// The entry point's name.
    pub name: String,
    /// The kernel, which is valid.
    pub kernel: Kernel,
    /// The line of each instruction, counted from 1, or 0 if it has none.
    pub lines: Vec<u32>,
    /// The text that the lines refer to. SPIR-V has it only if it was built with debug information.
    pub source: Option<String>,
    /// The buffer that each slot expects.
    pub bindings: Vec<Binding>,
}

/// A buffer that the entry point uses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Binding {
    /// The variable's name, or `GROUP.BINDING` if it has none.
    pub name: String,
    /// Whether the shader may write it.
    pub is_writable: bool,
    /// The type of each word before the runtime-sized array, or of all of them if there is none.
    pub head: Vec<WordType>,
    /// The type of each word in an element of the runtime-sized array.
    pub element: Vec<WordType>,
}

impl Binding {
    /// The type of each word of the buffer, for as long as the shader can address it.
    pub fn word_types(&self) -> impl Iterator<Item = WordType> {
        self.head.iter().chain(self.element.iter().cycle()).copied()
    }
}

/// What a shader sees a word of a buffer as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WordType {
    /// `u32`.
    Unsigned,
    /// `i32`.
    Signed,
    /// `f32`.
    Float,
    /// A gap that alignment leaves.
    Padding,
}

/// Why a shader does not compile.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    /// The reason.
    pub message: String,
    /// The place, if one is to blame.
    pub location: Option<Location>,
}

/// A place in a shader's source.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Location {
    /// The line, counted from 1.
    pub line: u32,
    /// The character in the line, counted from 1, if it is known.
    pub column: Option<u32>,
    /// The line's text, if it is known.
    pub text: Option<String>,
}

impl Error {
    fn new(message: impl ToString) -> Self {
        Self { message: message.to_string(), location: None }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(location) = &self.location {
            write!(f, "line {}: ", location.line)?;
        }
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// Compiles a shader, which is SPIR-V if it starts with that format's magic number, or else WGSL.
pub fn compile(shader: &[u8], options: &Options) -> Result<Compiled, Error> {
    let shader = front::read(shader, options)?;
    let program = lower::lower(&shader)?;
    let mut code = optimize::optimize(program.code);
    let registers = allocate::allocate_registers(&mut code);
    let kernel = Kernel {
        workgroup_size: shader.entry_point().workgroup_size,
        registers,
        bindings: program.bindings.len() as u32,
        shared_bytes: program.shared_bytes,
        private_bytes: program.private_bytes,
        code: code.iter().map(|step| step.instruction).collect(),
    };
    kernel.validate().map_err(|error| shader.source.error(error, shader.entry_span()))?;
    Ok(Compiled {
        name: shader.entry_point().name.clone(),
        kernel,
        lines: code.iter().map(|step| step.line).collect(),
        bindings: program.bindings,
        source: shader.source.text,
    })
}
