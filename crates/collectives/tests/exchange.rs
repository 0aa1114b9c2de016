//! Schedules and exchanges among simulated workers, against sums taken element by element.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use bytes::Bytes;
use byway_array::*;
use byway_collectives::{Arithmetic, Leaf, Peers, Scheduler, WorkerPlan, exchange};
use byway_protocol::{Error, Result, Topology, WorkerId, decode, encode};
use futures_util::future::try_join_all;
use parking_lot::Mutex;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tokio::sync::watch;

const DEVICES_PER_WORKER: u32 = 2;

/// Holds each message until it is fetched, and counts the bytes that each worker sends.
#[derive(Default)]
struct Network {
    messages: watch::Sender<HashMap<u64, Bytes>>,
    sent: Mutex<BTreeMap<WorkerId, usize>>,
}

impl Peers for Network {
    async fn offer(&self, tag: u64, message: impl Future<Output = Result<Bytes>>) -> Result<()> {
        let message = message.await?;
        self.messages.send_modify(|all| assert!(all.insert(tag, message).is_none()));
        Ok(())
    }

    async fn fetch(&self, from: WorkerId, tag: u64) -> Result<Bytes> {
        let mut changes = self.messages.subscribe();
        let message = changes.wait_for(|all| all.contains_key(&tag)).await.unwrap()[&tag].clone();
        *self.sent.lock().entry(from).or_default() += message.len();
        Ok(message)
    }
}

/// A peer that answers everything at once, with zeros.
struct Zeros;

impl Peers for Zeros {
    async fn offer(&self, _: u64, message: impl Future<Output = Result<Bytes>>) -> Result<()> {
        message.await.map(drop)
    }

    async fn fetch(&self, _: WorkerId, _: u64) -> Result<Bytes> {
        Ok(vec![0; 64].into())
    }
}

fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(future)
}

fn spec(dims: &[usize], tiles: &[usize], devices: &[u32]) -> Arc<ArraySpec> {
    let shape = |dims: &[usize]| Shape::new(dims.to_vec()).unwrap();
    let assignment: Vec<u32> = (0..devices.len() as u32).collect();
    let sharding = Sharding {
        devices: DeviceList::new(devices.iter().copied().map(DeviceId).collect()).unwrap(),
        memory: MemoryKind::Device,
        tiling: Tiling::grid(shape(tiles), &assignment).unwrap(),
    };
    Arc::new(ArraySpec::new(DType::F32, shape(dims), sharding).unwrap())
}

/// Sizes so far apart that another order of addition rounds differently.
fn value(input: usize, row: usize, column: usize) -> f32 {
    ((row * 31 + column * 7 + input * 13) % 1009) as f32 * 37.3f32.powi((input % 4) as i32)
}

fn shard(spec: &ArraySpec, index: usize, value: impl Fn(usize, usize) -> f32) -> Bytes {
    let Region { origin, shape } = spec.region(index).unwrap();
    let at = |n: usize| value(origin[0] + n / shape[1], origin[1] + n % shape[1]);
    (0..shape.elements()).flat_map(|n| at(n).to_le_bytes()).collect()
}

fn schedule(leaves: &[Leaf]) -> Result<BTreeMap<WorkerId, WorkerPlan>> {
    Scheduler::new(&Topology::new([DEVICES_PER_WORKER; 16]), &Arithmetic::Sum).pack(leaves)
}

/// Reduces a pack, checks every result, and gives the bytes that each worker sent.
fn reduce(leaves: &[Leaf]) -> BTreeMap<WorkerId, usize> {
    let (orders, network) = (schedule(leaves).unwrap(), Network::default());
    let inputs: Vec<_> = leaves.iter().flat_map(|leaf| &leaf.sources).collect();
    let work = async |(&worker, orders): (&WorkerId, &WorkerPlan)| {
        let orders: WorkerPlan = decode(&encode(orders))?;
        let read = |&(input, device): &(usize, DeviceId)| {
            assert_eq!(device.0 / DEVICES_PER_WORKER, worker.0);
            let index = inputs[input].devices().iter().position(|&d| d == device).unwrap();
            shard(inputs[input], index, |row, column| value(input, row, column))
        };
        let shards: Vec<_> = orders.reads.iter().map(read).collect();
        let buffers = exchange(&orders, &shards, &network).await?;
        let results: Vec<_> = orders.results.iter().map(|&n| buffers[n].clone()).collect();
        Ok::<_, Error>((worker, results.into_iter()))
    };
    let results = block_on(try_join_all(orders.iter().map(work))).unwrap();
    let (mut results, mut terms) = (BTreeMap::from_iter(results), 0..0);
    for leaf in leaves {
        terms = terms.end..terms.end + leaf.sources.len();
        let sum = |row, column| terms.clone().fold(0.0, |sum, n| sum + value(n, row, column));
        for target in &leaf.targets {
            for (index, device) in target.devices().iter().enumerate() {
                let made = results.get_mut(&WorkerId(device.0 / DEVICES_PER_WORKER)).unwrap();
                assert!(made.next().unwrap() == shard(target, index, sum));
            }
        }
    }
    network.sent.into_inner()
}

fn leaves() -> impl Strategy<Value = Leaf> {
    prop::sample::select(vec![[0, 6], [6, 6], [12, 18], [6, 1200]]).prop_flat_map(|dims| {
        let devices = Just((0..18).collect::<Vec<u32>>()).prop_shuffle();
        let specs = (1..4usize, 1..4usize, 1..3usize, devices).prop_map(
            move |(rows, columns, replicas, devices)| {
                spec(&dims, &[rows, columns], &devices[..rows * columns * replicas])
            },
        );
        let several = |most| prop::collection::vec(specs.clone(), 1..=most);
        (several(4), prop::option::of(specs.clone()), several(2))
            .prop_map(|(sources, via, targets)| Leaf { sources, via, targets })
    })
}

fn all_reduce(groups: u32, dims: &[usize]) -> Leaf {
    let sources: Vec<_> =
        (0..groups).map(|group| spec(dims, &[1, 1], &[group * DEVICES_PER_WORKER])).collect();
    Leaf { targets: sources.clone(), via: None, sources }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 48,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_target_gets_the_sum_in_group_order(pack in prop::collection::vec(leaves(), 1..4)) {
        reduce(&pack);
    }

    #[test]
    fn damaged_orders_end_in_a_result_or_an_error(
        damage in prop::collection::vec((any::<prop::sample::Index>(), 0..128u8), 40),
    ) {
        let sources = vec![spec(&[4, 4], &[2, 1], &[0, 2]), spec(&[4, 4], &[1, 2], &[1, 3])];
        let orders = schedule(&[Leaf { targets: sources.clone(), via: None, sources }]).unwrap();
        for (at, byte) in damage {
            let mut bytes = encode(&orders[&WorkerId(0)]).to_vec();
            *at.get_mut(&mut bytes) = byte;
            if let Ok(orders) = decode::<WorkerPlan>(&bytes) {
                let shards = vec![Bytes::from(vec![0; 32]); 2];
                if let Ok(buffers) = block_on(exchange(&orders, &shards, &Zeros)) {
                    prop_assert!(buffers.iter().all(|buffer| buffer.iter().all(|&b| b == 0)));
                }
            }
        }
    }
}

#[test]
fn a_worker_sends_about_twice_its_data_at_most_for_any_number_of_groups() {
    for groups in [2, 3, 7, 16] {
        for (count, dims) in [(1, [3, 20_000]), (200, [1, 100])] {
            let sent = reduce(&vec![all_reduce(groups, &dims); count]);
            let own = count * dims[0] * dims[1] * 4;
            assert_eq!(sent.values().sum::<usize>(), 2 * (groups as usize - 1) * own);
            assert!(sent.values().all(|&bytes| bytes <= own * 9 / 4), "{sent:?} for {own}");
        }
    }
}

#[test]
fn large_parts_and_small_ones_mix_in_a_pack() {
    reduce(&[all_reduce(2, &[2, 5]), all_reduce(2, &[5, 70_000]), all_reduce(2, &[1, 3])]);
}

#[test]
fn only_the_chosen_worker_accumulates() {
    let leaf = Leaf { via: Some(spec(&[4, 4096], &[1, 1], &[9])), ..all_reduce(3, &[4, 4096]) };
    let expected = [(0, 1), (1, 1), (2, 1), (4, 3)].map(|(w, n)| (WorkerId(w), n * 4 * 4096 * 4));
    assert_eq!(reduce(&[leaf]), expected.into());
}

#[test]
fn leaves_that_make_no_sense_are_refused() {
    let good = all_reduce(2, &[2, 2]);
    for bad in [
        Leaf { sources: Vec::new(), ..good.clone() },
        Leaf { targets: Vec::new(), ..good.clone() },
        Leaf { targets: vec![spec(&[2, 3], &[1, 1], &[0])], ..good.clone() },
        Leaf { via: Some(spec(&[2, 2], &[1, 1], &[99])), ..good.clone() },
    ] {
        assert!(schedule(&[good.clone(), bad]).is_err());
    }
}
