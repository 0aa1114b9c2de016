//! An upload's body against protobuf's own encoding of it.

use bytes::Bytes;
use byway_ifrt::StoreBody;
use byway_ifrt::proto::HostBufferChunk;
use proptest::prelude::*;
use proptest::sample::Index;
use prost::Message;

use crate::{config, damage, damaged};

fn framed(message: &[u8]) -> Vec<u8> {
    [&[0][..], &(message.len() as u32).to_be_bytes(), message].concat()
}

fn encoded(data: &[u8]) -> Vec<u8> {
    framed(&HostBufferChunk { data: data.to_vec().into() }.encode_to_vec())
}

fn read(body: &[u8], cuts: &[Index]) -> byway_protocol::Result<Vec<u8>> {
    let (mut rest, mut reader) = (Bytes::copy_from_slice(body), StoreBody::default());
    let mut data = Vec::new();
    for cut in cuts {
        reader.take(rest.split_to(cut.index(rest.len() + 1)), &mut data)?;
    }
    reader.take(rest, &mut data).map(|()| data.concat())
}

fn chunk() -> impl Strategy<Value = Vec<u8>> {
    let size = prop_oneof![0..3usize, 120..135usize, 16_378..16_390usize];
    (size, any::<u8>()).prop_map(|(size, seed)| (0..size).map(|n| n as u8 ^ seed).collect())
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn the_data_comes_whole_wherever_the_body_is_cut(
        chunks in prop::collection::vec(chunk(), 0..5),
        cuts in prop::collection::vec(any::<Index>(), 0..40),
    ) {
        let body: Vec<u8> = chunks.iter().flat_map(|data| encoded(data)).collect();
        prop_assert_eq!(read(&body, &cuts), Ok(chunks.concat()));
    }

    #[test]
    fn a_damaged_message_is_refused_or_read_as_protobuf_reads_it(
        data in prop::collection::vec(any::<u8>(), 1..6),
        damage in damage(),
    ) {
        let message = damaged(encoded(&data)[5..].to_vec(), &damage);
        if let Ok(data) = read(&framed(&message), &[]) && !data.is_empty() {
            prop_assert_eq!(HostBufferChunk::decode(&message[..]).unwrap().data, data);
        }
    }
}

#[test]
fn compression_and_other_fields_are_refused_by_name() {
    let refusal = |body: &[u8]| read(body, &[]).unwrap_err().to_string();
    assert!(refusal(&[1, 0, 0, 0, 3, 0x0a, 1, 7]).contains("compressed"));
    for message in [&[0x10, 1][..], &[0x0a, 1, 7, 0x10, 1], &[0x0a, 2, 7], &[0x0a, 0x80, 0x80]] {
        let body = [framed(message), encoded(b"next")].concat();
        assert!(refusal(&body).contains("other than its data"), "{message:?}");
    }
}
