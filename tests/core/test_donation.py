"""What a donation costs a worker in memory, and what its budget makes of that."""

from pathlib import Path

import byway
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from checkpoint_trees import restore, save
from harness import bytes_in_use, eventually
from jax.errors import JaxRuntimeError
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

MIB = 1 << 20
BUDGET = 150 * MIB


@pytest.fixture(scope="module")
def worker():
    with byway.start(workers=1, devices_per_worker=2, memory_per_worker=BUDGET) as cluster:
        yield cluster.status()["workers"][0]["pid"]


@pytest.fixture(autouse=True)
def empty(worker):
    eventually(lambda: bytes_in_use(byway.status()) < MIB)


def sharding(*spec, memory="device"):
    return NamedSharding(Mesh(np.array(jax.devices()), "x"), P(*spec), memory_kind=memory)


def growth(pid, work):
    """The result, and by how many bytes the process's memory was at most above its start."""

    def peak():
        return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) << 10

    Path(f"/proc/{pid}/clear_refs").write_text("5")
    before = peak()
    return jax.block_until_ready(work()), peak() - before


@pytest.mark.parametrize("was_read", [False, True], ids=["at once", "after another program"])
@pytest.mark.parametrize("origin", ["restored", "uploaded"])
def test_restored_and_uploaded_arrays_are_donated_in_place(worker, tmp_path, origin, was_read):
    values = np.arange(24 * MIB, dtype=np.int32)
    x = jax.device_put(values, sharding("x"))
    step = jax.jit(lambda x: x + 1, donate_argnums=0).lower(x).compile()
    ends = jax.jit(lambda x: x.max()).lower(x).compile()
    if origin == "restored":
        save(tmp_path / "c", {"x": x})
        like = jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding)
        x.delete()
        x = restore(tmp_path / "c", {"x": like})["x"]
    x.block_until_ready()
    (largest, x), grown = growth(worker, lambda: (ends(x) if was_read else values[-1], step(x)))
    assert grown < values.nbytes / 3
    assert largest == values[-1] and np.array_equal(x, values + 1)


@pytest.mark.parametrize(
    ("spec", "memory"), [((), "device"), (("x",), "device"), (("x",), "pinned_host")]
)
def test_a_large_upload_that_is_donated_spares_its_replicas_and_copies(worker, spec, memory):
    values, place = np.arange(8 * MIB, dtype=np.int32), sharding(*spec, memory=memory)
    step = jax.jit(
        lambda x: jax.device_put(x, sharding(*spec)) + 1, donate_argnums=0, out_shardings=place
    )
    x = jax.device_put(values, place)
    # This copy shares the upload's memory.
    other = "device" if memory == "pinned_host" else "pinned_host"
    copy = jax.device_put(x, place.with_memory_kind(other)).block_until_ready()
    x = step(x)
    assert np.array_equal(copy, values)
    del copy
    for result in (x, step(jax.device_put(values, place))):
        assert all(np.array_equal(s.data, values[s.index] + 1) for s in result.addressable_shards)


def test_the_budget_counts_the_copy_of_an_array_that_is_still_needed(worker):
    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    x = step(jax.jit(lambda: jnp.zeros(24 * MIB), out_shardings=sharding("x"))())
    kept = jax.device_put(x, x.sharding, may_alias=False)
    with pytest.raises(JaxRuntimeError, match="RESOURCE_EXHAUSTED.*argument 0 is donated, but cop"):
        step(x).block_until_ready()
    assert step(kept).max() == 2


def test_zeros_that_were_copied_from_device_to_device_are_donated_in_place(worker):
    x = jnp.zeros(24 * MIB, device=sharding("x")).block_until_ready()
    assert jax.jit(lambda x: x + 1, donate_argnums=0)(x).min() == 1


def test_state_in_pinned_host_is_donated_while_it_is_saved(worker, tmp_path):
    host = sharding("x", memory="pinned_host")
    step = jax.jit(
        lambda x: jax.device_put(x, sharding("x")) + 1, out_shardings=host, donate_argnums=0
    )
    x = step(jax.device_put(np.zeros(8, np.float32), host))
    with ocp.CheckpointManager(tmp_path) as manager:
        for number in (1, 2):
            manager.save(number, args=ocp.args.StandardSave({"x": x}))
            x = step(x)
        manager.wait_until_finished()
        for number in (1, 2):
            restored = manager.restore(number, args=ocp.args.StandardRestore({"x": x}))["x"]
            assert restored.sharding == host and step(restored).tolist() == [number + 1] * 8
