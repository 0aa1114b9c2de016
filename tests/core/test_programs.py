"""Compiling and running programs across two workers."""

import gc
import threading

import byway
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import bytes_in_use, eventually
from jax.experimental.layout import Format, Layout
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxlib import xla_client

pytestmark = pytest.mark.usefixtures("cluster")

MATRIX = np.arange(64, dtype=np.float32).reshape(8, 8)


def put(mesh, value, *spec):
    return jax.device_put(value, NamedSharding(mesh, P(*spec)))


def test_the_devices_are_in_two_other_processes(cluster):
    status = cluster.status()
    assert [device.id for device in jax.devices()] == [0, 1, 2, 3]
    assert [worker["device_ids"] for worker in status["workers"]] == [[0, 1], [2, 3]]
    assert len({worker["pid"] for worker in status["workers"]}) == 2


@pytest.mark.parametrize("spec", [(), ("w",), (None, "d"), ("d", "w"), (("d", "w"),)])
def test_a_sharded_product_equals_numpys(mesh, spec):
    product, total = jax.jit(lambda x: (x @ x.T, x.sum()))(put(mesh, MATRIX, *spec))
    np.testing.assert_array_equal(product, MATRIX @ MATRIX.T)
    assert total == MATRIX.sum()


def test_shards_follow_the_meshs_order_not_the_ids():
    mesh = jax.sharding.Mesh(np.array(jax.devices())[[3, 0, 2, 1]], "x")
    shift = [(i, (i + 1) % 4) for i in range(4)]
    rotate = jax.shard_map(
        lambda x: jax.lax.ppermute(x, "x", shift), mesh=mesh, in_specs=P("x"), out_specs=P("x")
    )
    np.testing.assert_array_equal(jax.jit(rotate)(put(mesh, MATRIX, "x")), np.roll(MATRIX, 2, 0))


def test_pmap_reduces_over_all_workers():
    totals = jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")(np.arange(4.0))
    np.testing.assert_array_equal(totals, [6] * 4)


def test_lapack_and_random_numbers_agree_with_the_local_cpu():
    def compute():
        noise = jax.random.normal(jax.random.key(7), (5, 5))
        return jnp.linalg.cholesky(noise @ noise.T + jnp.eye(5))

    with jax.default_device(byway.local_cpu()):
        expected = np.asarray(jax.jit(compute)())
    with jax.default_device(jax.devices()[3]):
        np.testing.assert_array_equal(jax.jit(compute)(), expected)


def test_collectives_on_overlapping_meshes_do_not_deadlock():
    devices = np.array(jax.devices())
    meshes = [jax.sharding.Mesh(devices[i], "x") for i in ([0, 2], [0, 1], [0, 1, 2, 3], [3, 1])]
    step = jax.jit(lambda x: x + x.sum() * 0 + 1)
    values = [put(mesh, np.zeros(4, np.float32), "x") for mesh in meshes]
    order = np.random.default_rng(0).integers(len(meshes), size=300)
    for which in order:
        values[which] = step(values[which])
    assert [float(value.max()) for value in values] == list(np.bincount(order))


def test_several_threads_share_one_client(mesh):
    step = jax.jit(lambda x, n: x + x.min() * 0 + n)
    results = {}

    def work(n):
        x = put(mesh, np.zeros(8, np.float32), ("w", "d"))
        for _ in range(50):
            x = step(x, n)
        results[n] = float(x.mean())

    threads = [threading.Thread(target=work, args=(n,)) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {n: 50 * n for n in range(4)}


def test_a_donated_array_is_deleted_and_its_copies_keep_their_values(mesh):
    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    x = step(put(mesh, MATRIX, "w", "d"))
    alias = jax.device_put(x, x.sharding, may_alias=False)
    elsewhere = jax.device_put(x, NamedSharding(mesh, P("d", "w")))
    y = x
    for _ in range(20):
        y = step(y)
    assert x.is_deleted()
    with pytest.raises(RuntimeError, match="deleted"):
        np.asarray(x)
    np.testing.assert_array_equal(y, MATRIX + 21)
    np.testing.assert_array_equal(alias, MATRIX + 1)
    np.testing.assert_array_equal(elsewhere, MATRIX + 1)


def test_a_copy_within_a_worker_survives_the_donation_of_its_source():
    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    x = step(jnp.zeros(1 << 16))
    neighbour = jax.device_put(x, jax.devices()[1]).block_until_ready()
    step(x).block_until_ready()
    assert float(neighbour.max()) == 1


def test_donating_one_replica_leaves_the_others(mesh):
    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    x = step(put(mesh, np.zeros(1 << 16, np.float32)))
    assert [float(shard.data.max()) for shard in x.addressable_shards] == [1] * 4


def test_dropped_arrays_and_shards_are_freed(cluster, mesh):
    gc.collect()
    # Takes earlier deletions along to both workers, and is kept so that none is under way.
    _kept = put(mesh, np.zeros(4, np.float32), ("w", "d")).block_until_ready()
    before = bytes_in_use(cluster.status())
    x = jax.jit(lambda x: x + 1)(put(mesh, np.zeros(1 << 20, np.float32), ("w", "d")))
    x.block_until_ready()
    assert bytes_in_use(cluster.status()) >= before + (4 << 20)
    shard = x.addressable_shards[3].data
    del x
    gc.collect()
    eventually(lambda: bytes_in_use(cluster.status()) <= before + (1 << 20))
    assert float(shard.sum()) == 1 << 18
    shard.delete()
    eventually(lambda: bytes_in_use(cluster.status()) <= before)


def test_ahead_of_time_programs_describe_themselves(mesh):
    x = put(mesh, MATRIX, "w")
    lowered = jax.jit(lambda x: x @ x).lower(x)
    assert lowered.cost_analysis()["flops"] == 2 * 8**3
    compiled = lowered.compile()
    assert compiled.cost_analysis()["flops"] > 0
    assert compiled.memory_analysis().argument_size_in_bytes == MATRIX.nbytes // 2
    assert "HloModule" in compiled.as_text()
    np.testing.assert_array_equal(compiled(x), MATRIX @ MATRIX)


def test_an_exported_program_runs(mesh):
    x = put(mesh, MATRIX, "w", "d")
    exported = jax.export.export(jax.jit(lambda x: x @ x))(x)
    np.testing.assert_array_equal(exported.call(x), MATRIX @ MATRIX)


def test_an_array_keeps_its_values_in_another_layout(mesh):
    columns = Format(Layout((1, 0)), NamedSharding(mesh, P("w")))
    x = jax.jit(lambda x: x + 1, out_shardings=columns)(MATRIX)
    np.testing.assert_array_equal(x, MATRIX + 1)
    swapped = jax.sharding.Mesh(mesh.devices[::-1], mesh.axis_names)
    moved = jax.device_put(x.addressable_shards[0].data, swapped.devices[0, 0])
    np.testing.assert_array_equal(jax.jit(lambda x: x * 2)(moved), (MATRIX[:4] + 1) * 2)


@pytest.mark.parametrize("spec", [None, ("w", "d")])
def test_a_program_that_does_not_compile_raises_and_the_session_goes_on(mesh, spec):
    x = jnp.asarray(MATRIX) if spec is None else put(mesh, MATRIX, *spec)
    unknown = jax.ffi.ffi_call("no_such_kernel", jax.ShapeDtypeStruct((), jnp.float32))
    with pytest.raises(jax.errors.JaxRuntimeError, match="no_such_kernel") as raised:
        jax.jit(unknown)(x).block_until_ready()
    assert "NOT_FOUND" not in str(raised.value)
    assert x.sum() == MATRIX.sum()


def test_a_program_that_points_into_the_client_is_refused_by_name(cluster, mesh):
    @jax.jit
    def inspect(x):
        jax.debug.inspect_array_sharding(x, callback=print)
        return x + 1

    with pytest.raises(jax.errors.JaxRuntimeError, match="inspect_array_sharding"):
        inspect(put(mesh, MATRIX, "w"))
    assert cluster.status()["failures"] == []


def test_compile_options_cannot_make_a_worker_write(tmp_path):
    options = {"xla_dump_to": str(tmp_path / "dump"), "xla_dump_hlo_as_text": True}
    lowered = jax.jit(lambda x: x * 3 + 0.25).lower(1.0)
    # Past the client package, which would fetch the dump and write it here.
    device, stock = jax.devices()[0], xla_client.CompileOptions()
    stock.env_option_overrides = list(options.items())
    stock.executable_build_options.debug_options.xla_dump_to = options["xla_dump_to"]
    program = device.client.compile_and_load(lowered.as_text(), [device], stock)
    assert program.execute([jax.device_put(np.float32(1), device)])[0] == 3.25
    assert list(tmp_path.iterdir()) == []


def test_memory_stats_follow_the_arrays_on_a_device():
    device = jax.devices()[2]
    before = device.memory_stats()["bytes_in_use"]
    x = jax.device_put(np.zeros(1 << 20, np.uint8), device).block_until_ready()
    stats = device.memory_stats()
    assert before + x.nbytes // 2 < stats["bytes_in_use"] < stats["bytes_limit"]


def test_kernels_that_a_later_import_of_jax_registers_are_on_the_workers(cluster):
    from jax.experimental import sparse

    matrix = sparse.BCSR.fromdense(2 * jnp.eye(3))
    np.testing.assert_array_equal(matrix @ jnp.arange(3.0), [0, 2, 4])
