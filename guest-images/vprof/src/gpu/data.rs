//! What goes into a buffer, and how its words are shown.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::PathBuf;
use std::str::FromStr;

use abi::gpu::MEMORY_BYTES;
use anyhow::{Context, Result, anyhow, ensure};
use gpu_compiler::{Binding, WordType};
use zerocopy::IntoBytes;

/// The right-hand side of `--buffer NAME=DATA`.
#[derive(Clone)]
pub enum Data {
    /// A pattern, and the length of the runtime-sized array.
    Generated(Pattern, Option<u64>),
    File(PathBuf),
    Numbers(Vec<String>),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Pattern {
    Zero,
    Index,
    Random,
}

/// A buffer's first bytes. The rest of it is zero.
pub struct Contents {
    pub size: usize,
    pub bytes: Vec<u8>,
}

impl FromStr for Data {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (kind, detail) = text.split_once(':').map_or((text, None), |(a, b)| (a, Some(b)));
        let pattern = match (kind, detail) {
            ("zero", _) => Pattern::Zero,
            ("index", _) => Pattern::Index,
            ("random", _) => Pattern::Random,
            ("file", Some(path)) => return Ok(Self::File(path.into())),
            _ if text.split(',').all(|number| number.parse::<f64>().is_ok()) => {
                return Ok(Self::Numbers(text.split(',').map(Into::into).collect()));
            }
            _ => return Err("write zero, index or random[:COUNT], file:PATH, or 1,2,3".into()),
        };
        let count = detail.map(str::parse).transpose().map_err(|_| "COUNT is not a number")?;
        Ok(Self::Generated(pattern, count))
    }
}

impl Data {
    /// A runtime-sized array has `default_count` elements unless the data says otherwise.
    pub fn contents(&self, binding: &Binding, default_count: u64, seed: u64) -> Result<Contents> {
        let bytes = match self {
            Self::Generated(pattern, count) => {
                let has_array = !binding.element.is_empty();
                ensure!(has_array || count.is_none(), "its size is fixed, so give no count");
                return generate(binding, *pattern, count.unwrap_or(default_count), seed);
            }
            Self::Numbers(numbers) => parse_numbers(binding, numbers)?.as_bytes().into(),
            Self::File(path) => {
                let mut bytes = Vec::new();
                File::open(path)
                    .and_then(|file| file.take(MEMORY_BYTES + 4).read_to_end(&mut bytes))
                    .with_context(|| format!("cannot read {}", path.display()))?;
                ensure!(bytes.len().is_multiple_of(4), "the file's size is not a multiple of 4");
                bytes
            }
        };
        check_size(binding, bytes.len() as u64 / 4).map(|size| Contents { size, bytes })
    }
}

/// The size in bytes of a buffer of `words`, if that suits the shader and the GPU.
fn check_size(binding: &Binding, words: u64) -> Result<usize> {
    let least = binding.head.len() + binding.element.len();
    ensure!(words >= least as u64, "it has {words} words, and the shader needs at least {least}");
    ensure!(words <= MEMORY_BYTES / 4, "it is larger than the GPU's {} MiB", MEMORY_BYTES >> 20);
    Ok(words as usize * 4)
}

fn generate(binding: &Binding, pattern: Pattern, count: u64, seed: u64) -> Result<Contents> {
    let array_words = count.saturating_mul(binding.element.len() as u64);
    let size = check_size(binding, array_words.saturating_add(binding.head.len() as u64))?;
    let mut random = fastrand::Rng::with_seed(seed);
    let mut indices = 0_u32..;
    let word = |kind| match (kind, pattern) {
        (WordType::Padding, _) | (_, Pattern::Zero) => 0,
        (WordType::Float, Pattern::Index) => (indices.next().unwrap_or(0) as f32).to_bits(),
        (WordType::Float, Pattern::Random) => random.f32().to_bits(),
        (_, Pattern::Index) => indices.next().unwrap_or(0),
        (_, Pattern::Random) => random.u32(..),
    };
    let length = if pattern == Pattern::Zero { 0 } else { size / 4 };
    let bytes = binding.word_types().take(length).map(word).flat_map(u32::to_le_bytes).collect();
    Ok(Contents { size, bytes })
}

fn parse_numbers(binding: &Binding, numbers: &[String]) -> Result<Vec<u32>> {
    let mut numbers = numbers.iter().peekable();
    let mut words = Vec::new();
    for kind in binding.word_types() {
        let Some(text) = numbers.next_if(|_| kind != WordType::Padding) else {
            if kind != WordType::Padding {
                break;
            }
            words.push(0);
            continue;
        };
        words.push(match kind {
            WordType::Float => text.parse().map(f32::to_bits)?,
            WordType::Signed => {
                text.parse().map(i32::cast_unsigned).map_err(|_| anyhow!("{text} is not an i32"))?
            }
            _ => text.parse().map_err(|_| anyhow!("{text} is not a u32"))?,
        });
    }
    ensure!(numbers.peek().is_none(), "it has no room for the last {} numbers", numbers.len());
    Ok(words)
}

/// A word, as the shader sees it.
pub enum Value {
    Integer(i64),
    Float(f32),
}

/// The values in a buffer, without its padding.
pub fn values(binding: &Binding, words: &[u32]) -> Vec<Value> {
    let value = |(&word, kind): (&u32, WordType)| match kind {
        WordType::Unsigned => Some(Value::Integer(word.into())),
        WordType::Signed => Some(Value::Integer(word.cast_signed().into())),
        WordType::Float => Some(Value::Float(f32::from_bits(word))),
        WordType::Padding => None,
    };
    words.iter().zip(binding.word_types()).filter_map(value).collect()
}

impl Value {
    /// JSON has no infinity and no NaN, so those are `null`.
    pub fn json(&self) -> serde_json::Value {
        match *self {
            Self::Integer(value) => value.into(),
            Self::Float(value) => value.into(),
        }
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Integer(value) => write!(f, "{value}"),
            Self::Float(value) => write!(f, "{value:?}"),
        }
    }
}
