//! Has naga parse and validate a shader, and settles its entry point and its overrides.

use naga::back::PipelineConstants;
use naga::back::pipeline_constants::process_overrides;
use naga::front::{spv, wgsl};
use naga::valid::{Capabilities, FunctionInfo, ModuleInfo, ValidationFlags, Validator};
use naga::{EntryPoint, Module, ShaderStage, Span};

use crate::source::Source;
use crate::{Error, MAX_SHADER_BYTES, Options};

/// A valid module with no overrides left.
pub struct Shader {
    pub module: Module,
    pub info: ModuleInfo,
    pub source: Source,
    entry_index: usize,
}

impl Shader {
    pub fn entry_point(&self) -> &EntryPoint {
        &self.module.entry_points[self.entry_index]
    }

    pub fn entry_info(&self) -> &FunctionInfo {
        self.info.get_entry_point(self.entry_index)
    }

    /// Where the entry point starts: the place to blame when the whole kernel is at fault.
    pub fn entry_span(&self) -> Span {
        let EntryPoint { name, function, .. } = self.entry_point();
        let body = || Span::total_span(function.body.span_iter().map(|(_, &span)| span));
        self.source.declaration(name).unwrap_or_else(body)
    }
}

pub fn read(shader: &[u8], options: &Options) -> Result<Shader, Error> {
    let (module, source) = parse(shader)?;
    // The GPU has none of these widths, but lowering can name the line that uses one and naga cannot.
    let capabilities = Capabilities::SHADER_FLOAT16
        | Capabilities::FLOAT64
        | Capabilities::SHADER_INT16
        | Capabilities::SHADER_INT64
        | Capabilities::MEMORY_DECORATION_COHERENT
        | Capabilities::MEMORY_DECORATION_VOLATILE;
    let info = Validator::new(ValidationFlags::all(), capabilities).validate(&module);
    let info = info.map_err(|error| {
        // The spans go from the outside in.
        let span = error.spans().last().map_or(Span::UNDEFINED, |&(span, _)| span);
        source.error(with_causes(error.as_inner()), span)
    })?;

    let name = choose_entry_point(&module, options)?;
    let constants = constants(&module, options)?;
    let (module, info) =
        process_overrides(&module, &info, Some((ShaderStage::Compute, name)), &constants)
            .map_err(|error| Error::new(with_causes(&error)))?;
    let is_chosen = |entry: &EntryPoint| entry.stage == ShaderStage::Compute && entry.name == name;
    let entry_index = module.entry_points.iter().position(is_chosen).expect("naga keeps it");
    Ok(Shader { module: module.into_owned(), info: info.into_owned(), source, entry_index })
}

fn parse(shader: &[u8]) -> Result<(Module, Source), Error> {
    if shader.len() > MAX_SHADER_BYTES {
        return Err(Error::new(format!("the shader is over {} MiB", MAX_SHADER_BYTES >> 20)));
    }
    if Source::is_spirv(shader) {
        let (source, words) = Source::spirv(shader)?;
        let module = spv::parse_u8_slice(&words, &spv::Options::default());
        return Ok((module.map_err(|error| Error::new(with_causes(&error)))?, source));
    }
    let text = str::from_utf8(shader)
        .map_err(|_| Error::new("the shader is neither SPIR-V nor WGSL in UTF-8"))?;
    let source = Source::wgsl(text);
    let module = wgsl::parse_str(text).map_err(|error| {
        let span = error.labels().next().map_or(Span::UNDEFINED, |(span, _)| span);
        let message: Vec<_> = [error.message()].into_iter().chain(error.notes()).collect();
        source.error(message.join("; "), span)
    })?;
    Ok((module, source))
}

fn with_causes(error: &dyn std::error::Error) -> String {
    match error.source() {
        Some(cause) => format!("{error}: {}", with_causes(cause)),
        None => error.to_string(),
    }
}

fn choose_entry_point<'a>(module: &'a Module, options: &Options) -> Result<&'a str, Error> {
    let compute = module.entry_points.iter().filter(|entry| entry.stage == ShaderStage::Compute);
    let names: Vec<_> = compute.map(|entry| entry.name.as_str()).collect();
    let list = names.join(", ");
    match (&options.entry_point, &names[..]) {
        (_, []) => Err(Error::new("the shader has no compute entry point")),
        (None, [only]) => Ok(only),
        (None, _) => Err(Error::new(format!("choose one of the entry points: {list}"))),
        (Some(wanted), _) => names.iter().copied().find(|name| name == wanted).ok_or_else(|| {
            Error::new(format!("there is no entry point `{wanted}`; the shader has: {list}"))
        }),
    }
}

/// naga knows an override by its id if it has one, and only otherwise by its name.
fn constants(module: &Module, options: &Options) -> Result<PipelineConstants, Error> {
    let key = |wanted: &String| {
        module.overrides.iter().find_map(|(_, declared)| {
            let id = declared.id.map(|id| id.to_string());
            let is_wanted = [&declared.name, &id].iter().any(|key| key.as_ref() == Some(wanted));
            is_wanted.then(|| id.unwrap_or_else(|| wanted.clone()))
        })
    };
    let constant = |(name, value): &(String, f64)| match key(name) {
        Some(key) => Ok((key, *value)),
        None => Err(Error::new(format!("the shader has no override `{name}`"))),
    };
    options.overrides.iter().map(constant).collect()
}
