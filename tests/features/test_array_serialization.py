"""JAX's own serializer goes through the workers, and plain JAX reads and writes the same files."""

import asyncio
from contextlib import contextmanager

import byway
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checkpoint_trees import assert_same
from harness import BYWAY, byway_run, code, run
from jax.errors import JaxRuntimeError
from jax.experimental.array_serialization import pytree_serialization, serialization
from jax.experimental.array_serialization.tensorstore_impl import get_tensorstore_spec
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

VALUES = np.arange(1 << 16, dtype=np.float32).reshape(256, -1)


@pytest.fixture
def arrays(mesh):
    def put(array, *spec):
        return jax.device_put(array, NamedSharding(mesh, P(*spec)))

    return jax.block_until_ready(
        [
            put(VALUES, "w", "d"),
            put(VALUES.astype(jnp.bfloat16), None, "w"),
            put(np.zeros((256, 256), np.int32), "d"),
            put(np.float32(3)),
            jnp.asarray(VALUES > 9),
        ]
    )


@contextmanager
def through_workers():
    before = byway.status()["controller"]["relayed_bytes"]
    yield
    assert byway.status()["controller"]["relayed_bytes"] - before < VALUES.nbytes / 8


@contextmanager
def plain_jax():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BYWAY_CHECKPOINT_MEND", "0")
        yield


def save(arrays, paths, **options):
    manager = serialization.GlobalAsyncCheckpointManager()
    manager.serialize_with_paths(arrays, list(map(str, paths)), **options)
    manager.wait_until_finished()


def restore(like, paths, **options):
    manager = serialization.GlobalAsyncCheckpointManager()
    shardings = [x.sharding for x in like]
    return manager.deserialize_with_paths(shardings, list(map(str, paths)), **options)


@pytest.mark.parametrize(
    ("writer", "reader"),
    [(through_workers, plain_jax), (plain_jax, through_workers), (through_workers,) * 2],
)
def test_the_manager_and_trees(arrays, tmp_path, writer, reader):
    paths = [tmp_path / "flat" / name for name in ("a", "b", "c", "deep/d", "e")]
    local = jax.device_put(np.arange(3), byway.local_cpu())
    tree = {"arrays": arrays, "local": local, "none": None}
    shardings = jax.tree.map(lambda x: x.sharding, tree)
    committed = []
    with writer():
        save(
            arrays,
            paths,
            on_commit_callback=lambda: committed.append(len(list(paths[0].iterdir()))),
        )
        pytree_serialization.save(tree, tmp_path / "tree")
    assert committed == [5]
    with reader():
        restored = [restore(arrays, paths), pytree_serialization.load(tmp_path / "tree", shardings)]
    assert_same(restored, [arrays, tree])


def test_a_restore_reshards_casts_and_pads_as_jax_does(arrays, tmp_path):
    save(arrays[:1], [tmp_path])
    options = {"global_shapes": [(300, 8)], "dtypes": [jnp.bfloat16]}
    with through_workers():
        ours = restore(arrays[1:2], [tmp_path], **options)
    with plain_jax():
        assert_same(ours, restore(arrays[1:2], [tmp_path], **options))


@pytest.mark.parametrize("ocdbt", [False, True])
def test_the_coroutines_with_specs_that_have_metadata(arrays, tmp_path, ocdbt):
    spec = get_tensorstore_spec(tmp_path / "x", ocdbt, arr=arrays[0])

    async def round_trip():
        with through_workers():
            await serialization.async_serialize(arrays[0], spec)
            restored = await serialization.async_deserialize(arrays[0].sharding, spec)
        assert_same(restored, arrays[0])

    asyncio.run(round_trip())
    assert run([BYWAY, "checkpoint", "verify", tmp_path]).stdout.startswith("arrays: 1 intact")


def test_a_spec_with_a_compressor_of_its_own_stays_with_jax(arrays, tmp_path, caplog):
    spec = serialization.get_tensorstore_spec(tmp_path)
    spec["metadata"] = {"compressor": {"id": "zlib"}, "shape": VALUES.shape, "chunks": [128, 128]}
    serialization.run_serialization(arrays[:1], [spec])
    assert "zlib" in (tmp_path / ".zarray").read_text()
    assert_same(restore(arrays[:1], [tmp_path]), arrays[:1])
    assert "passes through the client" in caplog.text


def test_as_in_jax_only_an_array_of_the_same_type_is_written_again(arrays, tmp_path):
    x = arrays[0]
    for number, writer in enumerate((plain_jax, through_workers, plain_jax, through_workers)):
        y = x + number
        with writer():
            save([y], [tmp_path])
        assert_same(restore([x], [tmp_path]), [y])
    with pytest.raises(JaxRuntimeError, match=r"already there, for float32\[256, 256\]"):
        save([x[:128]], [tmp_path])
    assert_same(restore([x], [tmp_path]), [y])


def test_a_step_may_donate_what_is_being_saved(arrays, tmp_path):
    manager = serialization.GlobalAsyncCheckpointManager()
    manager.serialize_with_paths(arrays[:1], [str(tmp_path)])
    x = jax.jit(lambda x: x + 1, donate_argnums=0)(arrays[0])
    np.testing.assert_array_equal(
        manager.deserialize_with_paths([x.sharding], [str(tmp_path)])[0], VALUES
    )


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("0.1", lambda data: None, "0.1: it is missing"),
        ("0.1", lambda data: data[:99] + bytes(99) + data[198:], "0.1: .*checksum"),
        (".zarray", lambda data: data.replace(b"[256", b"[216"), "metadata is damaged"),
    ],
)
def test_damage_is_refused(arrays, tmp_path, name, damage, message):
    save(arrays[:1], [tmp_path])
    data = damage((tmp_path / name).read_bytes())
    (tmp_path / name).unlink()
    if data is not None:
        (tmp_path / name).write_bytes(data)
    with pytest.raises(JaxRuntimeError, match=message):
        restore(arrays[:1], [tmp_path])


def test_pulling_over_a_gibibyte_through_the_client_is_mentioned_once():
    script = """
        import sys, jax, numpy as np
        rows = jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P("x"))
        make = jax.jit(lambda: jax.numpy.zeros(32 << 20), out_shardings=rows)
        for number in range(1, 11):
            x = make()
            for part in [x, x] if number % 2 else [shard.data for shard in x.addressable_shards]:
                np.asarray(part)
            print("pulled", number * 128, file=sys.stderr)
    """
    lines = byway_run(code(script), workers=1).stderr.splitlines()
    (notice,) = [n for n, line in enumerate(lines) if "through the client" in line]
    assert lines[notice - 1] == "pulled 1024" and "Orbax" in lines[notice]
