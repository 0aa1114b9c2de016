"""Saves to storage that stalls, from simulated GPUs of 64 MiB each."""

import datetime
from contextlib import contextmanager

import byway
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tensorstore as ts
from checkpoint_trees import colocated_handler, restore, save
from harness import eventually
from jax.errors import JaxRuntimeError
from jax.experimental.array_serialization import serialization
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from pathwaysutils.persistence import helper
from stalled_storage import stalling_cluster

# Each shard is 40 MiB, so no device has room for a second copy.
SHAPE = (4, 10 << 20)


@pytest.fixture(scope="module")
def stalls(tmp_path_factory):
    with stalling_cluster(tmp_path_factory.mktemp("stalls")) as folder:
        yield folder


@contextmanager
def stalled(flag):
    flag.touch()
    try:
        yield
    finally:
        flag.unlink()


def rows():
    return NamedSharding(Mesh(np.array(jax.devices()), "x"), P("x"))


def of_workers(name):
    return [worker[name] for worker in byway.status()["workers"]]


def step(x):
    return x + 1


def with_orbax(path, x, handler=None):
    checkpointer = ocp.AsyncCheckpointer(handler or ocp.PyTreeCheckpointHandler())
    checkpointer.save(path, {"x": x})
    return checkpointer.close, lambda like: restore(path, {"x": like})["x"]


def with_colocated_python(path, x):
    return with_orbax(path, x, colocated_handler())


def with_the_stock_request(path, x):
    def read(like):
        devices = like.sharding.mesh.devices
        arrays, done = helper.read_arrays(
            str(path), ["x"], [like.dtype], [like.shape], [like.sharding], devices, minute
        )
        done.result()
        return arrays[0]

    path.mkdir()
    minute = datetime.timedelta(minutes=1)
    return helper.write_arrays(str(path), ["x"], [x], minute).result, read


def with_jax(path, x):
    manager = serialization.GlobalAsyncCheckpointManager()
    manager.serialize_with_paths([x], [str(path)])
    read = manager.deserialize_with_paths
    return manager.wait_until_finished, lambda like: read([like.sharding], [str(path)])[0]


@pytest.mark.parametrize(
    "start", [with_orbax, with_the_stock_request, with_jax, with_colocated_python]
)
def test_a_save_and_a_donating_step_duplicate_nothing_on_the_device(stalls, tmp_path, start):
    donating = jax.jit(step, donate_argnums=0)
    eventually(lambda: sum(of_workers("bytes_in_use")) < 1 << 20)
    x = donating(jax.jit(lambda: jnp.ones(SHAPE), out_shardings=rows())())
    like = jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding)
    duplicated = of_workers("duplicated_bytes")
    with stalled(stalls / "data"):
        finish, read = start(tmp_path / "c", x)
        x = donating(donating(x)).block_until_ready()
        assert of_workers("duplicated_bytes") == duplicated
        assert max(of_workers("bytes_in_use")) < 81 << 20
        # The save holds no shard that the script lets go of, either.
        del x
        eventually(lambda: sum(of_workers("bytes_in_use")) < 1 << 20 and all(of_workers("queued")))
    finish()
    restored = donating(read(like))
    assert (np.asarray(restored) == 3).all()
    assert of_workers("duplicated_bytes") == duplicated


def test_offloaded_state_is_saved_and_donated_beside_full_devices(stalls, tmp_path):
    host = rows().with_memory_kind("pinned_host")
    eventually(lambda: sum(of_workers("bytes_in_use")) < 1 << 20)
    weights = jax.jit(lambda: jnp.ones(SHAPE), out_shardings=rows())().block_until_ready()
    offloaded = jax.device_put(np.ones(SHAPE, np.float32), host)
    with stalled(stalls / "data"):
        finish, read = with_orbax(tmp_path / "c", offloaded)
        offloaded = jax.jit(lambda x: x, donate_argnums=0, out_shardings=host)(offloaded)
        offloaded.block_until_ready()
    finish()
    restored = read(offloaded)
    assert restored.sharding == host and (np.asarray(restored) == 1).all()
    del weights


def test_a_save_that_is_cancelled_during_its_commit_removes_nothing(stalls, tmp_path, monkeypatch):
    values = np.arange(4096, dtype=np.float32).reshape(4, -1)
    monkeypatch.setenv("BYWAY_CHECKPOINT_TIMEOUT", "1")
    with stalled(stalls / "commit"):
        with pytest.raises(JaxRuntimeError, match="timed out"):
            save(tmp_path / "c", {"x": jax.device_put(values, rows())})
        eventually(lambda: not any(of_workers("queued")))
    # A later save, after which any removal has had its time.
    monkeypatch.delenv("BYWAY_CHECKPOINT_TIMEOUT")
    save(tmp_path / "later", {"x": jax.device_put(values, rows())})
    (manifest,) = tmp_path.glob("c.*/**/manifest.ocdbt")
    keys = {"driver": "ocdbt", "base": f"file://{manifest.parent}/", "path": "x"}
    stored = ts.open({"driver": "zarr", "kvstore": keys}).result()
    np.testing.assert_array_equal(stored.read().result(), values)
