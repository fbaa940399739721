//! pprof's `profile.proto`, compressed with gzip.

use std::cmp::Reverse;
use std::io::{self, Write};
use std::time::{Duration, UNIX_EPOCH};

use flate2::Compression;
use flate2::write::GzEncoder;
use prost::Message;
use rustc_hash::FxHashMap;

use super::LOST;
use crate::stacks::{self, StackProfile, Weight};

impl StackProfile {
    /// Writes a CPU profile with the sample types that a Go program's has.
    pub fn write_pprof(&self, out: &mut dyn Write) -> io::Result<()> {
        let mut encoder = GzEncoder::new(out, Compression::fast());
        encoder.write_all(&Builder::build(self).encode_to_vec())?;
        encoder.finish().map(drop)
    }
}

/// Each id is an index plus one, since zero means none.
#[derive(Default)]
struct Builder {
    profile: Profile,
    strings: FxHashMap<String, i64>,
    functions: FxHashMap<(Option<usize>, i64), u64>,
    mappings: FxHashMap<(usize, u64), u64>,
}

impl Builder {
    fn build(source: &StackProfile) -> Profile {
        let mut builder = Self::default();
        builder.string("");
        let count = ValueType { kind: builder.string("samples"), unit: builder.string("count") };
        let time = ValueType { kind: builder.string("cpu"), unit: builder.string("nanoseconds") };
        builder.add_mappings(source);
        source.locations.iter().for_each(|location| builder.add_location(source, location));
        let tags = source.labels.iter().map(|label| builder.label(label.key(), label.value()));
        let tags: Vec<_> = tags.collect();
        for stack in &source.stacks {
            let own = [
                builder.label("vcpu", &stack.origin.vcpu.to_string()),
                builder.label("ring", if stack.origin.is_user { "user" } else { "kernel" }),
                builder.label("address_space", &format!("{:#x}", stack.origin.space)),
            ];
            let ids = stack.locations.iter().map(|&index| index as u64 + 1).collect();
            builder.add_sample(ids, stack.weight, [&own[..], &tags].concat());
        }
        if source.lost.samples != 0 {
            let lost = stacks::Location { address: 0, module: None, name: Some(LOST.into()) };
            builder.add_location(source, &lost);
            builder.add_sample(vec![builder.profile.location.len() as u64], source.lost, tags);
        }
        Profile {
            sample_type: vec![count, time],
            time_nanos: nanoseconds(source.started.duration_since(UNIX_EPOCH).unwrap_or_default()),
            duration_nanos: nanoseconds(source.duration),
            period_type: Some(time),
            period: nanoseconds(source.period),
            ..builder.profile
        }
    }

    fn string(&mut self, text: &str) -> i64 {
        if let Some(&index) = self.strings.get(text) {
            return index;
        }
        let index = self.profile.string_table.len() as i64;
        self.profile.string_table.push(text.into());
        self.strings.insert(text.into(), index);
        index
    }

    fn label(&mut self, key: &str, value: &str) -> Label {
        Label { key: self.string(key), text: self.string(value) }
    }

    /// The busiest program comes first, since pprof takes the first mapping for the main binary.
    fn add_mappings(&mut self, source: &StackProfile) {
        let mut times = vec![Duration::ZERO; source.modules.len()];
        for stack in &source.stacks {
            if let Some(module) = source.locations[stack.locations[0]].module {
                times[module] += stack.weight.time;
            }
        }
        let mut modules: Vec<_> = source.modules.iter().enumerate().collect();
        modules.sort_by_key(|&(index, module)| Reverse((module.image.is_program, times[index])));
        for (index, module) in modules {
            for segment in &module.image.header.code {
                let id = self.profile.mapping.len() as u64 + 1;
                let mapping = Mapping {
                    id,
                    memory_start: segment.start,
                    memory_limit: segment.end,
                    file_offset: segment.file_offset,
                    filename: self.string(&module.file()),
                    build_id: self.string(&module.identity.to_string()),
                    has_functions: true,
                };
                self.profile.mapping.push(mapping);
                self.mappings.insert((index, segment.start), id);
            }
        }
    }

    fn add_location(&mut self, source: &StackProfile, location: &stacks::Location) {
        let mapping = location.module.and_then(|index| {
            let segment = source.modules[index].image.header.segment(location.address)?;
            self.mappings.get(&(index, segment.start)).copied()
        });
        let function = location.name.as_ref().map(|name| self.function(location.module, name));
        if let (Some(id), None) = (mapping, function) {
            // This invites the reader to look for the names itself, by the build id.
            self.profile.mapping[id as usize - 1].has_functions = false;
        }
        self.profile.location.push(Location {
            id: self.profile.location.len() as u64 + 1,
            mapping_id: mapping.unwrap_or(0),
            address: location.address,
            line: function.map(|function_id| Line { function_id }).into_iter().collect(),
        });
    }

    fn function(&mut self, module: Option<usize>, name: &str) -> u64 {
        let (name, functions) = (self.string(name), &mut self.profile.function);
        *self.functions.entry((module, name)).or_insert_with(|| {
            let id = functions.len() as u64 + 1;
            functions.push(Function { id, name });
            id
        })
    }

    fn add_sample(&mut self, location_id: Vec<u64>, weight: Weight, label: Vec<Label>) {
        let value = vec![weight.samples as i64, nanoseconds(weight.time)];
        self.profile.sample.push(Sample { location_id, value, label });
    }
}

fn nanoseconds(time: Duration) -> i64 {
    time.as_nanos().try_into().unwrap_or(i64::MAX)
}

#[derive(Clone, PartialEq, Message)]
struct Profile {
    #[prost(message, repeated, tag = "1")]
    sample_type: Vec<ValueType>,
    #[prost(message, repeated, tag = "2")]
    sample: Vec<Sample>,
    #[prost(message, repeated, tag = "3")]
    mapping: Vec<Mapping>,
    #[prost(message, repeated, tag = "4")]
    location: Vec<Location>,
    #[prost(message, repeated, tag = "5")]
    function: Vec<Function>,
    #[prost(string, repeated, tag = "6")]
    string_table: Vec<String>,
    #[prost(int64, tag = "9")]
    time_nanos: i64,
    #[prost(int64, tag = "10")]
    duration_nanos: i64,
    #[prost(message, optional, tag = "11")]
    period_type: Option<ValueType>,
    #[prost(int64, tag = "12")]
    period: i64,
}

#[derive(Clone, Copy, PartialEq, Message)]
struct ValueType {
    #[prost(int64, tag = "1")]
    kind: i64,
    #[prost(int64, tag = "2")]
    unit: i64,
}

#[derive(Clone, PartialEq, Message)]
struct Sample {
    #[prost(uint64, repeated, tag = "1")]
    location_id: Vec<u64>,
    #[prost(int64, repeated, tag = "2")]
    value: Vec<i64>,
    #[prost(message, repeated, tag = "3")]
    label: Vec<Label>,
}

#[derive(Clone, Copy, PartialEq, Message)]
struct Label {
    #[prost(int64, tag = "1")]
    key: i64,
    #[prost(int64, tag = "2")]
    text: i64,
}

#[derive(Clone, PartialEq, Message)]
struct Mapping {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    memory_start: u64,
    #[prost(uint64, tag = "3")]
    memory_limit: u64,
    #[prost(uint64, tag = "4")]
    file_offset: u64,
    #[prost(int64, tag = "5")]
    filename: i64,
    #[prost(int64, tag = "6")]
    build_id: i64,
    #[prost(bool, tag = "7")]
    has_functions: bool,
}

#[derive(Clone, PartialEq, Message)]
struct Location {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    mapping_id: u64,
    #[prost(uint64, tag = "3")]
    address: u64,
    #[prost(message, repeated, tag = "4")]
    line: Vec<Line>,
}

#[derive(Clone, PartialEq, Message)]
struct Line {
    #[prost(uint64, tag = "1")]
    function_id: u64,
}

#[derive(Clone, PartialEq, Message)]
struct Function {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(int64, tag = "2")]
    name: i64,
}
