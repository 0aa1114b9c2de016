"""Orbax's other public ways to save and restore. Plain Orbax reads what each of them saved."""

import logging
from contextlib import contextmanager

import byway
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from checkpoint_trees import abstract, assert_same, save
from harness import BYWAY, run
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from orbax.checkpoint import v1
from safetensors.numpy import save_file

VALUES = np.arange(1 << 16, dtype=np.float32).reshape(256, -1)


@pytest.fixture
def tree(mesh):
    def put(array, *spec):
        return jax.device_put(array, NamedSharding(mesh, P(*spec)))

    return jax.block_until_ready({"a": put(VALUES, "d"), "b": {"c": put(-VALUES, None, "d")}})


@contextmanager
def through_workers(caplog):
    """No array passes through the controller, and nothing is logged."""
    before = byway.status()["controller"]["relayed_bytes"]
    with caplog.at_level(logging.WARNING):
        yield
    assert byway.status()["controller"]["relayed_bytes"] - before < VALUES.nbytes / 8
    assert not caplog.messages


def assert_is_checked(path, arrays):
    output = run([BYWAY, "checkpoint", "verify", path]).stdout
    assert output == f"arrays: {arrays} intact, 0 unchecked, 0 damaged\n"


def in_plain_orbax(monkeypatch, load):
    with monkeypatch.context() as patch:
        patch.setenv("BYWAY_CHECKPOINT_MEND", "0")
        return load()


def test_the_index_is_merged_by_orbax_from_process_folders(tree, tmp_path, caplog):
    with through_workers(caplog), ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "c", tree)
    (process,) = (tmp_path / "c").glob("ocdbt.process_*")
    assert (process / "manifest.ocdbt").exists() and (tmp_path / "c/manifest.ocdbt").exists()
    assert sum(path.stat().st_size for path in process.glob("d/*")) > 2 * VALUES.nbytes


@pytest.mark.parametrize("finalizer", ["byway", "plain"])
def test_partial_saves(tree, tmp_path, caplog, monkeypatch, finalizer):
    path, whole = tmp_path / "c", tree | {"step": 3, "key": jax.random.key(1)}
    with through_workers(caplog):
        v1.partial.save(path, {"a": tree["a"], "step": 3})
        v1.partial.save_async(path, {"b": tree["b"], "key": whole["key"]}).result()
        if finalizer == "byway":
            v1.partial.finalize(path)
        else:
            in_plain_orbax(monkeypatch, lambda: v1.partial.finalize(path))
        restored = v1.load(path, abstract(whole))
    assert_same(restored, whole)
    assert_same(in_plain_orbax(monkeypatch, lambda: v1.load(path, abstract(whole))), whole)


def test_a_manager_of_several_items_that_deletes_old_steps(tree, tmp_path, caplog, monkeypatch):
    def restore(manager):
        items = {"state": ocp.args.StandardRestore(tree), "config": ocp.args.JsonRestore()}
        return manager.restore(2, args=ocp.args.Composite(**items))

    options = ocp.CheckpointManagerOptions(max_to_keep=2)
    with ocp.CheckpointManager(tmp_path, options=options) as manager, through_workers(caplog):
        for step in range(3):
            items = {"state": ocp.args.StandardSave(tree), "config": ocp.args.JsonSave({"n": step})}
            manager.save(step, args=ocp.args.Composite(**items))
        manager.wait_until_finished()
        assert manager.all_steps() == [1, 2]
        assert manager.item_metadata(2).state["a"].shape == VALUES.shape
        restored = restore(manager)
    assert_same(dict(restored), {"state": tree, "config": {"n": 2}})
    assert_same(in_plain_orbax(monkeypatch, lambda: restore(manager)).state, tree)
    assert_is_checked(tmp_path, 4)


def test_the_training_checkpointer_and_checkpointables(tree, tmp_path, caplog):
    with through_workers(caplog):
        with v1.training.Checkpointer(tmp_path / "run") as checkpointer:
            checkpointer.save_async(0, tree).result()
            checkpointer.save_checkpointables(1, {"state": tree, "more": tree["b"]})
            first = checkpointer.load(0, abstract(tree))
        second = v1.load_checkpointables(tmp_path / "run/1", {"more": abstract(tree["b"])})
        assert v1.metadata(tmp_path / "run/0").metadata["a"].shape == VALUES.shape
    assert_same([first, second["more"]], [tree, tree["b"]])
    assert_is_checked(tmp_path, 5)


def test_one_array_and_one_key(tree, tmp_path, monkeypatch):
    x, key = tree["a"], jax.random.key(4)
    arrays = ocp.Checkpointer(ocp.ArrayCheckpointHandler())
    keys = ocp.Checkpointer(ocp.JaxRandomKeyCheckpointHandler())
    arrays.save(tmp_path / "x", args=ocp.args.ArraySave(x))
    keys.save(tmp_path / "key", args=ocp.args.JaxRandomKeySave(key))

    def restore():
        like = ocp.args.ArrayRestore(restore_args=ocp.ArrayRestoreArgs(sharding=x.sharding))
        return [arrays.restore(tmp_path / "x", like), keys.restore(tmp_path / "key")]

    assert_same(restore(), [x, key])
    assert_same(in_plain_orbax(monkeypatch, restore), [x, key])
    assert_is_checked(tmp_path, 2)


def test_a_bare_array_as_the_whole_tree(tree, tmp_path, caplog, monkeypatch):
    with through_workers(caplog):
        v1.save(tmp_path / "c", tree["a"])
        restored = v1.load(tmp_path / "c", abstract(tree["a"]))
    plain = in_plain_orbax(monkeypatch, lambda: v1.load(tmp_path / "c", abstract(tree["a"])))
    assert_same([restored, plain], [tree["a"]] * 2)
    assert_is_checked(tmp_path, 1)


def test_restoring_a_part_of_a_tree_or_renamed_leaves(tree, tmp_path, caplog):
    save(tmp_path / "c", tree)
    checkpointer, a = ocp.PyTreeCheckpointer(), tree["a"]

    def restore(like, **options):
        args = ocp.checkpoint_utils.construct_restore_args(like)
        args = ocp.args.PyTreeRestore(like, restore_args=args, **options)
        return checkpointer.restore(tmp_path / "c", args)

    with through_workers(caplog):
        part = restore({"a": a}, partial_restore=True)
        skipping = restore({"a": a, "b": {"c": ocp.PLACEHOLDER}})
    assert_same([part["a"], skipping["a"]], [a, a])
    assert list(part) == ["a"] and skipping["b"]["c"] is ocp.PLACEHOLDER
    renamed = restore({"z": a}, transforms={"z": ocp.Transform(original_key="a")})
    assert_same(renamed, {"z": a})


def test_a_save_replaces_a_checkpoint_only_when_forced(tree, tmp_path):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "c", {"x": tree["a"]})
        with pytest.raises(ValueError, match="already exists"):
            checkpointer.save(tmp_path / "c", {"x": tree["b"]["c"]})
        assert_same(checkpointer.restore(tmp_path / "c", {"x": tree["a"]}), {"x": tree["a"]})
        checkpointer.save(tmp_path / "c", tree["b"], force=True)
        checkpointer.wait_until_finished()
        assert_same(checkpointer.restore(tmp_path / "c", tree["b"]), tree["b"])


def test_the_single_replica_handler(tree, tmp_path, caplog):
    save(tmp_path / "c", tree)
    handlers = ocp.type_handlers
    registry = handlers.create_type_handler_registry(
        (jax.Array, handlers.SingleReplicaArrayHandler(replica_axis_index=0))
    )
    args = jax.tree.map(
        lambda x: handlers.SingleReplicaArrayRestoreArgs(
            sharding=x.sharding, global_shape=x.shape, dtype=x.dtype
        ),
        tree,
    )
    checkpointer = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(type_handler_registry=registry))
    with through_workers(caplog):
        restored = checkpointer.restore(tmp_path / "c", ocp.args.PyTreeRestore(restore_args=args))
    assert_same(restored, tree)


def test_a_save_with_a_limit_on_host_memory_and_one_of_numpy_alone(tree, tmp_path, monkeypatch):
    host = {
        "columns": np.asfortranarray(VALUES.astype(np.float64)),
        "half": VALUES[:2].astype(jnp.bfloat16),
        "flag": True,
        "rate": 0.1,
        "count": 1 << 40,
    }
    save(tmp_path / "limited", tree, save_device_host_concurrent_gb=1, save_concurrent_gb=1)
    casts = {name: ocp.SaveArgs(dtype=np.float32 if name == "half" else None) for name in host}
    save(tmp_path / "host", host, save_args=casts)
    restored = in_plain_orbax(
        monkeypatch, lambda: ocp.PyTreeCheckpointer().restore(tmp_path / "host")
    )
    assert_same(restored, host | {"half": host["half"].astype(np.float32)})
    assert_is_checked(tmp_path, 7)


def test_orbax_loads_safetensors_onto_the_cluster(tree, tmp_path, caplog):
    save_file({"a": VALUES}, tmp_path / "model.safetensors")
    context = v1.Context()
    context.checkpoint_layout = v1.options.CheckpointLayout.SAFETENSORS
    with context:
        with through_workers(caplog):
            loaded = v1.load(tmp_path, abstract({"a": tree["a"]}))
        assert_same(v1.load(tmp_path / "model.safetensors"), {"a": VALUES})
    assert_same(loaded, {"a": tree["a"]})
