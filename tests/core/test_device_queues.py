"""A worker keeps its GPUs' queues filled and its data off the host. The GPUs are simulated."""

import byway
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from byway._worker import engine, plugin
from harness import eventually
from jax.experimental.layout import Format, Layout
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from plugins import Events, simulated_gpus

VALUES = np.arange(64, dtype=np.float32).reshape(8, 8)


@pytest.fixture(scope="module")
def variables(tmp_path_factory):
    variables = simulated_gpus(tmp_path_factory.mktemp("driver"))
    # A snapshot's copies to the host would be taken for those that the tests look for.
    with byway.start(workers=1, platform="cuda", worker_env=variables, recovery="off"):
        yield variables


def on(devices, *spec):
    return NamedSharding(Mesh(np.array(jax.devices())[devices], "x"), P(*spec))


def computed(values, sharding):
    """An array that only the devices have."""
    return jax.jit(jnp.copy)(jax.device_put(values, sharding)).block_until_ready()


@jax.jit
def center(x):
    return x - x.mean()


def test_the_next_collective_launch_is_queued_while_the_last_one_runs(variables):
    x = center(jax.device_put(VALUES, on([0, 1, 2, 3], "x"))).block_until_ready()
    events = Events(variables)
    with events.held():
        x = center(center(center(x)))
        eventually(lambda: len(events["launch"]) == 3)
        assert not x.is_ready()
    np.testing.assert_array_equal(x, VALUES - VALUES.mean())


def test_disjoint_meshes_run_at_once(variables):
    parts = [computed(VALUES, on(pair, "x")) for pair in ([0, 1], [2, 3])]
    events = Events(variables)
    with events.held():
        results = [center(part) for part in parts]
        eventually(lambda: [launch["devices"] for launch in events["launch"]] == [[0, 1], [2, 3]])
    np.testing.assert_array_equal(results, [VALUES - VALUES.mean()] * 2)


def test_the_stages_of_a_pipeline_are_queued_before_the_first_has_ended(variables):
    x, events = computed(VALUES, on([0, 1], "x")), Events(variables)
    with events.held():
        x = center(jax.device_put(center(x), on([2, 3], "x")))
        eventually(lambda: len(events["launch"]) == 2)
    assert events["download"] == events["upload"] == []
    np.testing.assert_array_equal(x, VALUES - VALUES.mean())


def test_an_upload_goes_to_the_device_before_any_program_takes_it(variables):
    events = Events(variables)
    x = jax.device_put(VALUES, on([1, 2], "x")).block_until_ready()
    assert [upload["devices"] for upload in events["upload"]] == [[1], [2]]
    np.testing.assert_array_equal(center(x), VALUES - VALUES.mean())
    assert len(events["upload"]) == 2


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, bool, np.complex64, jnp.int4])
@pytest.mark.parametrize(
    ("source", "target"),
    [
        (([0],), ([3],)),
        (([0],), ([0, 1, 2, 3],)),
        (([0, 1], "x"), ([1, 0], "x")),
        (([2],), ([0, 1, 2, 3], "x")),
        (([0, 1, 2, 3], "x"), ([3, 1],)),
        (([0, 1, 2, 3], "x"), ([1, 2], None, "x")),
    ],
)
def test_copies_and_reshards_within_a_worker_stay_off_the_host(variables, source, target, dtype):
    values = (VALUES % 7).astype(dtype)
    x, events = computed(values, on(*source)), Events(variables)
    moved = jax.device_put(x, on(*target)).block_until_ready()
    assert events["download"] == events["upload"] == []
    for shard in moved.addressable_shards:
        np.testing.assert_array_equal(shard.data, values[shard.index])


def test_a_reshard_keeps_the_bits_of_every_nan(variables):
    bits = np.arange(256, dtype=np.uint8).reshape(16, 16)
    x = jax.device_put(bits.view(ml_dtypes.float8_e5m2), on([0, 1, 2, 3], "x"))
    assert np.asarray(jax.device_put(x, on([1, 2], None, "x"))).tobytes() == bits.tobytes()


def test_a_gather_that_has_no_room_for_its_boxes_goes_through_the_host(variables):
    eventually(lambda: byway.status()["workers"][0]["bytes_in_use"] < 1 << 20)
    x = jax.jit(lambda: jnp.ones((4, 3 << 20)), out_shardings=on([0, 1, 2, 3], "x"))()
    assert jax.device_put(x, jax.devices()[0]).min() == 1


def test_a_copy_and_its_source_are_each_donated_in_place(variables):
    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    x, copies = computed(VALUES, on([0, 1], "x")), []
    duplicated = byway.status()["workers"][0]["duplicated_bytes"]
    for _ in range(50):
        x = step(x)
        copies.append(step(jax.device_put(x, on([2, 3], "x"))))
    np.testing.assert_array_equal(copies, [VALUES + count for count in range(2, 52)])
    assert byway.status()["workers"][0]["duplicated_bytes"] == duplicated


def test_an_argument_in_another_layout_stays_on_its_device(variables):
    columns, rows = (Format(Layout(order), on([1])) for order in ((1, 0), (0, 1)))
    values = VALUES[:4]
    double = jax.jit(lambda x: x * 2, in_shardings=columns, out_shardings=columns)
    first = Format(columns.layout, on([0]))
    x = jax.jit(jnp.negative, out_shardings=first)(jax.device_put(values, on([0])))
    x.block_until_ready()
    back, events = jax.jit(jnp.negative, out_shardings=rows), Events(variables)
    # A copy is row-major on the worker, whatever the layout of its source.
    copy = jax.device_put(x, on([1]))
    results = jax.block_until_ready([back(double(copy)) for _ in range(3)])
    assert events["download"] == events["upload"] == []
    np.testing.assert_array_equal(results, [2 * values] * 3)


@pytest.mark.parametrize("make", ["upload", "copy", "program"])
def test_an_array_in_host_memory_fits_beside_full_devices(variables, make):
    shape, everywhere = (4, 12 << 20), on([0, 1, 2, 3], "x")
    host = everywhere.with_memory_kind("pinned_host")
    eventually(lambda: byway.status()["workers"][0]["bytes_in_use"] < 1 << 20)
    full = jax.jit(lambda: jnp.ones(shape), out_shardings=everywhere)().block_until_ready()
    if make == "program":
        offloaded = jax.jit(lambda x: x, out_shardings=host)(full)
    else:
        offloaded = jax.device_put(full if make == "copy" else np.ones(shape, np.float32), host)
    assert (np.asarray(offloaded) == 1).all()
    with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED"):
        (full + 1).block_until_ready()


def test_a_lone_worker_has_the_collectives_of_native_jax(variables):
    (start,) = Events(variables, since_start=True)["start"]
    assert start["flags"] and not [flag for flag in start["flags"] if "nccl" in flag]


class Result:
    """An array on two devices. The first waits for the second, which may have failed."""

    def __init__(self, error=None):
        self.error, self.is_donated = error, False

    @property
    def _arrays(self):
        return None if self.is_donated else [Result(), self]

    def is_deleted(self):
        return self.is_donated

    def is_ready(self):
        return self.error is not None

    def block_until_ready(self):
        raise jax.errors.JaxRuntimeError(self.error)


@pytest.fixture
def launch(monkeypatch):
    """Starts a launch of a plugin's program whose result is the argument."""
    monkeypatch.setattr(
        engine.Program, "launch", lambda _, args, __: (args, engine.Running(args[0], args))
    )
    program = plugin._Program.__new__(plugin._Program)
    program.unfinished = {}
    return lambda result: program.launch([result], len(program.unfinished) + 1)[1]


def test_a_failure_on_one_device_is_known_after_the_results_are_donated(launch):
    failed = Result("bad index")
    running = launch(failed)
    failed.is_donated = True
    with pytest.raises(jax.errors.JaxRuntimeError, match="bad index"):
        running.check()


def test_a_launch_that_hangs_after_its_donation_gets_the_error_of_the_next(launch, monkeypatch):
    monkeypatch.setattr(plugin, "ABORT_SECONDS", 0.0)
    results = Result(), Result()
    hanging, unrelated = map(launch, results)
    results[0].is_donated = True
    hanging.check()
    launch(Result("an input is poisoned"))
    unrelated.check()
    with pytest.raises(jax.errors.JaxRuntimeError, match="an input is poisoned"):
        hanging.check()
