//! Everything that a client sends. The first byte picks a whole request, or one of the messages that
//! travel as bytes inside one and that chance would take long to wrap.
#![no_main]

use byway_array::{ArraySpec, DType, DeviceId, DeviceList, MemoryKind, Shape, ShardSpec};
use byway_ifrt::proto::ifrt_request::Request as Wire;
use byway_ifrt::{ProgramSource, Request, Responder, Response, proto};
use byway_protocol::Regroup;
use prost::Message;
use prost::bytes::Bytes;

const SHARDINGS: [&str; 5] = ["SingleDevice", "Hlo", "ConcreteEven", "Concrete", "Opaque"];

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((&choice, bytes)) = data.split_first() else { return };
    let (bytes, variant) = (Bytes::copy_from_slice(bytes), usize::from(choice / 8));
    match choice % 8 {
        0 => sharding(SHARDINGS[variant % SHARDINGS.len()], bytes),
        1 => result(bytes, variant as u32 % 8 + 1),
        2 => options(bytes),
        3 => drop(compile("CustomCallProgram", bytes, Bytes::new())),
        4 => {
            let _ = Message::decode(&bytes[..]).map(|offer| byway_ifrt::negotiate(&offer));
            let _ = byway_ifrt::StoreBody::default().take(bytes.clone(), &mut Vec::new());
            let _ = byway_ifrt::decode_strings(bytes);
        }
        _ => drop(Message::decode(bytes).map(parse)),
    }
});

fn parse(request: proto::IfrtRequest) -> Request {
    let (reply_to, request) = byway_ifrt::parse(request);
    if let Request::Regroup { how: Regroup::Reshard(specs), .. } = &request {
        specs.iter().for_each(use_spec);
    }
    Responder::default().respond(reply_to, Ok(Response::Done));
    request
}

fn parse_bare(request: Wire) -> Request {
    parse(proto::IfrtRequest { request_metadata: None, request: Some(request) })
}

fn sharding(name: &str, data: Bytes) {
    let serialized = proto::Serialized { type_name: format!("xla::ifrt::{name}Sharding"), data };
    let spec = proto::ArraySpec {
        dtype: Some(proto::DType { kind: DType::F32.ifrt_kind() }),
        shape: Some(proto::Shape { dims: vec![4, 6] }),
        sharding: Some(proto::Sharding { serialized_sharding: Some(serialized) }),
    };
    let request = proto::Respec { array_specs: vec![spec], ..Default::default() };
    parse_bare(Wire::ReshardArraysRequest(request));
}

fn result(sharding: Bytes, devices: u32) {
    let shape = Shape::new(vec![2, 3]).unwrap();
    let shard = ShardSpec { dtype: DType::F32, shape, memory: MemoryKind::Device };
    let devices = DeviceList::new((0..devices).map(DeviceId).collect()).unwrap();
    if let Ok(spec) = byway_ifrt::result_spec(&shard, Some(&sharding), &devices) {
        assert_eq!(spec.shard_spec(), Ok(shard));
        use_spec(&spec);
    }
}

/// Options that have been filtered pass the filter as they are.
fn options(options: Bytes) {
    let filter = |options| match compile("XlaProgram", Bytes::new(), options) {
        Request::Compile(ProgramSource::Xla { options, .. }) => Some(options),
        _ => None,
    };
    if let Some(filtered) = filter(options) {
        assert_eq!(filter(filtered.clone()), Some(filtered));
    }
}

fn compile(name: &str, data: Bytes, compile_options: Bytes) -> Request {
    let options = proto::XlaCompileOptions { compile_options }.encode_to_vec().into();
    parse_bare(Wire::CompileRequest(proto::Compile {
        program: Some(proto::Serialized { type_name: format!("xla::ifrt::{name}"), data }),
        compile_options: Some(proto::Serialized { type_name: String::new(), data: options }),
        host_callbacks: Vec::new(),
    }))
}

/// The controller trusts a spec that has passed the parser.
fn use_spec(spec: &ArraySpec) {
    let mut regions = (0..spec.devices().len()).filter_map(|shard| spec.region(shard));
    assert!(regions.all(|region| region.fits(spec.shape())));
    let _ = spec.shard_spec().map(|shard| shard.bytes());
    let _ = byway_array::plan_reshard(spec, spec, |device| device.0 / 2);
}
