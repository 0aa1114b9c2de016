"""Workers read and write safetensors, with Hugging Face's library as the oracle."""

import hashlib
import json

import byway
import jax
import numpy as np
import pytest
from byway import safetensors
from harness import eventually
from huggingface_hub import split_state_dict_into_shards_factory
from jax.errors import JaxRuntimeError
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

INDEX = "model.safetensors.index.json"
RNG = np.random.default_rng(0)
MODEL = {
    "wide": RNG.normal(size=(8, 3000)).astype(np.float32),
    "half.größe": RNG.normal(size=(4, 6)).astype(np.float16),
    "mask": RNG.normal(size=(2, 6)) > 0,
    "ids": np.arange(12, dtype=np.int32).reshape(2, 6),
    "scalar": np.array(3, np.float32),
    "empty": np.zeros((0, 4), np.float32),
}


def sharding(mesh, array, *spec):
    return NamedSharding(mesh, P(*spec) if array.ndim == 2 and array.size else P())


def assert_is_model(tensors):
    assert tensors.keys() == MODEL.keys()
    for name, array in MODEL.items():
        np.testing.assert_array_equal(np.asarray(tensors[name]), array, strict=True)


@pytest.mark.parametrize("spec", [(), ("w", "d"), (None, "w")])
@pytest.mark.parametrize("several", [False, True])
def test_load_onto_any_sharding(mesh, tmp_path, spec, several):
    files = {
        name: f"{n % 2}.safetensors" if several else "model.safetensors"
        for n, name in enumerate(MODEL)
    }
    for file in set(files.values()):
        save_file({k: v for k, v in MODEL.items() if files[k] == file}, tmp_path / file)
    if several:
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    targets = {
        name: jax.ShapeDtypeStruct(found.shape, found.dtype, sharding=sharding(mesh, found, *spec))
        for name, found in safetensors.describe(tmp_path).items()
    }
    loaded = safetensors.load(tmp_path, targets)
    assert_is_model(loaded)
    assert loaded["wide"].sharding == targets["wide"].sharding


def test_load_casts_only_floats_and_takes_a_relative_path(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_file(MODEL, "my model.safetensors")
    loaded = safetensors.load("my model.safetensors", dtype="bfloat16")
    np.testing.assert_array_equal(
        np.asarray(loaded["wide"]), MODEL["wide"].astype("bfloat16"), strict=True
    )
    assert loaded["ids"].dtype == np.int32


@pytest.mark.parametrize(
    ("name", "file_bytes", "count"), [("a.safetensors", 1, 1), ("new/b/", 10**9, 1), ("c", 50, 5)]
)
def test_the_library_reads_what_was_saved(cluster, mesh, tmp_path, name, file_bytes, count):
    tensors = {k: jax.device_put(v, sharding(mesh, v, "d", "w")) for k, v in MODEL.items()}
    tensors["ids"] = jax.numpy.asarray(MODEL["ids"])
    path = f"{tmp_path}/{name}"
    safetensors.save(path, tensors, metadata={"camelCase": "é"}, file_bytes=file_bytes)
    files = list(tmp_path.rglob("*.safetensors"))
    assert len(files) == count
    assert_is_model({k: v for file in files for k, v in load_file(file).items()})
    with safe_open(files[0], "numpy") as file:
        assert file.metadata() == {"camelCase": "é"}
    with pytest.raises(JaxRuntimeError, match="already there"):
        safetensors.save(path, {"other": tensors["wide"]})
    assert_is_model(safetensors.load(path))


@pytest.mark.parametrize(
    "there", ["model-00002-of-00002.safetensors", "diffusion_pytorch_model.safetensors"]
)
def test_a_save_neither_replaces_nor_hides_a_file_of_another_model(cluster, tmp_path, there):
    save_file(MODEL, tmp_path / there)
    with pytest.raises(JaxRuntimeError, match=f"{there} is already there"):
        safetensors.save(tmp_path, {name: jax.numpy.ones(8) for name in "ab"}, file_bytes=32)
    assert_is_model(load_file(tmp_path / there))
    eventually(lambda: [path.name for path in tmp_path.iterdir()] == [there])


def test_the_suffix_may_have_any_letter_case(cluster, tmp_path):
    safetensors.save(tmp_path / "Lora.SafeTensors", jax.device_put(MODEL))
    assert_is_model(load_file(tmp_path / "Lora.SafeTensors"))
    assert_is_model(safetensors.load(tmp_path / "Lora.SafeTensors"))
    assert_is_model(safetensors.load(tmp_path))


def write_sharded(folder, tensors, pattern, index, max_shard_size):
    """Cuts a model up with the function that Transformers and Diffusers use for it."""
    split = split_state_dict_into_shards_factory(
        tensors,
        get_storage_size=lambda array: array.nbytes,
        filename_pattern=pattern,
        max_shard_size=max_shard_size,
    )
    assert split.is_sharded
    for file, names in split.filename_to_tensors.items():
        save_file({name: tensors[name] for name in names}, folder / file, {"format": "pt"})
    content = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
    (folder / index).write_text(json.dumps(content, indent=2))


def test_the_names_of_diffusers(cluster, tmp_path):
    name = "diffusion_pytorch_model"
    index = f"{name}.safetensors.index.fp16.json"
    write_sharded(tmp_path, MODEL, name + ".fp16{suffix}.safetensors", index, 100)
    assert_is_model(safetensors.load(tmp_path))
    save_file({"ids": MODEL["ids"]}, tmp_path / f"{name}.non_ema.safetensors")
    with pytest.raises(
        byway.ClusterError, match=f"several models, so name one: .*non_ema.*{index}"
    ):
        safetensors.load(tmp_path)
    save_file({"mask": MODEL["mask"]}, tmp_path / f"{name}.safetensors")
    assert list(safetensors.load(tmp_path)) == ["mask"]
    assert_is_model(safetensors.load(tmp_path / index))


def test_a_shard_without_its_index_is_not_taken_for_the_model(cluster, tmp_path):
    save_file(MODEL, tmp_path / "model-00001-of-00002.safetensors")
    with pytest.raises(byway.ClusterError, match="a part of a model with no index"):
        safetensors.load(tmp_path)


def write_to_cache(folder, tensors, max_shard_size):
    """Lays a model out as Hugging Face's cache does, and gives the folder of its snapshot."""
    snapshot, blobs = folder / "snapshots/main", folder / "blobs"
    snapshot.mkdir(parents=True), blobs.mkdir()
    write_sharded(snapshot, tensors, "model{suffix}.safetensors", INDEX, max_shard_size)
    for file in list(snapshot.iterdir()):
        file.symlink_to(file.rename(blobs / hashlib.sha1(file.name.encode()).hexdigest()))
    return snapshot


def test_the_resolved_paths_of_hugging_faces_cache(cluster, tmp_path):
    snapshot = write_to_cache(tmp_path, MODEL, 100)
    assert_is_model(safetensors.load(snapshot))
    assert_is_model(safetensors.load((snapshot / INDEX).resolve()))
    blobs = [file.resolve() for file in snapshot.glob("*.safetensors")]
    assert_is_model({k: v for blob in blobs for k, v in safetensors.load(blob).items()})


def test_a_tensor_of_many_blocks(mesh, tmp_path):
    array = np.arange(10 << 20, dtype=np.int32).reshape(10, -1)
    safetensors.save(tmp_path, {"x": jax.device_put(array, sharding(mesh, array, "d", "w"))})
    assert np.array_equal(load_file(tmp_path / "model.safetensors")["x"], array)
    assert np.array_equal(safetensors.load(tmp_path, sharding(mesh, array, "w"))["x"], array)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data[:-4], 'array "wide".*truncated'),
        (lambda data: b"", "truncated"),
        (lambda data: b"<!DOCTYPE html>", "not a safetensors file"),
        (lambda data: b"version https", "Git LFS pointer"),
        (lambda data: data.replace(b"3000", b"3001", 1), 'bytes of "wide" do not fit'),
    ],
)
def test_a_spoilt_file_is_refused(cluster, tmp_path, spoil, message):
    path = tmp_path / "model.safetensors"
    save_file({"wide": MODEL["wide"]}, path)
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(byway.ClusterError, match=message):
        safetensors.load(tmp_path)


def test_an_index_cannot_lead_outside_its_folder(cluster, tmp_path):
    save_file(MODEL, tmp_path / "outside.safetensors")
    (tmp_path / "model").mkdir()
    index = {"weight_map": {"wide": "../outside.safetensors"}}
    (tmp_path / "model/model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(byway.ClusterError, match="not a path inside"):
        safetensors.load(tmp_path / "model")
