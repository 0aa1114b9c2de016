"""`observe` counts each value exactly once, on a cluster, whatever JAX does around it."""

import itertools
import json
import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import byway
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from byway import calibration
from byway.calibration import Calibration, observe
from harness import ROOT, eventually
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

pytestmark = pytest.mark.usefixtures("cluster")

DATA = ROOT / "tests/data/calibration"
CASES = json.loads((DATA / "calibration.json").read_text())["cases"]
X = np.random.default_rng(0).normal(size=(8, 4, 12)).astype(np.float32)
SPECS = [
    P(),
    P("w"),
    P("d"),
    P(None, "w"),
    P("w", "d"),
    P("d", "w"),
    P(("d", "w")),
    P("w", None, "d"),
]


def put(x, mesh, spec):
    return jax.device_put(x, NamedSharding(mesh, spec))


def assert_counted(summary, values, num_bins=512):
    """Compares with a direct count on the finest grid that the values fit."""
    values = np.asarray(values, np.float64).ravel()
    others = np.isnan(values).sum(), (values == -np.inf).sum(), (values == np.inf).sum()
    assert (summary.nan, summary.negative_infinity, summary.positive_infinity) == others
    values = values[np.isfinite(values)]
    assert summary.count == values.size
    low, high = values.min(), values.max()
    assert summary.extremes == (low, high)
    width = 2.0 ** max(-149, math.frexp(max(-low, high, 1e-45))[1] - 24)
    while high // width - low // width >= num_bins:
        width *= 2
    counts = np.bincount((values // width - low // width).astype(int))
    np.testing.assert_array_equal(summary.histogram.counts, counts)
    edges = (low // width + np.arange(len(counts) + 1)) * width
    np.testing.assert_array_equal(summary.histogram.edges, edges)


def calibrate(function, *args, **options):
    with Calibration(**options) as run:
        function(*args)
    return run.statistics()


def watch(x):
    return observe(x, "x", axis=-1)


def total(function):
    return lambda x: jnp.sin(function(x)).sum()


def scanned(x, body=watch):
    return jax.lax.scan(lambda carry, row: (carry + jnp.sin(body(row)).sum(), None), 0.0, x)[0]


def unused(x):
    watch(x)
    return x * 2


def looped(x):
    step = lambda state: (state[0] + 1, state[1] + watch(x[state[0]]).sum())  # noqa: E731
    return jax.lax.while_loop(lambda state: state[0] < len(x), step, (0, 0.0))


@jax.custom_vjp
def custom(x):
    return watch(x)


custom.defvjp(lambda x: (custom(x), None), lambda _, g: (g,))

# Each with the number of batches that it makes of X.
TRANSFORMS = {
    "eager": (watch, 1),
    "jit": (jax.jit(watch), 1),
    "no result": (jax.jit(lambda x: [watch(x)][:0]), 1),
    "vmap": (jax.jit(jax.vmap(watch)), 1),
    "vmap twice": (jax.vmap(jax.vmap(watch), in_axes=1), 1),
    "vmap of scan": (jax.jit(jax.vmap(scanned, in_axes=1)), 8),
    "scan": (jax.jit(scanned), 8),
    "while": (jax.jit(looped), 8),
    "cond": (jax.jit(lambda x: jax.lax.cond(x.max() > 0, watch, lambda x: watch(-x), x)), 1),
    "eager grad": (jax.grad(total(watch)), 1),
    "grad of jit": (jax.grad(jax.jit(total(unused))), 1),
    "grad of scan": (jax.jit(jax.grad(partial(scanned, body=unused))), 8),
    "grad of remat": (jax.jit(jax.grad(jax.checkpoint(total(watch)))), 1),
    "grad of scan of remat": (jax.jit(jax.grad(partial(scanned, body=jax.checkpoint(watch)))), 8),
    "grad of remat of scan": (jax.jit(jax.grad(jax.checkpoint(scanned))), 8),
    "second derivative": (jax.jit(jax.grad(total(jax.grad(jax.checkpoint(total(watch)))))), 1),
    "jacfwd": (jax.jit(lambda x: jax.jacfwd(lambda s: watch(x * s[0]).sum())(jnp.ones(3))), 1),
    "custom_vjp": (jax.jit(jax.grad(total(custom))), 1),
}


@pytest.mark.parametrize(("function", "batches"), TRANSFORMS.values(), ids=TRANSFORMS)
def test_each_value_is_counted_once(mesh, function, batches):
    statistics = calibrate(function, put(X, mesh, P(None, "w", "d")))
    assert_counted(statistics["x"], X)
    assert statistics["x"].batches == batches
    np.testing.assert_array_equal(statistics.channel_ranges("x"), [X.min((0, 1)), X.max((0, 1))])


def test_new_remat_counts_once(mesh):
    function = jax.jit(jax.grad(lambda x: scanned(x, jax.checkpoint(total(watch)))))
    before = jax.config.jax_remat3
    jax.config.update("jax_remat3", True)
    try:
        assert_counted(calibrate(function, put(X, mesh, P(None, "w")))["x"], X)
    finally:
        jax.config.update("jax_remat3", before)


def test_a_value_that_a_scan_does_not_change_counts_in_each_step_until_grad_hoists_it():
    def repeat(scale, x):
        return jax.lax.scan(lambda s, _: (s * observe(x, "x").sum(), None), scale, length=3)[0]

    assert_counted(calibrate(jax.jit(repeat), 1.0, X)["x"], [X] * 3)
    assert_counted(calibrate(jax.jit(jax.grad(repeat)), 1.0, X)["x"], X)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize(
    ("shape", "spec", "manual"),
    [
        ((2, 2), P("w", "d"), {"w", "d"}),
        ((2, 2), P("d"), {"w", "d"}),
        ((2, 2), P(), {"w", "d"}),
        ((2, 2), P("w"), {"w"}),
        ((2, 2), P(), {"d"}),
        ((4, 1), P("w"), {"w"}),
        ((1, 4), P("w"), {"w"}),
    ],
    ids=str,
)
def test_shard_map_counts_replicas_once(kind, shape, spec, manual):
    mesh = jax.make_mesh(shape, ("w", "d"), axis_types=(kind,) * 2)
    mapped = jax.shard_map(unused, mesh=mesh, in_specs=spec, out_specs=spec, axis_names=manual)
    with jax.set_mesh(mesh):
        statistics = calibrate(jax.jit(jax.grad(total(mapped))), put(X, mesh, spec))
    assert_counted(statistics["x"], X)


@pytest.mark.parametrize(("spec", "check_vma"), [(P("w"), True), (P("w", "d"), False)], ids=str)
def test_eager_shard_map(mesh, spec, check_vma):
    mapped = jax.shard_map(watch, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=check_vma)
    assert_counted(calibrate(mapped, put(X, mesh, spec))["x"], X)


def test_devices_of_a_shard_map_may_take_different_branches(mesh):
    def stage(x):
        position = jax.lax.axis_index(("w", "d"))
        return jax.lax.cond(position % 3 == 0, lambda: observe(x, "x", index=position), lambda: x)

    spec = P(("w", "d"))
    mapped = jax.jit(jax.shard_map(stage, mesh=mesh, in_specs=spec, out_specs=spec))
    statistics = calibrate(mapped, put(X, mesh, spec))
    assert list(statistics) == ["x[0]", "x[3]"]
    assert_counted(statistics["x[3]"], X[6:])


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_an_index_tells_layers_apart(kind):
    def layer(name):
        return lambda x, index: observe(x, name, axis=0, index=index)

    def model(x):
        jax.lax.scan(lambda n, row: (n + 1, layer("scan")(row, n)), 0, x.swapaxes(0, 1))
        jax.vmap(jax.vmap(layer("inner"), (1, 0)), (0, None))(x.swapaxes(1, 2), jnp.arange(4))
        jax.vmap(layer("rows"))(x, jnp.arange(8))
        layer("näme/ü")(x, 30)

    mesh = jax.make_mesh((2, 2), ("w", "d"), axis_types=(kind,) * 2)
    with jax.set_mesh(mesh):
        statistics = calibrate(jax.jit(model), put(X, mesh, P(None, None, "d")))
    expected = [("scan", n, X[:, n], 1) for n in range(4)]
    expected += [("inner", n, X[:, n], 0) for n in range(4)]
    expected += [("rows", n, X[n], 1) for n in range(8)] + [("näme/ü", 30, X, (1, 2))]
    assert len(statistics) == len(expected)
    for name, index, values, others in expected:
        assert_counted(statistics[f"{name}[{index}]"], values)
        average = statistics.range(name, "average_min_max", index=index)
        assert average == (values.min(), values.max())
        lows, _ = statistics.channel_ranges(name, index=index)
        np.testing.assert_array_equal(lows, values.min(others))


@pytest.mark.filterwarnings("ignore::byway.calibration.NonFiniteWarning")
@pytest.mark.parametrize("seed", range(6))
def test_order_and_sharding_change_nothing(seed):
    random = np.random.default_rng(seed)
    num_bins = int(random.choice([2, 7, 100, 512, 2048]))
    dtype = [np.float32, jnp.bfloat16, np.float16][seed % 3]
    spread = 4 if dtype == np.float16 else 30

    def batch():
        values = random.standard_t(3, X.shape) + random.choice([0, 5, -1000])
        values[random.random(X.shape) < 0.02] = random.choice([np.nan, np.inf, -np.inf, 0])
        return (values * 10 ** random.uniform(-spread, spread / 4)).astype(dtype)

    batches, results = [batch() for _ in range(5)], []
    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((2, 2), ("w", "d"), axis_types=(kind,) * 2)
        specs = itertools.cycle(SPECS[n] for n in random.choice(len(SPECS), 2, replace=False))
        with Calibration(num_bins=num_bins) as run:
            for n in random.permutation(len(batches)):
                watch(put(batches[n], mesh, next(specs)))
        results.append(run.statistics())
    finite = np.ma.masked_invalid(np.array(batches, np.float64))
    average = finite.min((1, 2, 3)).mean(), finite.max((1, 2, 3)).mean()
    for statistics in results:
        assert_counted(statistics["x"], batches, num_bins)
        assert statistics.range("x", "average_min_max") == pytest.approx(average, rel=1e-12, abs=0)
        channels = [finite.min((0, 1, 2)), finite.max((0, 1, 2))]
        np.testing.assert_array_equal(statistics.channel_ranges("x"), channels)


@pytest.mark.parametrize("name", CASES)
def test_two_workers_give_the_ranges_of_tensorflow(mesh, name):
    case, inputs = CASES[name], np.load(DATA / "calibration_inputs.npz")
    with Calibration(num_bins=case["num_bins"]) as run:
        for key in case["batches"]:
            observe(put(inputs[key], mesh, P() if len(inputs[key]) % 2 else P("w")), "x")
    percentiles = {key: case[key] for key in ("min_percentile", "max_percentile")}
    for method, expected in case["ranges"].items():
        if case["order_free_merge_gives_same_histogram"] or "HISTOGRAM" not in method:
            found = run.statistics().range("x", method, **percentiles)
            assert found == pytest.approx(expected, rel=1e-6, abs=0), method
    pooled = np.concatenate([inputs[key].ravel() for key in case["batches"]])
    assert_counted(run.statistics()["x"], pooled, case["num_bins"])


def test_shapes_that_the_devices_do_not_divide(mesh):
    def parts(x):
        return {"odd": x[:7, :3, :5], "row": x[0, 0, :3], "scalar": x[0, 0, 0], "empty": x[:0]}

    def model(x):
        for name, part in parts(x).items():
            observe(part, name, axis=-1 if part.ndim else None)

    statistics = calibrate(jax.jit(model), put(X, mesh, P("w", None, "d")))
    assert set(statistics) == {"odd", "row", "scalar"}
    for name, summary in statistics.items():
        assert_counted(summary, parts(X)[name])
    np.testing.assert_array_equal(statistics.channel_ranges("odd")[1], X[:7, :3, :5].max((0, 1)))


def test_a_program_whose_arguments_name_no_mesh(mesh):
    model = jax.jit(lambda: watch(jnp.asarray(X)), out_shardings=NamedSharding(mesh, P("d")))
    assert_counted(calibrate(model)["x"], X)


@pytest.mark.parametrize("spec", SPECS, ids=str)
def test_nothing_is_gathered_and_the_model_keeps_its_sharding(mesh, spec):
    model, x = jax.jit(lambda x: jnp.cos(watch(jnp.sin(x)))), put(X, mesh, spec)
    with Calibration():
        compiled = model.lower(x).compile()
    assert "all-gather" not in compiled.as_text()
    assert "python_cpu_callback" not in compiled.as_text()
    assert compiled.output_shardings.is_equivalent_to(x.sharding, x.ndim)


def test_no_activation_passes_through_the_controller(cluster, mesh):
    x = put(X, mesh, P("w", "d")).block_until_ready()
    before = cluster.status()["controller"]["relayed_bytes"]
    assert calibrate(jax.jit(watch), x)["x"].count == X.size
    assert cluster.status()["controller"]["relayed_bytes"] == before


def test_outside_a_calibration_it_leaves_no_trace_and_inside_an_old_jit_counts(mesh):
    model, x = jax.jit(lambda x: watch(x) + 1), put(X, mesh, P("w"))
    plain = jax.jit(lambda x: x + 1).lower(x).as_text()
    assert watch(x) is x
    assert model.lower(x).as_text() == plain
    model(x), model(x)
    with Calibration() as run:
        np.testing.assert_array_equal(model(x), X + 1)
        compiled = model.lower(x).compile()
        compiled(x)
    assert model.lower(x).as_text() == plain
    np.testing.assert_array_equal(compiled(x), X + 1)
    assert_counted(run.statistics()["x"], [X, X])


def test_calibrations_never_mix_and_leave_nothing_behind(cluster, mesh):
    model = jax.jit(watch)

    def own(scale):
        return calibrate(model, put(X * scale, mesh, P("w")))

    def shared(scale):
        with outer.observing():
            model(put(X * scale, mesh, P("w")))

    with Calibration() as outer, ThreadPoolExecutor(2) as threads:
        inner = own(2)
        others = list(threads.map(own, [3, 4]))
        list(threads.map(shared, [5, 6]))
        model(put(X, mesh, P("w")))
        assert cluster.status()["controller"]["calibrations"] >= 1
    for scale, statistics in enumerate([inner, *others], 2):
        assert_counted(statistics["x"], X * scale)
    assert_counted(outer.statistics()["x"], [X, X * 5, X * 6])
    eventually(lambda: not cluster.status()["controller"]["calibrations"])
    eventually(lambda: not any(w["calibrations"] for w in cluster.status()["workers"]))


def test_the_clients_own_devices_are_counted_too(mesh):
    with Calibration() as run:
        watch(put(X, mesh, P("w")))
        watch(jax.device_put(X * 2, byway.local_cpu()))
    assert_counted(run.statistics()["x"], [X, X * 2])


@pytest.mark.parametrize(
    "batches",
    [
        pytest.param([[], [0, 0, 0], []], id="empty and zero"),
        pytest.param([[7.25] * 3, [7.25]], id="constant"),
        pytest.param([[1e-5, -2e-5], [0, 0], [3e5, -1e5]], id="growing"),
        pytest.param([[1000, 1000.001, 1000.002]], id="narrow"),
        pytest.param([[-3.4e38, 3.4e38], [-1e-45, -3.4e38]], id="widest"),
        pytest.param([[-1e-45, 0, 3e-45], [1e-40]], id="subnormal"),
    ],
)
def test_hard_batches(tmp_path, batches):
    batches = [np.array(batch, np.float32) for batch in batches]
    with Calibration(tmp_path / "stats.pb") as run:
        for batch in batches:
            observe(batch, "x")
    statistics, pooled = calibration.load(tmp_path / "stats.pb"), np.concatenate(batches)
    assert statistics == run.statistics()
    assert_counted(statistics["x"], pooled)
    assert statistics["x"].batches == sum(batch.size > 0 for batch in batches)
    edges = statistics["x"].histogram.edges
    for method in calibration.METHODS:
        low, high = statistics.range("x", method)
        assert edges[0] <= low <= high <= edges[-1]


def test_a_bin_counts_beyond_the_precision_of_float32(tmp_path):
    model = jax.jit(lambda x: observe(jnp.full(2**22, x, jnp.bfloat16), "x")[0])
    with Calibration(tmp_path / "stats.pb"):
        for _ in range(4):
            model(0.0)
        observe(np.float32([0, 1]), "x")
    assert calibration.load(tmp_path / "stats.pb")["x"].histogram.counts[0] == 2**24 + 1


def test_every_float16_and_bfloat16_is_read_exactly():
    for dtype in (np.float16, jnp.bfloat16):
        values = np.arange(2**16, dtype=np.uint16).view(dtype)
        with pytest.warns(calibration.NonFiniteWarning):
            statistics = calibrate(watch, values)
        with np.errstate(invalid="ignore"):
            wide = values.astype(np.float32)
            assert_counted(statistics["x"], wide)
        finite = np.where(np.isfinite(wide), wide, np.nan)
        np.testing.assert_array_equal(statistics.channel_ranges("x")[0], finite)


def test_nan_and_infinities_are_reported_by_name():
    def model():
        observe(np.float32([1, np.nan, 2, np.inf, np.inf, 3]), "a")
        observe(np.float32([-np.inf]), "b")
        observe(X, "c")

    with pytest.warns(calibration.NonFiniteWarning, match=r"'a' had 1 nan, 2 .inf; 'b' had 1 -inf"):
        statistics = calibrate(model)
    assert statistics.range("a") == statistics.range("a", "average_min_max") == (1, 3)
    assert statistics.non_finite() == {
        "a": {"nan": 1, "-inf": 0, "+inf": 2},
        "b": {"nan": 0, "-inf": 1, "+inf": 0},
    }
    with pytest.raises(ValueError, match='"b": all its values were NaN or infinite'):
        statistics.range("b")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: observe(np.arange(3), "x"), TypeError, "'x' is int32"),
        (lambda: observe({"a": X}, "x"), TypeError, "must be an array, not dict"),
        (lambda: observe("x", X), TypeError, "takes a str as its name"),
        (lambda: observe(X, ""), ValueError, "printable text"),
        (lambda: observe(X, "x", axis=3), ValueError, "'x': axis 3 is out of bounds"),
        (lambda: observe(X, "x", index=1.5), TypeError, "must be one integer"),
        (lambda: observe(watch(X), "x", axis=0), ValueError, "8 channels here, and with 12"),
        (lambda: jax.jit(Calibration().__enter__)(), RuntimeError, "not inside it"),
    ],
)
def test_bad_arguments(call, error, message):
    with Calibration(), pytest.raises(error, match=message):
        call()
