//! pprof's `profile.proto`, compressed with gzip.

use std::cmp::Reverse;
use std::io::{self, Write};
use std::time::{Duration, Instant, UNIX_EPOCH};

use flate2::Compression;
use flate2::write::GzEncoder;
use prost::Message;
use rustc_hash::FxHashMap;

use super::LOST;
use crate::series::{LabelSet, Series};
use crate::stacks::{self, Stack, StackProfile, Weight};
use crate::symbols::source::SourceFrame;

/// The name of all the processes that a [`Series`] has no room for.
const OTHER: &str = "[other]";

/// Which labels the samples of a pprof profile get.
#[derive(Clone, Copy)]
pub enum SampleLabels<'a> {
    /// All that is known, for a person to filter by.
    All,
    /// The process's name and cgroup, for a store that makes a series of each set.
    Bounded {
        /// The sets that the store has had so far.
        series: &'a Series,
        /// Whether the user's labels go in too. A store that has them from elsewhere would show them twice.
        with_tags: bool,
    },
}

impl StackProfile {
    /// Writes a CPU profile with the sample types that a Go program's has.
    pub fn write_pprof(&self, labels: SampleLabels, out: &mut dyn Write) -> io::Result<()> {
        let profile = self.shared.in_background(|| Builder::build(self, labels));
        let mut encoder = GzEncoder::new(out, Compression::fast());
        encoder.write_all(&profile.encode_to_vec())?;
        encoder.finish().map(drop)
    }

    /// The labels that we give each stack.
    fn own_labels(&self, labels: SampleLabels) -> Vec<Vec<(&'static str, String)>> {
        let set_of = |stack: &Stack| -> LabelSet {
            (self.root(stack), stack.origin.process.as_ref().and_then(|it| it.cgroup.clone()))
        };
        let named = |(name, cgroup): LabelSet| {
            [("comm", name)].into_iter().chain(cgroup.map(|path| ("cgroup", (*path).into())))
        };
        let SampleLabels::Bounded { series, .. } = labels else {
            let all = |stack @ Stack { origin, .. }: &Stack| {
                let ring = if origin.is_user { "user" } else { "kernel" };
                named(set_of(stack))
                    .chain([("vcpu", origin.vcpu.to_string()), ("ring", ring.into())])
                    .chain(origin.pid.map(|pid| ("pid", pid.to_string())))
                    .chain(origin.space.map(|root| ("address_space", format!("{root:#x}"))))
                    .collect()
            };
            return self.stacks.iter().map(all).collect();
        };
        let mut times = FxHashMap::<LabelSet, Duration>::default();
        self.stacks.iter().for_each(|it| *times.entry(set_of(it)).or_default() += it.weight.time);
        let admitted = series.admit(times, Instant::now());
        let sets = self.stacks.iter().map(set_of);
        let sets = sets.map(|set| if admitted.contains(&set) { set } else { (OTHER.into(), None) });
        sets.map(|set| named(set).collect()).collect()
    }

    /// For each location, the places in the source that DWARF gives.
    fn source_frames(&self) -> FxHashMap<usize, Vec<SourceFrame>> {
        let mut members = vec![Vec::new(); self.modules.len()];
        for (index, location) in self.locations.iter().enumerate() {
            location.module.inspect(|&module| members[module].push(index));
        }
        let of_module = |(module, members): (_, Vec<usize>)| {
            let addresses: Vec<_> = members.iter().map(|&it| self.locations[it].address).collect();
            members.into_iter().zip(self.shared.symbols.source_frames(module, &addresses))
        };
        self.modules.iter().zip(members).flat_map(of_module).collect()
    }
}

/// Each id is an index plus one, since zero means none.
#[derive(Default)]
struct Builder {
    profile: Profile,
    strings: FxHashMap<String, i64>,
    functions: FxHashMap<(Option<usize>, i64, i64), u64>,
    mappings: FxHashMap<(usize, u64), u64>,
}

impl Builder {
    fn build(source: &StackProfile, labels: SampleLabels) -> Profile {
        let mut builder = Self::default();
        builder.string("");
        let count = ValueType { kind: builder.string("samples"), unit: builder.string("count") };
        let time = ValueType { kind: builder.string("cpu"), unit: builder.string("nanoseconds") };
        builder.add_mappings(source);
        let mut frames = source.source_frames();
        for (index, location) in source.locations.iter().enumerate() {
            builder.add_location(source, location, frames.remove(&index).unwrap_or_default());
        }
        let given = &source.shared.settings.labels;
        let comment =
            given.iter().map(|it| builder.string(&format!("{}={}", it.key(), it.value())));
        let comment = comment.collect();
        let with_tags = !matches!(labels, SampleLabels::Bounded { with_tags: false, .. });
        let tags = given.iter().filter(|_| with_tags).map(|it| builder.label(it.key(), it.value()));
        let tags: Vec<_> = tags.collect();
        for (stack, own) in source.stacks.iter().zip(source.own_labels(labels)) {
            let own = own.iter().filter(|(key, _)| given.iter().all(|it| it.key() != *key));
            let own: Vec<_> = own.map(|(key, value)| builder.label(key, value)).collect();
            let ids = stack.locations.iter().map(|&index| index as u64 + 1).collect();
            builder.add_sample(ids, stack.weight, [&own[..], &tags].concat());
        }
        if source.lost.samples != 0 {
            let lost = stacks::Location { address: 0, module: None, name: Some(LOST.into()) };
            builder.add_location(source, &lost, Vec::new());
            builder.add_sample(vec![builder.profile.location.len() as u64], source.lost, tags);
        }
        Profile {
            sample_type: vec![count, time],
            time_nanos: nanoseconds(source.started.duration_since(UNIX_EPOCH).unwrap_or_default()),
            duration_nanos: nanoseconds(source.duration),
            period_type: Some(time),
            period: nanoseconds(Duration::from_secs(1) / source.shared.settings.hz),
            comment,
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
        modules.sort_by_key(|&(index, module)| Reverse((module.image.is_program(), times[index])));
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
                    ..Mapping::default()
                };
                self.profile.mapping.push(mapping);
                self.mappings.insert((index, segment.start), id);
            }
        }
    }

    fn add_location(
        &mut self,
        source: &StackProfile,
        location: &stacks::Location,
        mut frames: Vec<SourceFrame>,
    ) {
        let mapping = location.module.and_then(|index| {
            let segment = source.modules[index].image.header.segment(location.address)?;
            self.mappings.get(&(index, segment.start)).copied()
        });
        if let Some(id) = mapping {
            let mapping = &mut self.profile.mapping[id as usize - 1];
            // Without it, the reader looks for the names itself, by the build id.
            mapping.has_functions &= location.name.is_some() || !frames.is_empty();
            for has in [
                &mut mapping.has_filenames,
                &mut mapping.has_line_numbers,
                &mut mapping.has_inline_frames,
            ] {
                *has |= !frames.is_empty();
            }
        }
        // The outermost goes by its symbol, as in the other formats.
        let mut outermost =
            frames.pop().unwrap_or(SourceFrame { function: None, file: None, line: 0 });
        outermost.function = location.name.clone().or(outermost.function);
        let line = frames.into_iter().chain([outermost]).filter_map(
            |SourceFrame { function, file, line }| {
                let function_id =
                    self.function(location.module, &function?, &file.unwrap_or_default());
                Some(Line { function_id, line: line.into() })
            },
        );
        let line = line.collect();
        self.profile.location.push(Location {
            id: self.profile.location.len() as u64 + 1,
            mapping_id: mapping.unwrap_or(0),
            address: location.address,
            line,
        });
    }

    fn function(&mut self, module: Option<usize>, name: &str, file: &str) -> u64 {
        let (name, filename) = (self.string(name), self.string(file));
        let functions = &mut self.profile.function;
        *self.functions.entry((module, name, filename)).or_insert_with(|| {
            let id = functions.len() as u64 + 1;
            functions.push(Function { id, name, filename });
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
    #[prost(int64, repeated, tag = "13")]
    comment: Vec<i64>,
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
    #[prost(bool, tag = "8")]
    has_filenames: bool,
    #[prost(bool, tag = "9")]
    has_line_numbers: bool,
    #[prost(bool, tag = "10")]
    has_inline_frames: bool,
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
    #[prost(int64, tag = "2")]
    line: i64,
}

#[derive(Clone, PartialEq, Message)]
struct Function {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(int64, tag = "2")]
    name: i64,
    #[prost(int64, tag = "4")]
    filename: i64,
}
