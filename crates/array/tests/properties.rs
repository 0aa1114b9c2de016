//! Reshard plans and strided copies, against element-by-element versions.

use byway_array::*;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const DIMS: [usize; 3] = [4, 6, 2];

fn shape(dims: &[usize]) -> Shape {
    Shape::new(dims.to_vec()).unwrap()
}

fn specs() -> impl Strategy<Value = ArraySpec> {
    let cuts = [vec![1, 2, 4], vec![1, 2, 3], vec![1, 2]].map(prop::sample::select);
    (cuts, 1..3usize, 0..8u32).prop_flat_map(|(tiles, replicas, first)| {
        let shards = (tiles.iter().product::<usize>() * replicas) as u32;
        Just((0..shards).collect::<Vec<_>>()).prop_shuffle().prop_map(move |assignment| {
            let sharding = Sharding {
                devices: DeviceList::new((first..first + shards).map(DeviceId).collect()).unwrap(),
                memory: MemoryKind::Device,
                tiling: Tiling::grid(shape(&tiles), &assignment).unwrap(),
            };
            ArraySpec::new(DType::U8, shape(&DIMS), sharding).unwrap()
        })
    })
}

/// A shard of the array whose every element is its own row-major position.
fn contents(spec: &ArraySpec, shard: usize) -> Vec<u8> {
    let Region { origin, shape } = spec.region(shard).unwrap();
    let mut bytes = Vec::new();
    for i in origin[0]..origin[0] + shape[0] {
        for j in origin[1]..origin[1] + shape[1] {
            for k in origin[2]..origin[2] + shape[2] {
                bytes.push(((i * DIMS[1] + j) * DIMS[2] + k) as u8);
            }
        }
    }
    bytes
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn a_plan_rebuilds_every_shard_from_the_nearest_replicas(from in specs(), to in specs()) {
        let home = |device: DeviceId| device.0 / 4;
        let (old, new) = (from.shard_spec().unwrap().shape, to.shard_spec().unwrap().shape);
        for (shard, pieces) in plan_reshard(&from, &to, home).unwrap().iter().enumerate() {
            let mut built = vec![255; new.elements()];
            for piece in pieces {
                let source = contents(&from, piece.source);
                let views = (Strided::region(&piece.from, &old, 1), Strided::region(&piece.to, &new, 1));
                copy_strided(&piece.to.shape, 1, (&source, &views.0), (&mut built, &views.1)).unwrap();
                let is_near = |old: usize| home(from.devices()[old]) == home(to.devices()[shard]);
                let mut replicas =
                    (0..from.devices().len()).filter(|&s| from.region(s) == from.region(piece.source));
                prop_assert_eq!(is_near(piece.source), replicas.any(is_near));
            }
            prop_assert_eq!(built, contents(&to, shard));
        }
    }

    #[test]
    fn a_strided_copy_reads_each_element_or_refuses(
        dims in [0..4usize, 0..4usize],
        strides in [0..40usize, 0..12usize],
        element in prop::sample::select(vec![1, 2, 4, 8, 16]),
        len in 0..160usize,
    ) {
        let source: Vec<u8> = (0..len as u8).collect();
        let starts = (0..dims[0]).flat_map(|i| (0..dims[1]).map(move |j| i * strides[0] + j * strides[1]));
        let expected: Option<Vec<&[u8]>> = starts.map(|at| source.get(at..at + element)).collect();
        let dims = shape(&dims);
        let mut target = vec![0; dims.elements() * element];
        let views = (Strided { offset: 0, strides: strides.to_vec() }, Strided::dense(&dims, element));
        let result = copy_strided(&dims, element, (&source, &views.0), (&mut target, &views.1));
        prop_assert_eq!(result.ok().map(|()| target), expected.map(|parts| parts.concat()));
    }
}

#[test]
fn a_plan_looks_at_each_device_a_few_times() {
    const DEVICES: usize = 4096;
    let spec = |rows: usize| {
        let devices = DeviceList::new((0..DEVICES as u32).map(DeviceId).collect()).unwrap();
        let assignment: Vec<_> = (0..DEVICES as u32).rev().collect();
        let tiling = Tiling::grid(shape(&[rows]), &assignment).unwrap();
        let sharding = Sharding { devices, memory: MemoryKind::Device, tiling };
        ArraySpec::new(DType::U8, shape(&[DEVICES]), sharding).unwrap()
    };
    let looks = std::cell::Cell::new(0);
    let home = |device: DeviceId| {
        looks.set(looks.get() + 1);
        device.0 / 8
    };
    let plan = plan_reshard(&spec(8), &spec(2), home).unwrap();
    assert!(plan.iter().all(|pieces| pieces.len() == 4));
    assert!(looks.get() <= 5 * DEVICES, "{}", looks.get());
}

#[test]
fn contradictory_shapes_and_shardings_are_refused() {
    assert!(Shape::from_signed(&[2, -1]).is_err());
    assert!(Shape::new(vec![0, 1 << 40, 1 << 40]).is_err());
    assert!(Shape::new(vec![1; MAX_RANK + 1]).is_err());
    assert!(DeviceList::new(vec![DeviceId(1), DeviceId(1)]).is_err());
    assert!(Tiling::grid(shape(&[2]), &[0, 0]).is_err());
    assert!(Tiling::grid(shape(&[2]), &[0, 1, 2]).is_err());
}
