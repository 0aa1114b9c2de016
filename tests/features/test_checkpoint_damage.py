"""A damaged checkpoint gives the right values or an error, and the command finds the damage."""

import itertools
import re
import shutil
import warnings

import jax
import numpy as np
import old_data
import orbax.checkpoint as ocp
import pytest
from checkpoint_trees import LAYOUTS, assert_same, restore, save
from harness import BYWAY, ROOT, code, native_run, run
from jax.errors import JaxRuntimeError
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

RNG = np.random.default_rng(0)
WEIGHTS, HOST = RNG.normal(size=(64, 1200)).astype(np.float32), RNG.normal(size=400)


def state(mesh, *spec):
    return {
        "weights": jax.device_put(WEIGHTS, NamedSharding(mesh, P(*spec))),
        "key": jax.device_put(jax.random.key(5), NamedSharding(mesh, P())),
        "host": HOST,
        "step": 7,
        "name": "run",
    }


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def flip(path):
    """A file holds one, two or four equal chunks, so this hits elements and no header."""
    data = bytearray(path.read_bytes())
    data[len(data) // 3] ^= 4
    path.write_bytes(data)


def largest(folder):
    return max(files(folder), key=lambda path: path.stat().st_size)


def damaged(data, rng):
    for _ in range(3):
        at = rng.integers(len(data))
        yield data[:at] + bytes([data[at] ^ 1 << rng.integers(8)]) + data[at + 1 :]
    at = rng.integers(len(data)) // 512 * 512
    yield (data[:at] + bytes(512) + data[at + 512 :])[: len(data)]
    yield data[: rng.integers(len(data))]


def verify(path):
    done = run([BYWAY, "checkpoint", "verify", path], check=False)
    return done.returncode, (done.stdout + done.stderr).splitlines()


@pytest.mark.parametrize(("ocdbt", "zarr3"), LAYOUTS)
def test_damage_to_any_file_gives_the_right_values_or_an_error(mesh, tmp_path, ocdbt, zarr3):
    saved, other = state(mesh, "w"), state(mesh, None, "w")
    save(tmp_path / "c", saved, ocdbt, zarr3)
    rng, turns = np.random.default_rng([ocdbt, zarr3]), itertools.cycle([other, None])
    refused = set()
    for path in files(tmp_path):
        good = path.read_bytes()
        for bad, like in zip(damaged(good, rng), turns, strict=False):
            path.write_bytes(bad)
            try:
                with warnings.catch_warnings(action="ignore"):
                    restored = restore(tmp_path / "c", like)
            except Exception:  # noqa: BLE001
                refused.add(path.name)
            else:
                assert_same(restored, like or saved)
        path.write_bytes(good)
    assert_same(restore(tmp_path / "c", other), other)
    metadata = "manifest.ocdbt" if ocdbt else "zarr.json" if zarr3 else ".zarray"
    of_orbax = {"_METADATA", "_sharding", "_strings.json", "process_0"}
    assert refused >= {largest(tmp_path).name, metadata, *of_orbax}


@pytest.mark.parametrize("zstd", "01")
@pytest.mark.parametrize("ocdbt", [True, False])
def test_a_bit_that_no_worker_needs_fails_and_names_the_array_and_the_file(
    mesh, tmp_path, monkeypatch, ocdbt, zstd
):
    monkeypatch.setenv("BYWAY_CHECKPOINT_ZSTD", zstd)
    save(tmp_path / "c", {"weights": jax.numpy.asarray(WEIGHTS)}, ocdbt)
    flip(path := largest(tmp_path))
    first_rows = jax.ShapeDtypeStruct((2, 1200), np.float32, sharding=NamedSharding(mesh, P("w")))
    message = rf'array "weights": chunk \[0, 0\] in {path.relative_to(tmp_path / "c")}: .*damaged'
    with pytest.raises(JaxRuntimeError, match=message):
        restore(tmp_path / "c", {"weights": first_rows}, strict=False)


def test_plain_orbax_opens_each_layout_and_refuses_a_damaged_chunk(mesh, tmp_path):
    for (ocdbt, zarr3), name in itertools.product(LAYOUTS, ["weights", "host"]):
        good = tmp_path / f"good-{ocdbt}-{zarr3}-{name}"
        value = WEIGHTS if name == "host" else state(mesh, "w")[name]
        save(good, {"x": value}, ocdbt, zarr3)
        flip(largest(shutil.copytree(good, tmp_path / good.name.replace("good", "bad"))))
    np.save(tmp_path / "weights.npy", WEIGHTS)
    script = f"""
        import pathlib, numpy as np, orbax.checkpoint as ocp
        in_numpy = ocp.RestoreArgs(restore_type=np.ndarray)
        args = ocp.args.PyTreeRestore(restore_args={{"x": in_numpy}})
        for path in sorted(pathlib.Path("{tmp_path}").glob("*-*")):
            try:
                x = ocp.PyTreeCheckpointer().restore(path, args)["x"]
                print(np.array_equal(x, np.load("{tmp_path}/weights.npy")))
            except Exception as error:
                print("refused" if "checksum" in repr((error, error.__cause__)) else error)
    """
    assert native_run(code(script)).stdout.splitlines() == ["refused"] * 8 + ["True"] * 8


def test_an_earlier_step_restores_beside_one_whose_metadata_is_damaged(mesh, tmp_path):
    tree = {"weights": state(mesh, "w")["weights"]}
    with ocp.CheckpointManager(tmp_path) as manager:
        for step in range(2):
            manager.save(step, args=ocp.args.StandardSave(tree))
    flip(tmp_path / "1/default/_METADATA")
    (tmp_path / "0/default/_sharding").unlink()
    with ocp.CheckpointManager(tmp_path) as manager:
        with pytest.raises(ValueError, match="1/default is damaged: _METADATA does not match"):
            manager.restore(1, args=ocp.args.StandardRestore(tree))
        assert_same(manager.restore(0, args=ocp.args.StandardRestore(tree)), tree)


def test_the_command_names_what_is_damaged(mesh, tmp_path):
    for number, (ocdbt, zarr3) in enumerate(LAYOUTS):
        save(tmp_path / str(number), state(mesh, "w", "d"), ocdbt, zarr3)
    (tmp_path / "4.orbax-checkpoint-tmp").mkdir()
    (tmp_path / "4.orbax-checkpoint-tmp/_METADATA").write_text("{")
    skipped = "skipped: 4.orbax-checkpoint-tmp: its save has not finished"
    assert verify(tmp_path) == (0, [skipped, "arrays: 16 intact, 0 unchecked, 0 damaged"])

    flip(chunks := largest(tmp_path / "0"))
    (tmp_path / "1/manifest.ocdbt").unlink()
    flip(tmp_path / "2/_strings.json")
    (tmp_path / "3/weights/1.0").unlink()
    status, lines = verify(tmp_path)
    expected = [
        rf"DAMAGED: 0/weights: chunk .* in {chunks.relative_to(tmp_path / '0')}: .*checksum.*",
        *(f"DAMAGED: 1/{name}: no array .*" for name in ("host", "key", "step", "weights")),
        "DAMAGED: 2/_strings.json: it does not match its checksum .*",
        r"DAMAGED: 3/weights: chunk \[1, 0\] in weights/1.0: it is missing",
        skipped,
        "arrays: 10 intact, 0 unchecked, 6 damaged; other files: 1 damaged",
    ]
    assert status == 1 and re.fullmatch("\n".join(expected), "\n".join(lines)), lines


def test_the_command_follows_links_and_misses_no_item(mesh, tmp_path):
    items = ocp.args.Composite(
        state=ocp.args.StandardSave({"weights": state(mesh, "w")["weights"]}),
        extra=ocp.args.JsonSave({"loss": float("nan")}),
    )
    with ocp.CheckpointManager(run := tmp_path / "run") as manager:
        for step in range(3):
            manager.save(step, args=items)
    (run / "0").rename(tmp_path / "elsewhere")
    (run / "0").symlink_to(tmp_path / "elsewhere")
    (run / "loop").symlink_to(run)
    assert verify(run) == (0, ["arrays: 3 intact, 0 unchecked, 0 damaged"])
    flip(largest(tmp_path / "elsewhere"))
    shutil.rmtree(run / "1/state")
    (run / "2/extra/metadata").write_text("")
    status, lines = verify(run)
    damaged = [line.split(": ")[1] for line in lines[:-1]]
    assert status == 1 and damaged == ["0/state/weights", "1/state", "2/extra/metadata"]


@pytest.mark.parametrize("name", ["run[1]", "link/../run"])
def test_a_save_to_an_odd_path_can_be_restored(mesh, tmp_path, name):
    (tmp_path / "deep/inside").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "deep/inside")
    save(tmp_path / name, saved := state(mesh, "w"))
    assert_same(restore(tmp_path / name, saved), saved)


def test_two_leaves_with_one_stored_name_fail_the_save(mesh, tmp_path):
    with pytest.raises(ValueError, match="two leaves of the tree are stored as 'a.b'"):
        save(tmp_path / "c", {"a.b": WEIGHTS + 1, "a": {"b": state(mesh, "w")["weights"]}})
    assert not (tmp_path / "c").exists()


def test_the_command_says_which_arrays_have_no_checksums():
    status, lines = verify(ROOT / "tests/data/0.2.0")
    unchecked = {line.removeprefix("no checksums: ") for line in lines[:-1]}
    assert status == 0 and lines[-1].endswith(" 0 damaged")
    for name, (_, _, zstd) in old_data.CHECKPOINTS.items():
        assert (f"{name}/params.weights" in unchecked) == (not zstd)
    assert "safetensors/model-00001-of-00002.safetensors/weights" in unchecked


def test_the_command_fails_where_there_is_no_checkpoint(tmp_path):
    assert verify(tmp_path) == (1, [f"byway: there is no finished checkpoint in {tmp_path}"])
    status, lines = verify(tmp_path / "absent")
    assert status == 1 and f"cannot read {tmp_path}/absent: there is no such folder" in lines[0]
