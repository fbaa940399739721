//! Maps naga's spans, which are byte offsets into what it parsed, to lines of source.

use naga::Span;

use crate::{Error, Location};

const SPIRV_MAGIC: u32 = 0x0723_0203;
const SPIRV_HEADER_WORDS: usize = 5;
const OP_SOURCE_CONTINUED: u32 = 2;
const OP_SOURCE: u32 = 3;
const OP_LINE: u32 = 8;
const OP_NO_LINE: u32 = 317;

#[derive(Default)]
pub struct Source {
    pub text: Option<String>,
    /// The offsets at which the line changes, in order, each with the new line.
    line_starts: Vec<(usize, u32)>,
    is_binary: bool,
}

impl Source {
    pub fn wgsl(text: &str) -> Self {
        let starts = [0].into_iter().chain(text.match_indices('\n').map(|(at, _)| at + 1));
        Self { text: Some(text.into()), line_starts: starts.zip(1..).collect(), is_binary: false }
    }

    pub fn is_spirv(shader: &[u8]) -> bool {
        shader.starts_with(&SPIRV_MAGIC.to_le_bytes())
    }

    /// Splits a module into its debug information, which naga drops, and the rest.
    pub fn spirv(shader: &[u8]) -> Result<(Self, Vec<u8>), Error> {
        let cut_short = || Error::new("the SPIR-V module is cut short");
        let (words, []) = shader.as_chunks::<4>() else { return Err(cut_short()) };
        let (header, mut rest) =
            words.split_at_checked(SPIRV_HEADER_WORDS).ok_or_else(cut_short)?;
        let mut module = header.concat();
        let mut source = Self { is_binary: true, ..Self::default() };
        let mut main_file = None;
        let mut continues_main_file = false;
        while let Some(&first) = rest.first() {
            let (length, opcode) =
                (u32::from_le_bytes(first) >> 16, u32::from_le_bytes(first) & 0xffff);
            let (instruction, after) =
                rest.split_at_checked(length.max(1) as usize).ok_or_else(cut_short)?;
            rest = after;
            match (opcode, &instruction[1..]) {
                (OP_SOURCE, [_language, _version, file, text @ ..]) if main_file.is_none() => {
                    main_file = Some(*file);
                    continues_main_file = true;
                    source.append_text(text);
                }
                (OP_SOURCE_CONTINUED, text) if continues_main_file => source.append_text(text),
                (OP_SOURCE | OP_SOURCE_CONTINUED, _) => continues_main_file = false,
                (OP_LINE, [file, line, _column]) if main_file.is_none_or(|main| main == *file) => {
                    source.line_starts.push((module.len(), u32::from_le_bytes(*line)));
                }
                (OP_LINE | OP_NO_LINE, _) => source.line_starts.push((module.len(), 0)),
                _ => module.extend(instruction.as_flattened()),
            }
        }
        // glslang puts a record of its options first, and then restarts the numbering.
        if let Some(text) = &mut source.text
            && text.starts_with("// OpModuleProcessed")
            && let Some((_, original)) = text.split_once("#line 1\n")
        {
            *text = original.into();
        }
        Ok((source, module))
    }

    fn append_text(&mut self, words: &[[u8; 4]]) {
        if !words.is_empty() {
            let text = String::from_utf8_lossy(words.as_flattened());
            self.text.get_or_insert_default().push_str(text.trim_end_matches('\0'));
        }
    }

    /// Where a WGSL function is declared, which naga does not keep for an entry point.
    pub fn declaration(&self, function: &str) -> Option<Span> {
        let text = self.text.as_deref().filter(|_| !self.is_binary)?;
        let start = text.find(&format!("fn {function}("))?;
        Some(Span::from(start..start + 1))
    }

    fn line_start(&self, span: Span) -> Option<(usize, u32)> {
        let offset = span.to_range()?.start;
        let after = self.line_starts.partition_point(|&(start, _)| start <= offset);
        self.line_starts[..after].last().copied().filter(|&(_, line)| line != 0)
    }

    /// The line on which `span` begins.
    pub fn line(&self, span: Span) -> Option<u32> {
        self.line_start(span).map(|(_, line)| line)
    }

    pub fn error(&self, message: impl ToString, span: Span) -> Error {
        Error { message: message.to_string(), location: self.locate(span) }
    }

    fn locate(&self, span: Span) -> Option<Location> {
        let (start, line) = self.line_start(span)?;
        let text = self.text.as_deref();
        let before = text.filter(|_| !self.is_binary).zip(span.to_range());
        let before = before.and_then(|(text, span)| text.get(start..span.start));
        Some(Location {
            line,
            column: before.map(|before| before.chars().count() as u32 + 1),
            text: text.and_then(|text| text.lines().nth(line as usize - 1)).map(Into::into),
        })
    }
}
