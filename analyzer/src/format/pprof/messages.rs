//! The fields that we use of pprof's `profile.proto`.
//!
//! A [`Text`] is an index into the string table. Ids count from 1, and 0 means none. The schema's
//! `int64` fields are declared unsigned: below 2^63 the two are the same on the wire.

use prost::Message;

pub type Text = u64;

#[derive(Message)]
pub struct Profile {
    #[prost(message, repeated, tag = "1")]
    pub sample_types: Vec<ValueType>,
    #[prost(message, repeated, tag = "2")]
    pub samples: Vec<Sample>,
    #[prost(message, repeated, tag = "3")]
    pub mappings: Vec<Mapping>,
    #[prost(message, repeated, tag = "4")]
    pub locations: Vec<Location>,
    #[prost(message, repeated, tag = "5")]
    pub functions: Vec<Function>,
    #[prost(string, repeated, tag = "6")]
    pub string_table: Vec<String>,
    #[prost(uint64, tag = "9")]
    pub time_nanos: u64,
    #[prost(uint64, tag = "10")]
    pub duration_nanos: u64,
    #[prost(message, optional, tag = "11")]
    pub period_type: Option<ValueType>,
    #[prost(uint64, tag = "12")]
    pub period: u64,
    #[prost(uint64, repeated, tag = "13")]
    pub comments: Vec<Text>,
    #[prost(uint64, tag = "14")]
    pub default_sample_type: Text,
}

#[derive(Message)]
pub struct ValueType {
    #[prost(uint64, tag = "1")]
    pub name: Text,
    #[prost(uint64, tag = "2")]
    pub unit: Text,
}

#[derive(Message)]
pub struct Sample {
    /// Innermost first.
    #[prost(uint64, repeated, tag = "1")]
    pub location_ids: Vec<u64>,
    /// One for each sample type.
    #[prost(uint64, repeated, tag = "2")]
    pub values: Vec<u64>,
    #[prost(message, repeated, tag = "3")]
    pub labels: Vec<Label>,
}

#[derive(Message)]
pub struct Label {
    #[prost(uint64, tag = "1")]
    pub key: Text,
    #[prost(uint64, tag = "2")]
    pub value: Text,
}

#[derive(Message)]
pub struct Mapping {
    #[prost(uint64, tag = "1")]
    pub id: u64,
    #[prost(uint64, tag = "2")]
    pub memory_start: u64,
    #[prost(uint64, tag = "3")]
    pub memory_limit: u64,
    #[prost(uint64, tag = "4")]
    pub file_offset: u64,
    #[prost(uint64, tag = "5")]
    pub filename: Text,
    #[prost(uint64, tag = "6")]
    pub build_id: Text,
    #[prost(bool, tag = "7")]
    pub has_functions: bool,
}

#[derive(Message)]
pub struct Location {
    #[prost(uint64, tag = "1")]
    pub id: u64,
    #[prost(uint64, tag = "2")]
    pub mapping_id: u64,
    #[prost(uint64, tag = "3")]
    pub address: u64,
    /// Innermost first: the inlined functions, and last the real one.
    #[prost(message, repeated, tag = "4")]
    pub lines: Vec<Line>,
}

#[derive(Message)]
pub struct Line {
    #[prost(uint64, tag = "1")]
    pub function_id: u64,
    #[prost(uint32, tag = "2")]
    pub line: u32,
}

/// It has no `system_name`, so pprof takes `name` as final and does not demangle or trim it.
#[derive(Message)]
pub struct Function {
    #[prost(uint64, tag = "1")]
    pub id: u64,
    #[prost(uint64, tag = "2")]
    pub name: Text,
    #[prost(uint64, tag = "4")]
    pub filename: Text,
}
