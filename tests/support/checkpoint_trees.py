"""A tree of awkward arrays, and the ways to save and restore it, for byway and plain Orbax alike.

As a script, `write DIR` saves it in every way and `check DIR` restores each checkpoint in DIR.
"""

import itertools
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from orbax.checkpoint._src.serialization import pathways_handler_registry

LAYOUTS = list(itertools.product([True, False], repeat=2))
DTYPES = [
    *("bool", "int2", "int4", "int8", "int16", "int32", "uint8", "uint16", "uint32"),
    *("float16", "bfloat16", "float32", "complex64", "float4_e2m1fn", "float8_e3m4"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e4m3b11fnuz", "float8_e5m2"),
    *("float8_e5m2fnuz", "float8_e8m0fnu"),
]


def values(empty=False):
    """Plain Orbax cannot save an empty array."""
    rng = np.random.default_rng(0)

    def noise(*shape):
        return rng.normal(size=shape).astype(np.float32) * 3

    return {
        **{name: np.abs(noise(12, 6)).astype(name) for name in DTYPES},
        **({"empty": noise(0, 6)} if empty else {}),
        "columns": noise(12, 6000),
        "cube": noise(12, 6, 5),
        "replicated": noise(7, 301),
        "scalar": noise(),
        "zeros": np.zeros((12, 6), np.float32),
        "größe 层/d": noise(12),
        "d": noise(12),
    }


def mesh_of(devices):
    return Mesh(np.array(devices).reshape(2 - len(devices) % 2, -1), ("w", "d"))


def state(mesh, empty=False):
    def spec(name, array):
        special = {"columns": P(None, ("d", "w")), "replicated": P(), "scalar": P(), "empty": P()}
        return special.get(name, P("d", "w") if array.ndim > 1 else P("d"))

    arrays = {
        name: jax.device_put(array, NamedSharding(mesh, spec(name, array)))
        for name, array in values(empty).items()
    }
    keys = jax.random.wrap_key_data(np.arange(24, dtype=np.uint32).reshape(12, 2))
    return {
        "arrays": arrays,
        "keys": jax.device_put(keys, NamedSharding(mesh, P("d"))),
        "alone": jnp.asarray(values()["cube"]),
        "step": 7,
        "host": np.arange(3),
    }


def abstract(tree):
    def leaf(x):
        is_array = isinstance(x, jax.Array)
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) if is_array else x

    return jax.tree.map(leaf, tree)


def assert_same(got, want, shardings=True):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for (path, a), b in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True):
        if isinstance(b, jax.Array):
            assert not shardings or a.sharding.is_equivalent_to(b.sharding, b.ndim), path
            if jax.dtypes.issubdtype(b.dtype, jax.dtypes.prng_key):
                assert not shardings or a.dtype == b.dtype
                a = jax.random.key_data(a) if a.dtype == b.dtype else a
                b = jax.random.key_data(b)
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes()), path


def save(path, tree, ocdbt=True, zarr3=False, save_args=None, **options):
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=ocdbt, use_zarr3=zarr3, **options)
    ocp.Checkpointer(handler).save(path, args=ocp.args.PyTreeSave(tree, save_args=save_args))


def restore(path, like=None, **options):
    args = like and ocp.checkpoint_utils.construct_restore_args(abstract(like), **options)
    return ocp.PyTreeCheckpointer().restore(path, args=ocp.args.PyTreeRestore(restore_args=args))


def colocated_handler():
    """What `ocp.pathways.register_type_handlers()` would choose for every checkpointer."""
    handler = pathways_handler_registry.get_pathways_array_handler()
    registry = ocp.type_handlers.create_type_handler_registry((jax.Array, handler))
    return ocp.PyTreeCheckpointHandler(type_handler_registry=registry)


def write(folder):
    tree = state(mesh_of(jax.devices()))
    # Small chunks give zarr 3 several inner chunks in each of its shards.
    small = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=8000), tree)
    for (ocdbt, zarr3), zstd in itertools.product(LAYOUTS, [True, False]):
        save(folder / f"{ocdbt}-{zarr3}-{zstd}", tree, ocdbt, zarr3, small, use_compression=zstd)


def check(folder):
    like = state(mesh_of(jax.devices()), empty=True)
    for path in sorted(folder.iterdir()):
        assert_same(restore(path, like), like)
        # Without a target, the arrays' own devices are not here, so they are asked for in NumPy.
        metadata = ocp.PyTreeCheckpointer().metadata(path).item_metadata.tree
        args = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), metadata)
        plain = ocp.PyTreeCheckpointer().restore(path, ocp.args.PyTreeRestore(restore_args=args))
        assert_same(plain, like, shardings=False)
        print(path.name)


if __name__ == "__main__":
    {"write": write, "check": check}[sys.argv[1]](Path(sys.argv[2]))
