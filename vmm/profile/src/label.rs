//! A `KEY=VALUE` tag for profiles and metrics.

use std::str::FromStr;

const LONGEST_KEY: usize = 128;
const LONGEST_VALUE: usize = 1024;
/// The labels that profiles and metrics carry already, and those that mean something to Prometheus.
const TAKEN: [&str; 7] = ["vcpu", "ring", "address_space", "reason", "thread", "le", "quantile"];

/// A tag whose key is valid for Prometheus, and so for every other reader.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Label {
    key: String,
    value: String,
}

impl Label {
    /// Letters, digits and underscores.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// Any text.
    pub fn value(&self) -> &str {
        &self.value
    }
}

/// Why text is no [`Label`].
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum LabelError {
    /// There is no `=`, or nothing after it.
    #[error("expected KEY=VALUE, such as service=checkout")]
    Shape,
    /// Prometheus would refuse the key.
    #[error("a key has letters, digits and _, and starts with neither a digit nor __")]
    Key,
    /// The key is in use.
    #[error("the key {0} has a meaning already; choose another")]
    Taken(String),
    /// The key or the value is past its limit.
    #[error("a key has at most {LONGEST_KEY} bytes, and a value {LONGEST_VALUE}")]
    TooLong,
}

impl FromStr for Label {
    type Err = LabelError;

    fn from_str(text: &str) -> Result<Self, LabelError> {
        let (key, value) =
            text.split_once('=').filter(|(_, value)| !value.is_empty()).ok_or(LabelError::Shape)?;
        let is_word = key.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        if !is_word || key.starts_with("__") || !key.starts_with(|c: char| !c.is_ascii_digit()) {
            Err(LabelError::Key)
        } else if TAKEN.contains(&key) {
            Err(LabelError::Taken(key.into()))
        } else if key.len() > LONGEST_KEY || value.len() > LONGEST_VALUE {
            Err(LabelError::TooLong)
        } else {
            Ok(Self { key: key.into(), value: value.into() })
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_checked_and_values_are_free() {
        let label: Label = "_zone2=a=\"b\"\n".parse().unwrap();
        assert_eq!((label.key(), label.value()), ("_zone2", "a=\"b\"\n"));
        let long = format!("a={}", "x".repeat(LONGEST_VALUE + 1));
        for (text, error) in [
            ("zone", LabelError::Shape),
            ("zone=", LabelError::Shape),
            ("=a", LabelError::Key),
            ("2a=a", LabelError::Key),
            ("a-b=a", LabelError::Key),
            ("__address__=a", LabelError::Key),
            ("vcpu=1", LabelError::Taken("vcpu".into())),
            (&long, LabelError::TooLong),
        ] {
            assert_eq!(text.parse::<Label>(), Err(error), "{text}");
        }
    }
}
