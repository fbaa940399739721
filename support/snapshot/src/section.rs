//! The saved state of one part of a machine.

use std::collections::VecDeque;
use std::fmt::Display;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::frame::Kind;

/// What one part of a machine saves.
///
/// This is a file format: the names and types of its fields, and of theirs, are fixed once
/// released. So it is a struct of its own and never a live one. A change takes a new struct with
/// the next version, and the old one stays, to be read.
pub trait State: Serialize + DeserializeOwned {
    /// The part's name: up to 16 lower-case letters, digits and hyphens.
    const KIND: &'static str;
    /// Counts from 1, for each kind.
    const VERSION: u32;
}

/// Why a part cannot be saved or restored, in words for the user.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct StateError(String);

impl StateError {
    /// An error that reads as `reason`.
    pub fn new(reason: impl Display) -> Self {
        Self(reason.to_string())
    }
}

/// `Ok` if `condition` holds, and otherwise an error that reads as `reason`.
pub fn require(condition: bool, reason: impl Display) -> Result<(), StateError> {
    if condition { Ok(()) } else { Err(StateError::new(reason)) }
}

/// An encoded [`State`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Section {
    pub(crate) kind: Kind,
    pub(crate) version: u32,
    pub(crate) body: Vec<u8>,
}

impl Section {
    /// Encodes `state`.
    pub fn new<T: State>(state: &T) -> Self {
        let mut body = Vec::new();
        ciborium::into_writer(state, &mut body).expect("a state is plain data");
        Self { kind: const { Kind::new(T::KIND) }, version: T::VERSION, body }
    }

    /// A section with any contents, for tests and fuzzers. `kind` must be a valid one.
    pub fn from_parts(kind: &str, version: u32, body: Vec<u8>) -> Self {
        Self { kind: Kind::new(kind), version, body }
    }

    /// Which part it belongs to.
    pub fn kind(&self) -> &str {
        self.kind.as_str()
    }

    /// The version of that part's state.
    pub fn version(&self) -> u32 {
        self.version
    }

    /// The state, as CBOR.
    pub fn body(&self) -> &[u8] {
        &self.body
    }

    /// Decodes the state. Its values come from a file, so the caller checks each of them.
    pub fn decode<T: State>(&self) -> Result<T, StateError> {
        let (kind, version) = (self.kind(), self.version);
        require(kind == T::KIND, format_args!("it has {kind} where {} belongs", T::KIND))?;
        require(
            version == T::VERSION,
            format_args!(
                "its {kind} section has version {version}, and this Perfvisor reads {}; upgrade it",
                T::VERSION
            ),
        )?;
        let mut rest = self.body();
        let state = ciborium::from_reader(&mut rest).map_err(|error| {
            let cause = match error {
                // The message can quote the file.
                ciborium::de::Error::Semantic(_, message) => {
                    message.escape_debug().take(200).collect()
                }
                _ => String::from("it is not CBOR"),
            };
            StateError::new(format_args!("its {kind} section is malformed: {cause}"))
        })?;
        require(rest.is_empty(), format_args!("its {kind} section has bytes to spare"))?;
        Ok(state)
    }
}

/// A file's sections, which are restored in the order in which they were saved.
#[derive(Debug, Default)]
pub struct Sections(VecDeque<Section>);

impl Sections {
    /// Takes the next section, which is expected to hold `what`.
    pub fn take(&mut self, what: impl Display) -> Result<Section, StateError> {
        self.0.pop_front().ok_or_else(|| StateError::new(format_args!("it has no {what} section")))
    }

    /// Takes the next section if it is of this kind.
    pub fn take_optional(&mut self, kind: &str) -> Option<Section> {
        self.0.pop_front_if(|section| section.kind() == kind)
    }

    /// Takes the next section, and decodes it.
    pub fn decode<T: State>(&mut self) -> Result<T, StateError> {
        self.take(T::KIND)?.decode()
    }

    /// Fails if any is left, since the guest would lose what it holds.
    pub fn finish(self) -> Result<(), StateError> {
        self.0.front().map_or(Ok(()), |section| {
            let kind = section.kind();
            Err(StateError::new(format_args!("this machine has no place for its {kind} section")))
        })
    }
}

impl From<Vec<Section>> for Sections {
    fn from(sections: Vec<Section>) -> Self {
        Self(sections.into())
    }
}
