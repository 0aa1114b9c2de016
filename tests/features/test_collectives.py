"""Reductions give NumPy's bits, on a cluster and on plain JAX alike."""

import weakref

import byway
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from byway.collectives import Hints, IndexedSlices, ReductionToOneDevice, all_reduce
from jax.extend.backend import clear_backends
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

DTYPES = [jnp.bfloat16, "f2", "f4", "f8", "c8", "c16", "i1", "i2", "i4", "i8", "u1", "u4", "u8"]
SHAPES = [(), (0,), (4, 0), (1,), (7,), (12,), (12, 6), (6, 5, 12), (36, 600), (2, 90_000)]


@pytest.fixture(scope="module", params=["cluster", "plain"])
def backend(request):
    """Six devices: two on each of three workers, or all in this process."""
    if request.param == "cluster":
        with byway.start(workers=3, devices_per_worker=2) as cluster:
            yield cluster
        return
    before = jax.config.jax_num_cpu_devices
    clear_backends()
    jax.config.update("jax_num_cpu_devices", 6)
    yield None
    clear_backends()
    jax.config.update("jax_num_cpu_devices", before)


@pytest.fixture
def devices(backend):
    return jax.devices()


def line(devices, *spec, kind=AxisType.Auto):
    return NamedSharding(Mesh(np.array(devices), ("x",), axis_types=(kind,)), P(*spec))


def spread(values, devices):
    return [jax.device_put(value, device) for value, device in zip(values, devices, strict=False)]


def relayed(cluster):
    return cluster and cluster.status()["controller"]["relayed_bytes"]


def assert_bits(array, expected):
    """Looks at every shard, since reading an array takes only one replica."""
    assert (array.shape, array.dtype) == (expected.shape, expected.dtype)
    for shard in array.addressable_shards:
        assert np.asarray(shard.data).tobytes() == expected[shard.index].tobytes()


def random_mesh(rng, devices):
    shape = [(1, 1), (1, 1), (2, 1), (1, 3), (2, 2), (2, 3)][rng.integers(6)]
    chosen = rng.permutation(np.array(devices))[: shape[0] * shape[1]]
    return Mesh(chosen.reshape(shape), ("a", "b"))


def random_sharding(rng, mesh, shape):
    if mesh.size == 1 and rng.random() < 0.5:
        return jax.sharding.make_single_device_sharding(mesh.devices.item())
    axes, rest = [() for _ in shape], list(shape)
    for name, size in mesh.shape.items():
        dim = rng.integers(len(shape) + 1)
        if dim < len(shape) and rest[dim] % size == 0:
            axes[dim] += (name,)
            rest[dim] //= size
    return NamedSharding(mesh, P(*(names or None for names in axes)))


def random_value(rng, shape, dtype):
    dtype = np.dtype(dtype)
    if dtype.kind in "iu":
        return np.asarray(rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype))
    value = rng.normal(size=shape) * 10.0 ** rng.integers(-2, 3)
    return np.asarray(value * (1 - 3j) if dtype.kind == "c" else value).astype(dtype)


def expected_value(values, op, weights):
    dtype = values[0].dtype
    if dtype.kind == "c":
        real, imag = (expected_value(list(map(f, values)), op, weights) for f in (np.real, np.imag))
        return np.stack([real, imag], -1).view(dtype)[..., 0]
    if dtype.kind in "iu" and op == "sum" and weights is None:
        return np.asarray(np.sum(values, axis=0, dtype=dtype))
    wide = np.float64 if dtype.kind in "iu" or dtype == np.float64 else np.float32
    weights = weights or [1] * len(values)
    terms = [value.astype(wide) * wide(w) for value, w in zip(values, weights, strict=True)]
    total = np.cumsum(terms, axis=0)[-1] / wide(sum(weights) if op == "mean" else 1)
    return np.asarray(total).astype(jax.eval_shape(lambda x: x / 1, values[0]).dtype)


@pytest.mark.parametrize("seed", range(30))
def test_random_reductions_agree_with_numpy_and_relay_nothing(backend, devices, seed):
    rng = np.random.default_rng(seed)
    meshes = [random_mesh(rng, devices) for _ in range(rng.integers(1, 6))]
    op = ["sum", "mean"][seed % 2]
    weights = rng.uniform(0.1, 3, len(meshes)).tolist() if seed % 3 == 0 else None
    types = [(SHAPES[rng.integers(len(SHAPES))], DTYPES[n]) for n in rng.integers(13, size=5)]
    types += [(SHAPES[rng.integers(len(SHAPES))], types[0][1]) for _ in range(2)]
    values = [[random_value(rng, *kind) for kind in types] for _ in meshes]
    structure = jax.tree.structure({"w": [0, (0, None, 0)], "b": {"x": 0, "y": [0, 0, 0]}})
    with jax.enable_x64():
        expected = [expected_value(terms, op, weights) for terms in zip(*values, strict=True)]
        trees = [
            structure.unflatten(jax.device_put(x, random_sharding(rng, mesh, x.shape)) for x in own)
            for mesh, own in zip(meshes, values, strict=True)
        ]
        jax.block_until_ready(trees)
        before = relayed(backend)
        sizes = [0, int(2 ** rng.uniform(0, 18))]
        runs = [all_reduce(trees, op, Hints(size), weights=weights) for size in sizes]
        if weights is None:
            via = [None, devices[seed % 6]][seed % 4 // 2]
            runs.append(ReductionToOneDevice(via).reduce(op, trees, trees, Hints(sizes[1])))
        jax.block_until_ready(runs)
        assert relayed(backend) == before
        for results in runs:
            for tree, result in zip(trees, results, strict=True):
                leaves = structure.flatten_up_to(result)
                for given, made, wanted in zip(
                    jax.tree.leaves(tree), leaves, expected, strict=True
                ):
                    assert made.sharding == given.sharding
                    assert_bits(made, wanted)


@pytest.mark.parametrize(
    ("op", "dtype", "terms", "result_dtype", "result"),
    [
        ("SUM", jnp.bfloat16, [256, 1, 1, 1, 1], jnp.bfloat16, 260),
        ("Mean", np.float16, [30000] * 4, np.float16, 30000),
        ("sum", np.int8, [100] * 4, np.int8, -112),
        ("MEAN", np.int8, [100] * 4, np.float32, 100),
        ("mean", np.int32, [3], np.float32, 3),
        ("sum", np.float32, [1e8, 1, -1e8], np.float32, 0),
        ("sum", np.float32, [1e8, -1e8, 1], np.float32, 1),
        ("sum", np.float32, [-0.0, -0.0], np.float32, -0.0),
    ],
)
def test_numbers(devices, op, dtype, terms, result_dtype, result):
    for array in all_reduce(spread([np.array(term, dtype) for term in terms], devices), op):
        assert_bits(array, np.array(result, result_dtype))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_programs_may_donate_inputs_and_results_at_once(devices, kind):
    shardings = [line(devices[:2], "x", kind=kind), line(devices[2:], None, "x", kind=kind)]
    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    arrays = spread([np.zeros((256, 256), np.float32)] * 2, shardings)
    for _ in range(5):
        sums = all_reduce(arrays, "sum")
        assert [jax.typeof(x) for x in sums] == [jax.typeof(x) for x in arrays]
        spoiled, arrays = [step(x) for x in arrays], [step(x) for x in sums]
    for array, value in zip([*arrays, *spoiled], [31, 31, 16, 16], strict=True):
        assert_bits(array, np.full((256, 256), value, np.float32))


def test_host_values_join_their_group_and_uncommitted_ones_stay_free(devices):
    shardings = [line(devices[:2], "x"), line(devices[2:4], "x")]
    trees = [
        {"w": jax.device_put(np.ones(4, np.float32), s), "loss": 1.5, "count": jnp.array(2)}
        for s in shardings
    ]
    for tree, sharding in zip(all_reduce(trees, "sum"), shardings, strict=True):
        assert tree["loss"].devices() == sharding.device_set
        assert (tree["w"] + tree["loss"] + tree["count"]).tolist() == [9] * 4
    assert all_reduce([{}, {}], "mean") == [{}, {}]


def test_no_array_is_kept_alive(devices):
    arrays = spread([np.ones(11), np.ones(11)], devices)
    results = all_reduce(arrays, "sum"), ReductionToOneDevice().reduce("sum", arrays, arrays[0])
    references = [weakref.ref(array) for array in jax.tree.leaves([arrays, results])]
    del arrays, results
    assert [reference() for reference in references] == [None] * 5


F, G = np.zeros(2, np.float32), np.zeros(3, np.float32)
SPARSE = IndexedSlices(np.array([0, 1]), F)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"trees": []}, ValueError, "trees is empty"),
        ({"trees": {"w": F}}, TypeError, "trees must be a list"),
        ({"trees": [{"w": F}, {"w": F, "b": F}]}, ValueError, r"trees\[1\]\['b'\] is no leaf of"),
        ({"trees": [[F], (F,)]}, ValueError, "differ in structure"),
        ({"trees": [{"w": F}, {"w": G}]}, ValueError, r"trees\[1\]\['w'\] has shape \(3,\)"),
        ({"trees": [[F], [F.astype("f2")]]}, ValueError, r"trees\[1\]\[0\] has dtype float16"),
        ({"trees": [{"mask": F > 0}]}, TypeError, r"trees\[0\]\['mask'\] has dtype bool"),
        ({"trees": [{"name": "adam"}]}, TypeError, r"trees\[0\]\['name'\] cannot be made an array"),
        ({"trees": [{"table": SPARSE}]}, TypeError, r"trees\[0\]\['table'\] is sparse"),
        ({"op": "max"}, ValueError, "op must be 'sum' or 'mean', not 'max'"),
        ({"hints": 4096}, TypeError, "hints must be"),
        ({"weights": [1]}, ValueError, "1 weights for 2 groups"),
        ({"weights": "12"}, TypeError, "weights must be one real number"),
        ({"weights": [1, np.nan]}, ValueError, "weights must be finite"),
        ({"weights": [1, -1]}, ValueError, "must not add up to 0"),
    ],
)
def test_bad_argument_is_named(devices, arguments, error, message):
    with pytest.raises(error, match=message):
        all_reduce(**{"trees": [F, F], "op": "mean"} | arguments)


def test_traced_deleted_and_key_leaves_are_named(devices):
    with pytest.raises(TypeError, match=r"trees\[1\] is being traced"):
        jax.jit(lambda x: all_reduce([F, x], "sum"))(F)
    with pytest.raises(TypeError, match=r"trees\[0\] has dtype key"):
        all_reduce([jax.random.key(0)], "sum")
    arrays = spread([F, F], devices)
    all_reduce(arrays, "sum")
    arrays[1].delete()
    with pytest.raises(ValueError, match=r"trees\[1\] has been deleted"):
        all_reduce(arrays, "sum")


def test_destinations_of_every_kind(devices):
    values = spread([{"w": np.arange(4.0) * n} for n in (1, 2, 6)], devices[::2])
    split, other = line(devices[3:5], "x"), line(devices[:3], "x")
    like, unlike = jax.device_put(np.zeros(4), split), jax.device_put(np.zeros(3), other)
    one = jax.sharding.make_single_device_sharding(devices[5])
    kinds = [devices[5], other.mesh, split, like, unlike, {"w": like}]
    shardings = [one, line(devices[:3]), split, split, line(devices[:3]), split]
    ops = ReductionToOneDevice()
    for results in (
        ops.reduce("mean", values, kinds),
        [ops.reduce("mean", values, k) for k in kinds],
    ):
        assert [result["w"].sharding for result in results] == shardings
        assert [result["w"].tolist() for result in results] == [[0, 3, 6, 9]] * 6


def test_accumulation_fn_runs_where_the_arrays_are(backend, devices):
    places = [devices[0], line(devices[2:4], "x"), line(devices[4:])]
    values = jax.block_until_ready(spread(np.array([[3, 0], [1, 9], [2, 6]], "f4"), places))
    largest = ReductionToOneDevice(devices[3], lambda xs: jnp.stack(xs).max(axis=0))
    stacked = ReductionToOneDevice(accumulation_fn=jnp.stack)
    before = relayed(backend)
    with jax.set_mesh(places[2].mesh):
        means = largest.reduce("mean", values, values, Hints(timeout_seconds=200))
    stack = stacked.reduce("sum", values, line(devices[:3], "x"))
    jax.block_until_ready([means, stack])
    assert relayed(backend) == before
    assert [x.sharding for x in means] == [x.sharding for x in values]
    assert [x.tolist() for x in means] == [[1, 3]] * 3
    assert stack.tolist() == [[3, 0], [1, 9], [2, 6]]


def test_batch_mixes_dense_and_sparse_values_and_group_counts(devices):
    first = IndexedSlices(np.array([4, 0]), np.array([[2, 4], [6, 8]], np.int32))
    second = IndexedSlices(np.array([4]), np.array([[1, 3]], np.int32))
    table = np.zeros((5, 2), np.int32)
    pairs = [
        (spread([F + 1, F + 2, F + 6], devices), devices[4]),
        (spread([first, second], devices[::3]), line(devices[1:3], "x")),
        (spread([first, table + 2, second], devices[::2]), devices[1]),
        (spread([G, G + 4], devices), [devices[0], devices[5]]),
    ]
    three, sparse, mixed, two = ReductionToOneDevice().batch_reduce("mean", pairs, Hints(4))
    assert three.tolist() == [3, 3]
    assert [x.tolist() for x in two] == [[2, 2, 2]] * 2
    assert sparse.indices.tolist() == [4, 0, 4]
    assert sparse.rows.tolist() == [[1, 2], [3, 4], [0.5, 1.5]]
    assert sparse.rows.devices() == set(devices[1:3])
    np.testing.assert_allclose(mixed * 3, [[8, 10], [2, 2], [2, 2], [2, 2], [5, 9]], rtol=1e-6)
    assert ReductionToOneDevice().batch_reduce("sum", []) == []


def test_broadcast_copies_any_dtype(devices):
    tree = {"mask": np.array([True, False]), "key": jax.random.key(3), "q": F.astype(jnp.int4) + 1}
    copies = ReductionToOneDevice().broadcast(tree, [devices[5], line(devices[1:3]).mesh])
    for copy, place in zip(copies, [devices[5:], devices[1:3]], strict=True):
        assert all(leaf.sharding.device_set == set(place) for leaf in copy.values())
        assert (copy["mask"].tolist(), copy["q"].tolist()) == ([True, False], [1, 1])
        assert jax.random.key_data(copy["key"]).tolist() == [0, 3]


def test_bad_arguments_of_a_reduction_to_one_device_are_named(devices):
    ops, there = ReductionToOneDevice(), devices[0]
    listing = ReductionToOneDevice(accumulation_fn=list)
    for call, message in [
        (lambda: ReductionToOneDevice("/cpu:0"), "reduce_to_device must be a device"),
        (lambda: ReductionToOneDevice(None, "max"), "accumulation_fn must be a function"),
        (lambda: listing.reduce("sum", [F], there), "accumulation_fn must return one"),
        (lambda: ops.reduce("sum", [], there), "values is empty"),
        (lambda: ops.reduce("sum", [F], None), "destinations must be"),
        (lambda: ops.reduce("sum", [F], []), "destinations must be"),
        (lambda: ops.reduce("sum", [F], [there, 7]), r"destinations\[1\] must be"),
        (lambda: ops.reduce("sum", [{"a": F}], {"b": there}), "a tree of them like"),
        (lambda: ops.reduce("sum", [{"a": G}], line(devices, "x")), r"\['a'\] cannot split"),
        (lambda: ops.reduce("sum", [SPARSE._replace(rows=G)], there), "has 2 indices for rows"),
        (lambda: ops.reduce("sum", [SPARSE._replace(indices=F)], there), "a vector of integers"),
        (lambda: ops.batch_reduce("sum", [([F], there), (F,)]), r"pairs\[1\] must be a pair"),
        (lambda: ops.batch_reduce("sum", [([F, G], there)]), r"pairs\[0\]\[0\]\[1\] has shape"),
        (lambda: ops.batch_reduce("prod", []), "op must be"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
