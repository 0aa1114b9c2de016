"""Arrays on their way up, down, and between workers."""

import itertools
import sys

import byway
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from pathwaysutils import reshard as pathways_reshard
from pathwaysutils.experimental import concatenate_by_mesh_axis, split_by_mesh_axis
from pathwaysutils.experimental import reshard as plugin_reshard

pytestmark = pytest.mark.usefixtures("cluster")

MATRIX = np.arange(64, dtype=np.float32).reshape(8, 8)
DTYPES = (
    "bool int8 uint16 int32 uint64 float16 float64 complex64 complex128 "
    "bfloat16 float8_e4m3fn float8_e5m2 float4_e2m1fn int4 uint2"
)


@pytest.fixture
def relayed(cluster):
    """The bytes that have passed through the controller since the last call."""
    seen = [cluster.status()["controller"]["relayed_bytes"]]

    def since():
        seen.append(cluster.status()["controller"]["relayed_bytes"])
        return seen[-1] - seen[-2]

    return since


@pytest.mark.parametrize("name", DTYPES.split())
def test_every_dtype_goes_through_a_program_and_a_reshard(mesh, name):
    value = (MATRIX % 3).astype(getattr(ml_dtypes, name, name))
    with jax.enable_x64():
        x = jax.jit(jnp.transpose)(jax.device_put(value, NamedSharding(mesh, P("w"))))
        result = np.asarray(jax.device_put(x, NamedSharding(mesh, P(("d", "w")))))
    assert result.dtype == value.dtype
    assert result.tolist() == value.T.tolist()


@pytest.mark.parametrize("shape", [(), (0,), (4, 0), (300_001,)])
def test_arrays_of_any_size_come_back(mesh, shape):
    value = np.random.default_rng(0).random(shape, np.float32)
    x = jax.device_put(value, jax.devices()[0])
    np.testing.assert_array_equal(jax.device_put(x, NamedSharding(mesh, P())) * 2, value * 2)


def test_strings_and_keys_move_between_workers():
    text = np.array(["naïve", "", "日本"], np.dtypes.StringDType())
    first, last = jax.devices()[0], jax.devices()[3]
    assert np.asarray(jax.device_put(jax.device_put(text, first), last)).tolist() == text.tolist()
    key = jax.random.key(3)
    assert int(jax.random.bits(jax.device_put(key, last))) == int(jax.random.bits(key))


def test_host_memory_keeps_its_kind(mesh):
    host = NamedSharding(mesh, P("w"), memory_kind="pinned_host")
    x = jax.device_put(jax.device_put(MATRIX, NamedSharding(mesh, P("w"))), host)
    assert x.sharding.memory_kind == "pinned_host"
    np.testing.assert_array_equal(jax.device_put(x, NamedSharding(mesh, P("d"))) + 1, MATRIX + 1)


VIEWS = {
    "reversed": MATRIX[::-1],
    "broadcast": np.broadcast_to(MATRIX[0], (8, 8)),
    "transposed": MATRIX.T,
}


@pytest.mark.parametrize("name", VIEWS)
def test_any_numpy_view_uploads(mesh, name):
    view, double = VIEWS[name], jax.jit(lambda x: x * 2)
    np.testing.assert_array_equal(jax.device_put(view, NamedSharding(mesh, P("w", "d"))), view)
    for _ in range(2):
        np.testing.assert_array_equal(double(view), view * 2)


@pytest.mark.parametrize("upload", [jax.device_put, jax.jit(lambda x: x + 0)], ids=["put", "jit"])
@pytest.mark.parametrize(("size", "steps"), [(1 << 20, 8), (1 << 24, 3)], ids=["copied", "lent"])
def test_changing_the_source_after_the_call_changes_nothing(upload, size, steps):
    source, results = np.zeros(size, np.float32), []
    for step in range(steps):
        source[:] = step
        results.append(upload(source))
    assert [(float(x.min()), float(x.max())) for x in results] == [(n, n) for n in range(steps)]


@pytest.mark.parametrize("spec", [(None, ("w", "d")), (None, "w"), ()])
def test_each_byte_is_uploaded_once(mesh, relayed, spec):
    value = np.ones((512, 512), np.float32)
    jax.device_put(value, NamedSharding(mesh, P(*spec))).block_until_ready()
    assert relayed() == value.nbytes


def test_many_uploads_in_a_row_all_arrive():
    total = jnp.zeros(8, jnp.int32)
    for step in range(1000):
        total += np.full(8, step, np.int32)
    assert int(total[0]) == sum(range(1000))


def test_refused_uploads_do_not_hold_up_later_ones():
    errors = []
    with jax.transfer_guard_host_to_device("disallow_explicit"):
        for _ in range(200):
            with pytest.raises(jax.errors.JaxRuntimeError, match="Disallowed") as raised:
                jax.device_put(MATRIX)
            errors.append(raised)
    np.testing.assert_array_equal(jax.device_put(MATRIX), MATRIX)


def test_a_reshard_between_any_meshes_keeps_the_value_and_skips_the_controller(relayed):
    devices = np.array(jax.devices())
    grids = [devices.reshape(2, 2), devices[[2, 3]].reshape(2, 1), devices[[1]].reshape(1, 1)]
    specs = [P(), P("a"), P("b", "a")]
    places = [NamedSharding(Mesh(grid, ("a", "b")), s) for grid in grids for s in specs]
    for source, target in itertools.product(places, places):
        x = jax.device_put(MATRIX, source).block_until_ready()
        relayed()
        moved = jax.device_put(x, target).block_until_ready()
        assert relayed() == 0, (source, target)
        for shard in moved.addressable_shards:
            np.testing.assert_array_equal(shard.data, MATRIX[shard.index])


def test_resharding_256_mib_skips_the_controller(relayed):
    devices = np.array(jax.devices())
    first, second = Mesh(devices[[0, 2]], "x"), Mesh(devices[[3, 1]], "x")

    def fill():
        return jnp.arange(1 << 26, dtype=jnp.int32).reshape(8192, 8192)

    rows = jax.jit(fill, out_shardings=NamedSharding(first, P("x")))()
    columns = jax.device_put(rows, NamedSharding(first, P(None, "x")))
    moved = jax.device_put(columns, NamedSharding(second, P(None, "x")))
    assert jax.jit(lambda x: (x == fill()).all())(moved)
    assert relayed() < 1 << 20


def test_arrays_cross_to_the_local_cpu_and_back(mesh):
    local = jax.sharding.SingleDeviceSharding(byway.local_cpu())
    for place in (jax.sharding.SingleDeviceSharding(jax.devices()[2]), NamedSharding(mesh, P("w"))):
        here = jax.device_put(jax.device_put(MATRIX, place), local)
        assert here.sharding == local
        np.testing.assert_array_equal(jax.device_put(here + 1, place), MATRIX + 1)


@pytest.mark.parametrize("reshard", [pathways_reshard.reshard, plugin_reshard.reshard])
@pytest.mark.parametrize("donate", [False, True])
def test_pathwaysutils_reshards(mesh, reshard, donate):
    x = jax.device_put(MATRIX, NamedSharding(mesh, P("w", "d")))
    target = NamedSharding(Mesh(mesh.devices[1], "x"), P(None, "x"))
    moved = reshard({"x": x}, {"x": target}, donate=donate)["x"]
    assert (moved.sharding, x.is_deleted()) == (target, donate)
    np.testing.assert_array_equal(moved, MATRIX)


def test_pathwaysutils_splits_and_concatenates_by_mesh_axis(mesh):
    x = jax.device_put(MATRIX, NamedSharding(mesh, P("w", "d")))
    halves = split_by_mesh_axis.split_by_mesh_axis(x, "w")
    np.testing.assert_array_equal(halves[1], MATRIX[4:])
    joined = concatenate_by_mesh_axis.concatenate_by_mesh_axis([h + 1 for h in halves], "w")
    np.testing.assert_array_equal(joined, MATRIX + 1)


def test_ctrl_c_at_the_very_start_of_a_conversion_to_numpy_is_not_lost():
    def interrupt(frame, event, arg):
        if event == "call":
            raise KeyboardInterrupt

    x = jnp.arange(3)
    with pytest.raises(KeyboardInterrupt):
        # Python removes the hook once it has raised.
        sys.setprofile(interrupt)
        np.asarray(x)
    assert np.asarray(x).tolist() == [0, 1, 2]


def test_the_buffer_protocol_and_dlpack_export_a_copy():
    for device in (jax.devices()[3], byway.local_cpu()):
        x = jax.device_put(MATRIX, device)
        assert memoryview(x).tobytes() == MATRIX.tobytes()
        np.testing.assert_array_equal(np.from_dlpack(x), MATRIX)
    with pytest.raises(BufferError, match="only be exported as a copy"):
        np.from_dlpack(jnp.ones(3), copy=False)
