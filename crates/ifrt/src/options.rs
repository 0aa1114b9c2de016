//! A client's `xla.CompileOptionsProto`, made safe and repeatable for the workers.
//!
//! The options carry the client's `XLA_FLAGS`, paths included. Those name files on another machine,
//! so they are dropped. Everything else passes through, also fields newer than this code.

use std::collections::BTreeMap;

use bytes::Bytes;
use byway_array::DeviceList;
use byway_protocol::{CallbackQueueId, Callbacks, Error, Result};

use crate::wire::{self, Field};
use crate::{array, proto};

const BUILD_OPTIONS: u32 = 3;
const OVERRIDES: u32 = 7;
const DEBUG_OPTIONS: u32 = 3;
const DEVICE_ASSIGNMENT: u32 = 9;

/// The fields of `xla.DebugOptions` that hold a path or ask for a dump.
/// `tests/core/test_schema.py` fails when jaxlib has one that is not listed here.
const DROPPED_DEBUG_OPTIONS: &[u32] = &[
    61, 109, 110, 111, 112, 113, 114, 115, 116, 118, 127, 128, 131, 132, 144, 149, 150, 151, 153,
    154, 155, 164, 182, 185, 210, 222, 223, 232, 253, 261, 290, 306, 310, 338, 377, 381, 383, 405,
    407, 427, 433, 466, 495, 498, 502, 540, 544, 554, 575, 576, 578, 579, 580, 581,
];

/// The fields of `xla.DebugOptions` that are maps, and so come in any order.
const DEBUG_MAPS: [u32; 3] = [357, 474, 500];

/// The override in which the client package names a program's callbacks: `queue:group:count`.
const CALLBACKS: &str = "byway_callbacks";

/// What the options say, and the rest of them.
pub struct Options {
    /// The options without paths, devices or callbacks.
    pub filtered: Bytes,
    /// All partitions of the first replica, then those of the next.
    pub devices: DeviceList,
    /// The number of replicas.
    pub replicas: u32,
    /// The Python callbacks that the client package kept back.
    pub callbacks: Option<Callbacks>,
}

/// Takes the device assignment and the callbacks out of the options, and drops the paths.
pub fn filter(options: &[u8]) -> Result<Options> {
    let (mut filtered, mut assignment) = (Vec::new(), None);
    // Protobuf writes a map in any order, and equal options must have equal bytes.
    let mut overrides = BTreeMap::new();
    for field in wire::fields("compile options", options)? {
        match field {
            Field { number: BUILD_OPTIONS, contents: Some(build), .. } => {
                wire::put(BUILD_OPTIONS, &filter_build(build, &mut assignment)?, &mut filtered);
            }
            Field { number: OVERRIDES, contents: Some(entry), encoded } => {
                let parts = wire::fields("compile options", entry)?;
                let part = |number| parts.iter().rfind(|f| f.number == number)?.contents;
                let name = String::from_utf8_lossy(part(1).unwrap_or_default());
                overrides.insert(name, (encoded, part(2).unwrap_or_default()));
            }
            _ => filtered.extend_from_slice(field.encoded),
        }
    }
    let callbacks = overrides.remove(CALLBACKS).map(|(_, value)| callbacks(value)).transpose()?;
    for (_, (encoded, _)) in overrides.into_iter().filter(|(name, _)| !names_a_file(name)) {
        filtered.extend_from_slice(encoded);
    }
    let (devices, replicas) = match assignment {
        Some(assignment) => devices(&assignment)?,
        None => (DeviceList::single(byway_array::DeviceId(0)), 1),
    };
    Ok(Options { filtered: filtered.into(), devices, replicas, callbacks })
}

fn filter_build(build: &[u8], assignment: &mut Option<proto::DeviceAssignment>) -> Result<Vec<u8>> {
    let mut filtered = Vec::new();
    for field in wire::fields("build options", build)? {
        match field {
            Field { number: DEVICE_ASSIGNMENT, contents: Some(bytes), .. } => {
                *assignment = Some(wire::decode("device assignment", bytes)?);
            }
            Field { number: DEBUG_OPTIONS, contents: Some(debug), .. } => {
                let mut kept = wire::fields("debug options", debug)?;
                kept.retain(|field| !DROPPED_DEBUG_OPTIONS.contains(&field.number));
                kept.sort_by_key(|f| DEBUG_MAPS.contains(&f.number).then_some(f.encoded));
                let kept: Vec<&[u8]> = kept.iter().map(|field| field.encoded).collect();
                wire::put(DEBUG_OPTIONS, &kept.concat(), &mut filtered);
            }
            _ => filtered.extend_from_slice(field.encoded),
        }
    }
    Ok(filtered)
}

fn names_a_file(option: &str) -> bool {
    let words = ["dump", "dumping", "dir", "directory", "file", "filename", "path", "load"];
    option.split('_').any(|word| words.contains(&word))
}

fn callbacks(value: &[u8]) -> Result<Callbacks> {
    let text = wire::decode::<proto::OptionOverride>(CALLBACKS, value)?.string_field;
    let parse = || {
        let mut numbers = text.split(':');
        let queue = CallbackQueueId(numbers.next()?.parse().ok()?);
        let group = numbers.next()?.parse().ok()?;
        Some(Callbacks { queue, group, count: numbers.next()?.parse::<u16>().ok()?.into() })
    };
    parse().ok_or_else(|| Error::invalid(format!("malformed {CALLBACKS} option {text:?}")))
}

fn devices(assignment: &proto::DeviceAssignment) -> Result<(DeviceList, u32)> {
    let partitions = &assignment.computation_devices;
    let replicas = partitions.first().map_or(0, |first| first.replica_device_ids.len());
    if partitions.iter().any(|partition| partition.replica_device_ids.len() != replicas) {
        return Err(Error::invalid("the device assignment is not rectangular"));
    }
    let ids = (0..replicas).flat_map(|r| partitions.iter().map(move |p| p.replica_device_ids[r]));
    Ok((array::device_ids(ids)?, replicas as u32))
}
