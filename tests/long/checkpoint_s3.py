"""Saves to and restores from a SeaweedFS that the tests start, where there is only loopback."""

import datetime

import byway
import jax
import numpy as np
import psutil
import pytest
import stores
import tensorstore as ts
from byway import safetensors
from byway._checkpoints import persistence
from checkpoint_trees import LAYOUTS, assert_same, mesh_of, restore, save, state
from etils import epath
from harness import BYWAY, ROOT, background, byway_command, code, eventually, native_run, run
from jax.errors import JaxRuntimeError
from pathwaysutils.persistence import helper
from stores import sharding

ENDPOINT = "http://127.0.0.1:8333"
# Each worker's half takes three parts of an upload.
VALUES = np.random.default_rng(0).standard_normal((10, 1 << 20), np.float32)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seaweed")
    with (
        stores.environment(folder, AWS_ENDPOINT=ENDPOINT, AWS_REGION="us-east-1", **stores.KEYS),
        stores.seaweedfs(folder, "models") as server,
        byway.start(workers=2),
    ):
        yield server


def files(path):
    path = epath.Path(path)
    return path._backend.fs(path).find(str(path))


def oracle(prefix, driver, ocdbt):
    base = {"driver": "s3", "bucket": "models", "endpoint": ENDPOINT, "aws_region": "us-east-1"}
    base |= {"path": f"{prefix}/", "aws_credentials": {"type": "environment"}}
    kvstore = {"driver": "ocdbt", "base": base} if ocdbt else base
    return ts.open({"driver": driver, "kvstore": kvstore, "path": "größe"}).result().read().result()


def read(location):
    entry = persistence.Entry("größe", VALUES.shape, VALUES.dtype, sharding(None, "x"))
    return persistence.read(location, [entry], "zarr", 60)[0]


def test_a_stock_request_reads_as_every_layout(store):
    x, minute = jax.device_put(VALUES, sharding("x")), datetime.timedelta(minutes=1)
    helper.write_arrays("s3://models/my run/", ["größe"], [x], minute).result()
    assert np.array_equal(read("s3://models/my run"), VALUES)
    for driver, ocdbt in [("zarr", False), ("zarr3", False), ("zarr", True), ("zarr3", True)]:
        assert np.array_equal(oracle("my run", driver, ocdbt), VALUES)


def test_packed_and_compressed(store, monkeypatch):
    monkeypatch.setenv("BYWAY_CHECKPOINT_ZSTD", "1")
    save("s3://models/packed", {"größe": jax.device_put(VALUES, sharding("x"))})
    assert np.array_equal(read("s3://models/packed"), VALUES)
    assert np.array_equal(oracle("packed", "zarr", True), VALUES)


def test_safetensors(store):
    tensors = {name: jax.device_put(VALUES, sharding("x")) for name in "ab"}
    safetensors.save("s3://models/hub", tensors, file_bytes=1)
    loaded = safetensors.load("s3://models/hub", sharding("x"))
    assert loaded.keys() == tensors.keys()
    assert all(np.array_equal(array, VALUES) for array in loaded.values())


def test_every_layout_round_trips_and_a_download_opens_in_plain_orbax(store, tmp_path):
    tree = state(mesh_of(jax.devices()), empty=True)
    for ocdbt, zarr3 in LAYOUTS:
        save(path := f"s3://models/all layouts/{ocdbt}-{zarr3}", tree, ocdbt, zarr3)
        assert_same(restore(path, tree), tree)
    for name in files("s3://models/all layouts"):
        copy = tmp_path / name.split("/", 2)[2]
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(epath.Path(f"s3://{name}").read_bytes())
    checked = native_run([ROOT / "tests/support/checkpoint_trees.py", "check", tmp_path])
    assert len(checked.stdout.split()) == len(LAYOUTS)


TRAINING = """
    import jax, jax.numpy as jnp, orbax.checkpoint as ocp, sys
    jax.set_mesh(jax.make_mesh((2,), ("x",)))
    x = jnp.zeros(1 << 26, jnp.int32, out_sharding=jax.P("x"))
    options = ocp.CheckpointManagerOptions(max_to_keep=2)
    with ocp.CheckpointManager("s3://models/run", options=options) as manager:
        last = manager.latest_step() or 0
        if last:
            x = manager.restore(last, args=ocp.args.StandardRestore({"x": x}))["x"]
        print("resumed", last, x.min(), x.max(), flush=True)
        for step in range(last + 1, int(sys.argv[1]) + 1):
            x += 1
            manager.save(step, args=ocp.args.StandardSave({"x": x}))
    print("kept", *manager.all_steps())
"""


def test_a_manager_resumes_after_a_killed_save_and_deletes_old_steps(store):
    def train(steps):
        return byway_command([*code(TRAINING), steps], devices=1)

    def is_half_written():
        return any("/3/default/ocdbt.process_" in name for name in files("s3://models/run/3"))

    assert run(train(2)).stdout == "resumed 0 0 0\nkept 1 2\n"
    with background(train(3)) as job:
        assert job.stdout.readline() == "resumed 2 2 2\n"
        everyone = [psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)]
        eventually(is_half_written)
        for process in everyone:
            process.kill()
    assert "models/run/3/commit_success.txt" not in files("s3://models/run")
    verdict = run([BYWAY, "checkpoint", "verify", "s3://models/run"]).stdout.splitlines()
    assert verdict == [
        "skipped: 3: its save has not finished",
        "arrays: 2 intact, 0 unchecked, 0 damaged",
    ]
    done = run(train(5))
    assert done.stdout == "resumed 2 2 2\nkept 4 5\n" and "Credentials" not in done.stderr
    assert {name.split("/")[2] for name in files("s3://models/run")} == {"4", "5"}
    assert run(train(5)).stdout == "resumed 5 5 5\nkept 4 5\n"


def test_what_is_not_there_is_named(store):
    with pytest.raises(JaxRuntimeError, match='s3://models/absent.*"größe": no array of that name'):
        read("s3://models/absent")


def test_an_unreachable_store_names_the_worker_and_the_path(store):
    store.kill()
    store.wait()
    with pytest.raises(JaxRuntimeError, match=r"worker \d: cannot open s3://models/late/"):
        safetensors.save("s3://models/late", {"x": jax.device_put(VALUES[0], sharding("x"))})
