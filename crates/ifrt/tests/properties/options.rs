//! Compile options lose their paths and their devices, and nothing else.

use bytes::Bytes;
use byway_ifrt::proto::device_assignment::ComputationDevice;
use byway_ifrt::{ProgramSource, Request, proto};
use byway_protocol::{CallbackQueueId, Callbacks};
use proptest::prelude::*;
use prost::{Message, encoding};

use crate::{Wire, config, damage, damaged, parse};

const XLA_DUMP_TO: u32 = 109;

/// Fields from the future, which must pass through.
fn unknown_fields() -> impl Strategy<Value = Vec<u8>> {
    let one = (10_000..20_000u32, any::<Result<u64, Vec<u8>>>()).prop_map(|(number, value)| {
        let mut bytes = Vec::new();
        match value {
            Ok(varint) => encoding::uint64::encode(number, &varint, &mut bytes),
            Err(contents) => bytes = field(number, &contents),
        }
        bytes
    });
    prop::collection::vec(one, 0..4).prop_map(|fields| fields.concat())
}

fn field(number: u32, contents: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    encoding::bytes::encode(number, &contents.to_vec(), &mut bytes);
    bytes
}

fn overriding(name: &str, text: &str) -> Vec<u8> {
    field(7, &[field(1, name.as_bytes()), field(2, &field(1, text.as_bytes()))].concat())
}

fn options(outer: &[u8], build: &[u8], debug: &[u8]) -> Vec<u8> {
    [field(3, &[field(3, debug), build.to_vec()].concat()), outer.to_vec()].concat()
}

/// Replica `r` of partition `p` is on device `10 * r + p`.
fn assignment(replicas: i64, partitions: i64) -> Vec<u8> {
    let partition =
        |p| ComputationDevice { replica_device_ids: (0..replicas).map(|r| 10 * r + p).collect() };
    let computation_devices = (0..partitions).map(partition).collect();
    field(9, &proto::DeviceAssignment { computation_devices, ..Default::default() }.encode_to_vec())
}

fn filter(options: Vec<u8>) -> Option<(Bytes, Vec<u32>, u32, Option<Callbacks>)> {
    let data = proto::XlaCompileOptions { compile_options: options.into() }.encode_to_vec().into();
    let program =
        proto::Serialized { type_name: "xla::ifrt::XlaProgram".into(), data: Bytes::new() };
    let request = parse(Wire::CompileRequest(proto::Compile {
        program: Some(program),
        compile_options: Some(proto::Serialized { type_name: String::new(), data }),
        host_callbacks: Vec::new(),
    }));
    match request {
        Request::Compile(ProgramSource::Xla { options, devices, replicas, callbacks, .. }) => {
            Some((options, devices.iter().map(|device| device.0).collect(), replicas, callbacks))
        }
        _ => None,
    }
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn paths_devices_and_callbacks_are_taken_out_and_the_rest_stays(
        [outer, build, debug] in prop::array::uniform3(unknown_fields()),
        (replicas, partitions) in (1..4i64, 1..4i64),
        (queue, group, count) in any::<(u64, u64, u16)>(),
        overrides in Just(vec!["a", "b", "xla_dump_to", "cache_dir", "byway_callbacks"]).prop_shuffle(),
    ) {
        let value = format!("{queue}:{group}:{count}");
        let entries = |names: &[&str]| names.iter().flat_map(|n| overriding(n, &value)).collect();
        let sent = options(
            &[entries(&overrides), outer.clone()].concat(),
            &[assignment(replicas, partitions), build.clone()].concat(),
            &[&debug[..], &field(XLA_DUMP_TO, b"/etc"), &debug[..]].concat(),
        );
        let kept = options(&[outer, entries(&["a", "b"])].concat(), &build, &debug.repeat(2));
        let devices = (0..replicas).flat_map(|r| (0..partitions).map(move |p| (10 * r + p) as u32));
        let callbacks = Some(Callbacks { queue: CallbackQueueId(queue), group, count: count.into() });
        let expected = (kept.into(), devices.collect(), replicas as u32, callbacks);
        prop_assert_eq!(filter(sent), Some(expected));
    }

    #[test]
    fn damaged_options_are_refused_or_come_out_in_a_form_that_stays(
        unknown in unknown_fields(),
        damage in damage(),
    ) {
        let debug = [unknown, field(XLA_DUMP_TO, b"/etc")].concat();
        let sent = options(&overriding("byway_callbacks", "1:2:3"), &assignment(2, 2), &debug);
        if let Some((filtered, ..)) = filter(damaged(sent, &damage)) {
            prop_assert_eq!(filter(filtered.to_vec()), Some((filtered, vec![0], 1, None)));
        }
    }
}
