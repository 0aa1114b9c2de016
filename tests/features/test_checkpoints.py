"""Plain Orbax code saves and restores through the workers, and plain Orbax reads the result."""

import datetime
import itertools
import json
import resource
import signal
from collections import defaultdict
from contextlib import contextmanager

import checkpoint_trees as trees
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import psutil
import pytest
import tensorstore as ts
from checkpoint_trees import LAYOUTS, abstract, assert_same, restore, save
from harness import byway_run, code, eventually, native_run
from jax.errors import JaxRuntimeError
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from orbax.checkpoint import v1
from orbax.checkpoint._src.handlers.base_pytree_checkpoint_handler import (
    BasePyTreeCheckpointHandler,
)
from orbax.checkpoint._src.serialization import cloud_pathways_array_handler, types
from pathwaysutils.persistence import helper
from pathwaysutils.plugin_executable import PluginExecutable

MINUTE = datetime.timedelta(minutes=1)
ZSTD_MAGIC = bytes.fromhex("28b52ffd")


def put(mesh, array, *spec):
    return jax.device_put(array, NamedSharding(mesh, P(*spec)))


def noise(*shape):
    return np.random.default_rng(1).normal(size=shape).astype(np.float32)


def target(mesh, shape, dtype, *spec):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P(*spec)))


def read(path, name, like):
    """Restores one array with the request of pathwaysutils."""
    arrays, done = helper.read_arrays(
        str(path),
        [name],
        [like.dtype],
        [like.shape],
        [like.sharding],
        like.sharding.mesh.devices,
        MINUTE,
    )
    done.result()
    return np.asarray(arrays[0])


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@contextmanager
def counting(cluster, direction):
    """Yields a list that is then filled with the growth of each worker's counters."""
    grown, before = [], cluster.status()["workers"]
    yield grown
    for old, new in zip(before, cluster.status()["workers"], strict=True):
        grown.append({k: v - old["io"][direction][k] for k, v in new["io"][direction].items()})


@contextmanager
def on_workers(cluster, direction):
    """Checks that every worker moves data, and that next to none passes through the controller."""
    relayed = cluster.status()["controller"]["relayed_bytes"]
    with counting(cluster, direction) as grown:
        yield
    assert all(worker["requested_bytes"] > 0 for worker in grown)
    assert cluster.status()["controller"]["relayed_bytes"] - relayed < 20_000


@pytest.fixture(scope="module")
def tree(cluster):
    return jax.block_until_ready(trees.state(trees.mesh_of(jax.devices()), empty=True))


@pytest.fixture(scope="module")
def from_orbax(tmp_path_factory):
    folder = tmp_path_factory.mktemp("orbax")
    native_run([trees.__file__, "write", folder], devices=6)
    return folder


def test_plain_orbax_restores_what_byway_saved_on_other_devices(
    cluster, tree, tmp_path, monkeypatch
):
    for (ocdbt, zarr3), zstd in itertools.product(LAYOUTS, "01"):
        monkeypatch.setenv("BYWAY_CHECKPOINT_ZSTD", zstd)
        with on_workers(cluster, "write"):
            save(tmp_path / f"mended-{ocdbt}-{zarr3}-{zstd}", tree, ocdbt, zarr3)

    # The stock handler does not tell the server which layout the user chose.
    monkeypatch.setenv("BYWAY_CHECKPOINT_MEND", "0")
    store = ocp.type_handlers.get_type_handler(jax.Array)._array_metadata_store
    registry = ocp.type_handlers.create_type_handler_registry(
        *[(kind, ocp.type_handlers.get_type_handler(kind)) for kind in (int, np.ndarray)],
        (
            jax.Array,
            cloud_pathways_array_handler.CloudPathwaysArrayHandler(array_metadata_store=store),
        ),
    )
    for ocdbt, zarr3 in LAYOUTS:
        with on_workers(cluster, "write"):
            save(
                tmp_path / f"stock-{ocdbt}-{zarr3}",
                tree,
                ocdbt,
                zarr3,
                type_handler_registry=registry,
            )

    assert len(native_run([trees.__file__, "check", tmp_path], devices=3).stdout.split()) == 12
    monkeypatch.delenv("BYWAY_CHECKPOINT_MEND")
    for path in tmp_path.iterdir():
        assert_same(restore(path, tree), tree)


@pytest.mark.parametrize("zstd", [True, False])
@pytest.mark.parametrize(("ocdbt", "zarr3"), LAYOUTS)
def test_byway_restores_what_plain_orbax_saved(cluster, tree, from_orbax, ocdbt, zarr3, zstd):
    like = {**tree, "arrays": {k: v for k, v in tree["arrays"].items() if k != "empty"}}
    with on_workers(cluster, "read"):
        restored = restore(from_orbax / f"{ocdbt}-{zarr3}-{zstd}", like)
    assert_same(restored, like)


def test_restore_without_a_target_uses_the_saved_shardings(cluster, tree, tmp_path):
    save(tmp_path / "c", tree)
    with on_workers(cluster, "read"), pytest.warns(UserWarning, match="Sharding info"):
        restored = restore(tmp_path / "c")
    assert_same(restored, tree)


def test_v1_api(cluster, tree, tmp_path):
    with on_workers(cluster, "write"):
        v1.save_async(tmp_path / "c", tree).result()
    with on_workers(cluster, "read"):
        restored = v1.load(tmp_path / "c", abstract(tree))
    assert_same(restored, tree)


def test_training_goes_on_and_donates_what_is_being_saved(cluster, mesh, tmp_path):
    step = jax.jit(lambda state: jax.tree.map(lambda x: x + 1, state), donate_argnums=0)
    start = np.arange(1 << 20, dtype=np.float32).reshape(1024, -1)
    state = jax.block_until_ready({"a": put(mesh, start, "w", "d"), "b": put(mesh, start)})
    like = abstract(state)
    with ocp.CheckpointManager(f"{tmp_path}/my runs/") as manager:
        with on_workers(cluster, "write"):
            for number in range(3):
                manager.save(number, args=ocp.args.StandardSave(state))
                state = step(state)
            manager.wait_until_finished()
        for number in range(3):
            restored = step(manager.restore(number, args=ocp.args.StandardRestore(like)))
            for shard in (*restored["a"].addressable_shards, *restored["b"].addressable_shards):
                np.testing.assert_array_equal(shard.data, start[shard.index] + number + 1)


@pytest.mark.parametrize("variable", ["0", "1"], ids=["plain", "with pathwaysutils"])
def test_a_script_needs_no_setting(tmp_path, variable):
    script = f"""
        import jax, byway
        if {variable}:
            import pathwaysutils
            pathwaysutils.initialize()
        rows = jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P("x"))
        x = jax.device_put(jax.numpy.arange(8.0), rows)
        from orbax.checkpoint import v1
        v1.save("{tmp_path}/c", {{"x": x}})
        assert (v1.load("{tmp_path}/c", {{"x": x}})["x"] == x).all()
        print([w["io"][d]["requested_bytes"] for w in byway.status()["workers"] for d in w["io"]])
    """
    env = {"ENABLE_PATHWAYS_PERSISTENCE": variable}
    assert byway_run(code(script), devices=1, env=env).stdout.strip() == "[16, 16, 16, 16]"


def test_orbax_colocated_python_path_survives_a_donating_step(cluster, mesh, tmp_path):
    state, donated = ({"x": put(mesh, noise(8, 8), "w", "d")} for _ in range(2))
    with ocp.AsyncCheckpointer(trees.colocated_handler()) as checkpointer:
        checkpointer.save(tmp_path / "c", donated)
        jax.jit(lambda x: x + 1, donate_argnums=0)(donated["x"]).block_until_ready()
        checkpointer.wait_until_finished()
        assert len(list((tmp_path / "c").glob("ocdbt.process_*"))) == 2
        args = ocp.checkpoint_utils.construct_restore_args(state)
        restored = checkpointer.restore(tmp_path / "c", ocp.args.PyTreeRestore(restore_args=args))
    assert_same(restored, state)
    assert_same(restore(tmp_path / "c", state), state)


def test_casts_match_numpy(cluster, mesh, tmp_path):
    every_half = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        floats = np.concatenate([every_half.astype(np.float32), noise(4096) * 1e5, noise(4096)])
        floats = floats[~np.isnan(floats)][:-2]
        small = np.arange(-8, 8, dtype=np.float32).repeat(2) / 2
        narrow = [name for name in trees.DTYPES if "float" in name and "e8m0" not in name]
        pairs = [(floats, name) for name in [*narrow, "float64", "complex64", "bool"]]
        pairs += [(small.astype(name), "float32") for name in [*narrow, "int4", "int8", "bool"]]
        pairs += [(small, name) for name in ("int4", "int8", "int64")]
        pairs += [
            (small.astype(np.int64) << 20, n) for n in ("uint8", "int32", "uint64", "bfloat16")
        ]
        expected = {str(n): source.astype(name) for n, (source, name) in enumerate(pairs)}
    with jax.enable_x64():
        state = {str(n): put(mesh, source, "w") for n, (source, _) in enumerate(pairs)}
        like = {name: target(mesh, x.shape, x.dtype, "d") for name, x in expected.items()}
        save(tmp_path / "late", state)
        save(
            tmp_path / "early",
            state,
            save_args={k: ocp.SaveArgs(dtype=x.dtype) for k, x in like.items()},
        )
        for path in tmp_path.iterdir():
            assert_same(restore(path, like), expected)
    assert (
        ocp.PyTreeCheckpointer().metadata(tmp_path / "early").item_metadata["0"].dtype == narrow[0]
    )


@pytest.mark.parametrize("seed", range(12))
def test_any_chunks_onto_any_sharding_with_tensorstore_as_the_oracle(cluster, mesh, tmp_path, seed):
    rng = np.random.default_rng(seed)
    shape = [int(n) for n in rng.permutation([4, 8, 1200])[: 1 + seed % 3]]
    chunks = [int(rng.integers(max(n // 8, 1), n + 3)) for n in shape]
    # Small nodes make a tree of several levels.
    config = {"max_decoded_node_bytes": 200, "max_inline_value_bytes": 20}
    kvstore = {"driver": "ocdbt", "base": f"file://{tmp_path}/", "path": "x/", "config": config}
    metadata = {"chunks": chunks, "compressor": {"id": "zstd"} if seed % 2 else None}
    spec = {"driver": "zarr", "kvstore": kvstore, "metadata": metadata}
    stored = ts.open(spec, create=True, dtype=ts.float32, shape=shape).result()
    stored.write(noise(*shape)).result()
    for axes in itertools.islice(itertools.permutations(["w", "d", None], len(shape)), 4):
        like = target(mesh, shape, np.float32, *axes)
        np.testing.assert_array_equal(read(tmp_path, "x", like), stored.read().result())


def test_another_shape_is_refused_unless_orbax_is_told_to_pad(cluster, mesh, tmp_path):
    save(tmp_path / "c", {"x": put(mesh, noise(6, 8), "w")})
    like = {"x": target(mesh, (8, 4), np.float32, "w", "d")}
    with pytest.raises(JaxRuntimeError, match=r'"x".*shape \[6, 8\], but \[8, 4\]'):
        restore(tmp_path / "c", like)
    padded = restore(tmp_path / "c", like, strict=False)["x"]
    np.testing.assert_array_equal(padded, np.pad(noise(6, 8)[:, :4], ((0, 2), (0, 0))))


def test_blosc_falls_back_on_the_client(cluster, mesh, tmp_path, caplog):
    state = {"x": put(mesh, noise(8, 8), "w")}
    blosc = BasePyTreeCheckpointHandler(compression_spec=types.BloscCompression())
    save(tmp_path / "c", state, handler_impl=blosc)
    assert_same(restore(tmp_path / "c", state), state)
    assert "passes through the client" in caplog.text


@pytest.mark.parametrize("ocdbt", [True, False])
@pytest.mark.parametrize("zstd", [0, 3])
def test_metrics_agree_with_the_files(cluster, mesh, tmp_path, monkeypatch, ocdbt, zstd):
    monkeypatch.setenv("BYWAY_CHECKPOINT_ZSTD", str(zstd))
    state = {name: put(mesh, np.round(noise(512, 512))) for name in "abcd"}
    heard = defaultdict(dict)

    def listen(name, value, **labels):
        if "worker" in labels:
            heard[name.removeprefix("/jax/orbax/")][int(labels["worker"])] = value

    jax.monitoring.register_scalar_listener(listen)
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        with counting(cluster, "write") as written:
            save(tmp_path / "c", state, ocdbt)
        with counting(cluster, "read") as were_read:
            restore(tmp_path / "c", state)
    finally:
        jax.monitoring.unregister_scalar_listener(listen)
        jax.monitoring.unregister_event_duration_listener(listen)

    from_client = ("_", "process_0", "commit_success")
    sizes = {p: len(b) for p, b in files(tmp_path).items() if not p.name.startswith(from_client)}
    # Orbax merges the workers' index into one of its own, and a restore reads only that.
    own = {p for p in sizes if not ocdbt or "ocdbt.process_" in str(p)}
    merged = {p for p in own if ocdbt and not p.read_bytes().startswith(ZSTD_MAGIC)}
    assert sum(worker["raw_bytes"] for worker in written) == sum(sizes[p] for p in own)
    size = sum(sizes[p] for p in sizes.keys() - merged)
    # Four replicas are written once, half by each worker, and read once by each worker.
    assert [worker["requested_bytes"] for worker in written] == [2 << 20] * 2
    assert [(w["requested_bytes"], w["raw_bytes"]) for w in were_read] == [(4 << 20, size)] * 2
    assert (size < 2 << 20) == bool(zstd)
    for direction, workers in (("write", written), ("read", were_read)):
        for number, worker in enumerate(workers):
            requested, raw = worker["requested_bytes"] / 2**30, worker["raw_bytes"] / 2**30
            for name, value in {
                "total_duration_secs": worker["seconds"],
                "io/requested/gbytes": requested,
                "io/raw/gbytes": raw,
                "io/requested/throughput/gbytes_per_sec": requested / worker["seconds"],
                "io/raw/throughput/gbytes_per_sec": raw / worker["seconds"],
                "io/compression_ratio": requested / raw,
            }.items():
                assert heard[f"{direction}/worker/{name}"][number] == pytest.approx(value, rel=1e-4)


@pytest.mark.parametrize("spec", [("w",), (None, "w")], ids=["rows", "columns"])
def test_a_worker_reads_only_its_part_of_a_chunk_without_a_checksum(
    cluster, mesh, tmp_path, monkeypatch, spec
):
    monkeypatch.setenv("BYWAY_CHECKPOINT_MEND", "0")
    save(tmp_path / "c", {"x": jnp.asarray(noise(64, 4096))}, use_compression=False)
    with counting(cluster, "read") as grown:
        array = read(tmp_path / "c", "x", target(mesh, (64, 4096), np.float32, *spec))
    np.testing.assert_array_equal(array, noise(64, 4096))
    assert all(0 < worker["raw_bytes"] - (512 << 10) < 1000 for worker in grown)


@pytest.mark.parametrize(
    ("ocdbt", "zstd", "damage"),
    [
        *itertools.product([True, False], "01", ["missing", "truncated"]),
        (True, "1", "changed"),
        (False, "1", "changed"),
    ],
)
def test_a_damaged_chunk_fails_and_names_the_array(
    cluster, mesh, tmp_path, monkeypatch, ocdbt, zstd, damage
):
    monkeypatch.setenv("BYWAY_CHECKPOINT_ZSTD", zstd)
    state = {"weights": put(mesh, noise(256, 64), "w")}
    save(tmp_path / "c", state, ocdbt)
    path, data = max(files(tmp_path).items(), key=lambda file: len(file[1]))
    path.unlink()
    if damage != "missing":
        path.write_bytes(data[:-100] + (data[:50] + data[-50:] if damage == "changed" else b""))
    with pytest.raises(
        JaxRuntimeError, match=r'worker \d: array "weights": chunk.*(missing|truncated)'
    ):
        restore(tmp_path / "c", state)


def test_only_an_old_checkpoint_may_leave_out_zeros(cluster, mesh, tmp_path, monkeypatch):
    state = {"x": put(mesh, np.float32([0, 0, 1, 2]), "w")}
    monkeypatch.setenv("BYWAY_CHECKPOINT_MEND", "0")
    save(tmp_path / "c", state, ocdbt=False)
    monkeypatch.delenv("BYWAY_CHECKPOINT_MEND")
    (tmp_path / "c/x/0").unlink()
    with pytest.raises(JaxRuntimeError, match="x/0: it is missing"):
        restore(tmp_path / "c", state)
    metadata = json.loads((tmp_path / "c/_METADATA").read_text())
    del metadata["store_array_data_equal_to_fill_value"]
    (tmp_path / "c/_METADATA").write_text(json.dumps(metadata))
    assert_same(restore(tmp_path / "c", state), state)


@pytest.mark.parametrize("name", ["../outside", "a/../../outside", "{}/outside"])
def test_a_name_cannot_leave_the_folder(cluster, mesh, tmp_path, name):
    name, x = name.format(tmp_path), put(mesh, noise(4))
    (tmp_path / "c").mkdir()
    with pytest.raises(JaxRuntimeError, match="not a path inside"):
        helper.write_arrays(str(tmp_path / "c"), [name], [x], MINUTE).result()
    assert not files(tmp_path)
    helper.write_arrays(str(tmp_path), ["outside"], [x], MINUTE).result()
    with pytest.raises(JaxRuntimeError, match="not a path inside"):
        read(tmp_path / "c", name, x)


def test_what_is_not_there_is_named(cluster, mesh, tmp_path):
    x = put(mesh, noise(4))
    with pytest.raises(JaxRuntimeError, match=r"worker \d: this worker sees no folder .*absent"):
        helper.write_arrays(str(tmp_path / "absent"), ["x"], [x], MINUTE).result()
    single = helper.get_write_request(f"{tmp_path}/", "x", x, MINUTE)
    PluginExecutable(single).call([x])[1].result()
    np.testing.assert_array_equal(read(tmp_path, "x", x), x)
    with pytest.raises(JaxRuntimeError, match="x/0 is already there"):
        helper.write_arrays(str(tmp_path), ["x"], [x + 1], MINUTE).result()
    np.testing.assert_array_equal(read(tmp_path, "x", x), x)
    with pytest.raises(JaxRuntimeError, match='"y": no array of that name'):
        read(tmp_path, "y", x)


def test_a_refused_write_commits_nothing_and_spares_earlier_steps(cluster, mesh, tmp_path):
    state = {"x": put(mesh, noise(512, 512), "w")}
    worker = psutil.Process(cluster.status()["workers"][1]["pid"])
    limits = worker.rlimit(resource.RLIMIT_FSIZE)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "0", state)
        checkpointer.wait_until_finished()
        worker.rlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            with pytest.raises(
                JaxRuntimeError, match=f"worker 1: cannot write {tmp_path}/1.*too large"
            ):
                checkpointer.save(tmp_path / "1", state)
                checkpointer.wait_until_finished()
        finally:
            worker.rlimit(resource.RLIMIT_FSIZE, limits)
    assert not (tmp_path / "1").exists()
    assert_same(restore(tmp_path / "0", state), state)


@pytest.mark.parametrize("ocdbt", [True, False])
def test_a_save_that_timed_out_never_reaches_the_next(cluster, mesh, tmp_path, monkeypatch, ocdbt):
    old = jax.block_until_ready({"x": put(mesh, noise(8, 8), "w")})
    new = jax.block_until_ready({"x": jnp.ones((8, 8))})
    slow = psutil.Process(cluster.status()["workers"][1]["pid"])
    slow.send_signal(signal.SIGSTOP)
    try:
        monkeypatch.setenv("BYWAY_CHECKPOINT_TIMEOUT", "0.2")
        with pytest.raises(JaxRuntimeError, match=f"saving to {tmp_path}/c.*timed out"):
            save(tmp_path / "c", old, ocdbt)
        monkeypatch.delenv("BYWAY_CHECKPOINT_TIMEOUT")
        assert not (tmp_path / "c").exists()
        # The worker that is awake takes its own files away.
        eventually(lambda: not list(tmp_path.rglob("*-0-[0-9]")))
        save(tmp_path / "c", new, ocdbt)
        committed = files(tmp_path)
    finally:
        slow.send_signal(signal.SIGCONT)
    eventually(lambda: all(worker["queued"] == 0 for worker in cluster.status()["workers"]))
    assert_same(restore(tmp_path / "c", old), new, shardings=False)
    assert files(tmp_path) == committed
