//! The decoders against naive versions, and against bytes that no client would send.

mod hlo_sharding;
mod options;
mod requests;
mod store;

use byway_ifrt::proto::ifrt_request::Request as Wire;
use byway_ifrt::{Request, proto};
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

fn config() -> ProptestConfig {
    ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() }
}

fn parse(request: Wire) -> Request {
    byway_ifrt::parse(proto::IfrtRequest { request_metadata: None, request: Some(request) }).1
}

/// Places in a message, with the bytes that replace what is there.
fn damage() -> impl Strategy<Value = Vec<(Index, u8)>> {
    prop::collection::vec((any::<Index>(), prop_oneof![0..8u8, any::<u8>()]), 1..4)
}

fn damaged(mut bytes: Vec<u8>, damage: &[(Index, u8)]) -> Vec<u8> {
    let len = bytes.len();
    damage.iter().filter(|_| len > 0).for_each(|(at, byte)| bytes[at.index(len)] = *byte);
    bytes
}
