//! Everything that arrives on a link, and addresses. The first byte picks the decoder.
#![no_main]

use byway_protocol::*;
use byway_transport::{Address, FrameReader, Hello};
use futures_util::FutureExt;
use serde::Serialize;
use serde::de::DeserializeOwned;

const FRAME_LIMIT: u64 = 4 << 20;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((choice, bytes)) = data.split_first() else { return };
    match choice % 15 {
        0 => frames(bytes),
        1 => address(bytes),
        2 => message::<Command>(bytes),
        3 => message::<Report>(bytes),
        4 => message::<PeerMessage>(bytes),
        5 => message::<Hello>(bytes),
        6 => message::<Registration>(bytes),
        7 => message::<Result<Welcome>>(bytes),
        8 => message::<AdminRequest>(bytes),
        9 => message::<Compiled>(bytes),
        10 => message::<Inspection>(bytes),
        11 => message::<Stats>(bytes),
        12 => message::<ColocatedCall>(bytes),
        13 => message::<Status>(bytes),
        _ => message::<ColocatedRequest>(bytes),
    }
});

fn frames(bytes: &[u8]) {
    let mut reader = FrameReader::new(bytes, FRAME_LIMIT);
    while let Ok(frame) = reader.next::<Report>().now_or_never().expect("a slice never waits") {
        assert!(frame.payload.len() < bytes.len());
        reader.has_frame();
    }
}

fn address(bytes: &[u8]) {
    if let Ok(address) = String::from_utf8_lossy(bytes).parse::<Address>() {
        assert_eq!(address.to_string().parse(), Ok(address));
    }
}

fn message<M: Serialize + DeserializeOwned>(bytes: &[u8]) {
    if let Ok(message) = decode::<M>(bytes) {
        let encoded = encode(&message);
        assert!(encoded.len() <= bytes.len());
        assert_eq!(encode(&decode::<M>(&encoded).unwrap()), encoded);
    }
}
