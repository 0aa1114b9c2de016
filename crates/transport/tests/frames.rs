//! Frames survive any split of the stream, and no bytes make the reader panic.

use bytes::Bytes;
use byway_protocol::*;
use byway_transport::*;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tokio::io::AsyncReadExt;

fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(future)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn frames_keep_their_order_however_they_are_queued(
        ways in prop::collection::vec((0..3u8, any::<bool>()), 1..20),
    ) {
        block_on(async {
            let (near, far) = tokio::io::duplex(1 << 10);
            let outbox = Outbox::new(near);
            for (number, &(way, pauses)) in ways.iter().enumerate() {
                let mut frame = Vec::new();
                encode_frame(&number, 0, &mut frame);
                match way {
                    0 => outbox.send(&number),
                    1 => outbox.send_later(&number),
                    _ => outbox.send_shared(frame.into()),
                }
                if pauses {
                    tokio::task::yield_now().await;
                }
            }
            outbox.flush();
            let mut reader = FrameReader::new(far, u64::MAX);
            for number in 0..ways.len() {
                assert_eq!(reader.next::<usize>().await.unwrap().message, number);
            }
        });
    }

    #[test]
    fn frames_arrive_whole_aligned_and_in_order(
        frames in prop::collection::vec((any::<String>(), prop::collection::vec(any::<u8>(), 0..300)), 1..8),
        pipe in 1..100usize,
        bulk: bool,
    ) {
        block_on(async {
            let (near, far) = tokio::io::duplex(pipe);
            let outbox = Outbox::new(near);
            for (message, payload) in &frames {
                match bulk {
                    true => drop(outbox.send_bulk(message, Bytes::copy_from_slice(payload))),
                    false => outbox.send_with(message, payload),
                }
            }
            drop(outbox);
            let mut reader = FrameReader::new(far, u64::MAX);
            for (message, payload) in &frames {
                let frame = reader.next::<String>().await.unwrap();
                assert_eq!((&frame.message, &frame.payload[..]), (message, &payload[..]));
                assert!(payload.is_empty() || frame.payload.as_ptr().addr().is_multiple_of(64));
            }
            assert_eq!(reader.next::<String>().await.unwrap_err().code, Code::Unavailable);
        });
    }

    #[test]
    fn fragments_keep_every_frame_and_the_order_of_each_lane(
        frames in prop::collection::vec((0..4u8, 0..200usize, 0..200usize, any::<bool>()), 1..20),
        (pipe, fragment, bulk) in (1..100usize, 1..150usize, any::<bool>()),
    ) {
        block_on(async {
            let (near, far) = tokio::io::duplex(pipe);
            let outbox = Outbox::with_urgent_lane(near, fragment);
            let mut lanes = [Vec::new(), Vec::new()];
            for (number, &(way, header, payload, pauses)) in frames.iter().enumerate() {
                let message = (number, "h".repeat(header));
                let payload = Bytes::from_iter((number..).take(payload).map(|byte| byte as u8));
                match way {
                    0 => outbox.send_urgent(&message),
                    _ if bulk => drop(outbox.send_bulk(&message, payload.clone())),
                    1 => {
                        let mut frame = Vec::new();
                        encode_frame(&message, payload.len(), &mut frame);
                        outbox.send_shared([&frame, &payload[..]].concat().into());
                    }
                    _ => outbox.send_with(&message, &payload),
                }
                let payload = if way == 0 { Bytes::new() } else { payload };
                lanes[usize::from(way == 0)].push((message, payload));
                if pauses {
                    tokio::task::yield_now().await;
                }
            }
            drop(outbox);
            let (mut reader, mut got) = (FrameReader::new(far, u64::MAX), [Vec::new(), Vec::new()]);
            let mut newest = None;
            while let Ok(Frame { message, payload }) = reader.next::<(usize, String)>().await {
                assert!(payload.is_empty() || payload.as_ptr().addr().is_multiple_of(64));
                assert!(!reader.was_urgent() || newest < Some(message.0), "an urgent one was passed");
                newest = newest.max(Some(message.0));
                got[usize::from(reader.was_urgent())].push((message, payload));
            }
            assert_eq!(got, lanes);
        });
    }

    #[test]
    fn a_header_of_any_bytes_is_refused_or_encodes_to_no_more(
        header in prop::collection::vec(prop_oneof![0..16u8, any::<u8>()], 0..60),
    ) {
        if let Ok(command) = decode::<Command>(&header) {
            prop_assert!(encode(&command).len() <= header.len());
        }
        if let Ok(report) = decode::<Report>(&header) {
            prop_assert!(encode(&report).len() <= header.len());
        }
    }
}

#[test]
fn a_frame_over_the_limit_is_refused_before_it_is_read() {
    let mut bytes = Vec::new();
    encode_frame(&"header", 1 << 40, &mut bytes);
    let error = block_on(FrameReader::new(&bytes[..], 1 << 20).next::<String>()).unwrap_err();
    assert_eq!(error.code, Code::ResourceExhausted);
}

#[test]
fn an_urgent_frame_passes_whatever_has_begun_to_be_written() {
    let large = "x".repeat(1 << 16);
    let ways: [&dyn Fn(&Outbox); 5] = [
        &|outbox| outbox.send(&large),
        &|outbox| outbox.send_with(&"", large.as_bytes()),
        &|outbox| drop(outbox.send_bulk(&"", large.clone().into())),
        &|outbox| {
            let mut frame = Vec::new();
            encode_frame(&large, 0, &mut frame);
            outbox.send_shared(frame.into());
        },
        &|outbox| (0..1000).for_each(|_| outbox.send(&&large[..50])),
    ];
    for send in ways {
        block_on(async {
            let (near, far) = tokio::io::duplex(64);
            let outbox = Outbox::with_urgent_lane(near, 256);
            send(&outbox);
            tokio::task::yield_now().await;
            outbox.send_urgent(&"urgent");
            // It must be among the first bytes.
            let mut reader = FrameReader::new(far.take(512), u64::MAX);
            while reader.next::<String>().await.unwrap().message != "urgent" {}
        });
    }
}

#[test]
fn fragments_that_fit_no_frame_are_refused() {
    let prefix = |kind: u64, len: u64| [&[0; 4][..], &(kind << 56 | len).to_le_bytes()].concat();
    let (start, overlong) = (prefix(2, 4), [prefix(3, 5), vec![0; 5]].concat());
    for bytes in [prefix(4, 0), prefix(3, 0), start.repeat(2), [start, overlong].concat()] {
        let error = block_on(FrameReader::new(&bytes[..], 1 << 20).next::<()>()).unwrap_err();
        assert_eq!(&*error.message, "malformed frame");
    }
}

#[test]
fn a_long_error_is_abridged_to_its_start_and_its_end() {
    let long = Error::invalid(format!("start{}end", "é".repeat(1 << 20))).abridged();
    assert!(long.message.starts_with("start") && long.message.ends_with("end"));
    assert!(long.message.contains("bytes left out") && long.message.len() < FRAGMENT_BYTES);
    assert_eq!(Error::invalid("short").abridged(), Error::invalid("short"));
}

#[test]
fn small_frames_pass_bulk_frames_that_wait() {
    block_on(async {
        let (near, far) = tokio::io::duplex(64);
        let outbox = Outbox::new(near);
        for name in ["first bulk", "second bulk"] {
            drop(outbox.send_bulk(&name, vec![0; 1000].into()));
        }
        tokio::task::yield_now().await;
        outbox.send(&"small");
        let mut reader = FrameReader::new(far, u64::MAX);
        for name in ["first bulk", "small", "second bulk"] {
            assert_eq!(reader.next::<String>().await.unwrap().message, name);
        }
    });
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn lists_of_ids_survive_being_sent_as_runs(
        runs in prop::collection::vec((prop_oneof![0..700u64, u64::MAX - 700..], 0..600u64), 0..5),
    ) {
        let ids = runs.iter().flat_map(|&(first, more)| first..=first.saturating_add(more));
        let ids: Vec<_> = ids.map(BufferId).collect();
        let sent = encode(&Command::Free(ids.clone()));
        assert!(matches!(decode(&sent), Ok(Command::Free(got)) if got == ids));
        let sizes = runs.iter().flat_map(|&(size, count)| vec![size as u32 % 3 + 1; count as usize]);
        let topology = Topology::new(sizes);
        assert_eq!(decode::<Topology>(&encode(&topology)).unwrap(), topology);
    }
}

#[test]
fn a_run_of_ids_that_is_split_early_is_refused() {
    let kind = encode(&Command::Free(Vec::new()))[0];
    assert!(decode::<Command>(&[kind, 2, 0, 0, 2, 255]).is_ok());
    assert!(decode::<Command>(&[kind, 2, 0, 0, 1, 255]).is_err());
}

#[test]
fn a_launch_with_a_thousand_arrays_is_small() {
    let free: Vec<_> = (5000..6000).map(BufferId).collect();
    let args: Vec<_> = free.iter().copied().map(Shards::Whole).collect();
    let (op, program, epoch, first_output) = Default::default();
    let launch = Launch { op, position: 1, program, epoch, args: args.clone(), first_output, free };
    let sent = encode(&launch);
    assert!(sent.len() < 64, "{} bytes", sent.len());
    assert_eq!(decode::<Launch>(&sent).unwrap().args, args);
}
