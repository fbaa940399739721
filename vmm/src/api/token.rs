//! The secret that `--api-token-file` holds.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};

const SHORTEST: usize = 16;
const LONGEST: usize = 4096;

pub struct Token(Vec<u8>);

impl Token {
    pub fn read(path: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(2 * LONGEST as u64).read_to_end(&mut bytes))
            .with_context(|| format!("cannot read {path:?} for --api-token-file"))?;
        let token = bytes.trim_ascii();
        ensure!(
            (SHORTEST..=LONGEST).contains(&token.len()) && token.iter().all(u8::is_ascii_graphic),
            "{path:?} must hold one word of {SHORTEST} to {LONGEST} printable characters; make one \
             with `head -c 24 /dev/urandom | base64`"
        );
        Ok(Self(token.into()))
    }

    /// The value of an `Authorization` header that has it.
    pub fn authorization(&self) -> String {
        format!("Bearer {}", String::from_utf8_lossy(&self.0))
    }

    /// Whether an `Authorization` header has it. The time taken does not show how near a guess was.
    pub fn is_in(&self, authorization: Option<&str>) -> bool {
        let Some((scheme, given)) = authorization.and_then(|text| text.split_once(' ')) else {
            return false;
        };
        let given = given.trim_start().as_bytes();
        let pairs = given.iter().zip(&self.0);
        let difference = pairs.fold(0, |sum, (a, b)| std::hint::black_box(sum | (a ^ b)));
        scheme.eq_ignore_ascii_case("Bearer") && given.len() == self.0.len() && difference == 0
    }
}
