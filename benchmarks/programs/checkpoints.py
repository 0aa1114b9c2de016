"""Saves and restores the same trees with Orbax, and moves the same bytes as raw files.

Arguments: a folder that the contestants share, this one's name, and the large tree's size in GiB.
"""

import gc
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import byway
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from etils.epath import Path
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.programs.serve import Stopwatch, serve

DEVICES = 2
ARRAY_BYTES = 64 << 20
SMALL_ARRAYS = 2000

type Tree = dict[str, jax.Array]


def rows() -> NamedSharding:
    return NamedSharding(Mesh(np.array(jax.devices()), ("x",)), P("x"))


@cache
def large() -> Tree:
    """Normal weights, half as float32 and half as bfloat16."""
    # zstd does not look back as far as one block, so repeating it does not help compression.
    block = np.random.default_rng(0).standard_normal((1024, 4096), np.float32)

    @partial(jax.jit, static_argnums=1, out_shardings=rows())
    def weights(scale: float, dtype: Any, block: jax.Array) -> jax.Array:
        scaled = (block * scale).astype(dtype)
        return jnp.tile(scaled, (ARRAY_BYTES // scaled.nbytes, 1))

    shared, count = (
        jax.device_put(block, NamedSharding(rows().mesh, P())),
        (GIB << 30) // ARRAY_BYTES,
    )
    dtypes = jnp.float32, jnp.bfloat16
    return {f"w{n}": weights(1 / (n + 10), dtypes[n % 2], shared) for n in range(count)}


@cache
def small() -> Tree:
    values = np.random.default_rng(0).standard_normal((SMALL_ARRAYS, 1024), np.float32)
    return {f"b{n}": jax.device_put(row, rows()) for n, row in enumerate(values)}


@jax.jit
def _bits(x: jax.Array) -> jax.Array:
    unsigned = jax.lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}")
    return unsigned.sum(dtype=jnp.uint32)


def checksum(tree: Tree) -> int:
    sums = jax.device_get([_bits(tree[name]) for name in sorted(tree)])
    return sum(n * int(bits) for n, bits in enumerate(sums, 1))


def clear(path: Path) -> Path:
    path.rmtree(missing_ok=True)
    os.sync()
    return path


def save(make: Callable[[], Tree], name: str, _: int, **options: bool) -> tuple[float, None]:
    tree, path = jax.block_until_ready(make()), clear(FOLDER / f"{OWN}-{name}")
    checkpointer = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options))
    with Stopwatch() as watch:
        checkpointer.save(path, tree)
    return watch.seconds, None


@cache
def restore_args(make: Callable[[], Tree]) -> Any:
    return ocp.args.PyTreeRestore(restore_args=ocp.checkpoint_utils.construct_restore_args(make()))


def forget(_: int) -> tuple[float, None]:
    """Frees the large tree on the workers. It can still be restored."""
    restore_args(large)
    large.cache_clear()
    gc.collect()
    for _attempt in range(200):
        if all(worker["bytes_in_use"] < ARRAY_BYTES // 4 for worker in byway.status()["workers"]):
            # Pages go back to the system a moment after the workers stop counting them.
            time.sleep(1)
            return 0.0, None
        time.sleep(0.05)
    raise RuntimeError("the workers still hold the large tree")


def restore(make: Callable[[], Tree], name: str, _: int) -> tuple[float, int]:
    args, checkpointer = restore_args(make), ocp.PyTreeCheckpointer()
    with Stopwatch() as watch:
        tree = jax.block_until_ready(checkpointer.restore(FOLDER / name, args))
    return watch.seconds, checksum(tree)


def write_raw(_: int) -> tuple[float, None]:
    arrays = {name: np.asarray(array).view(np.uint8) for name, array in large().items()}
    (folder := clear(FOLDER / "raw")).mkdir()

    def write(name: str) -> None:
        with open(folder / name, "wb") as file:
            file.write(arrays[name].data)
            file.flush()
            os.fsync(file.fileno())

    with Stopwatch() as watch, ThreadPoolExecutor(DEVICES) as pool:
        list(pool.map(write, arrays))
    return watch.seconds, None


def read_raw(_: int) -> tuple[float, None]:
    """Into new memory, as a restore must."""
    with Stopwatch() as watch, ThreadPoolExecutor(DEVICES) as pool:
        arrays = list(pool.map(partial(np.fromfile, dtype=np.uint8), (FOLDER / "raw").iterdir()))
    del arrays
    return watch.seconds, None


def pids(_: int) -> tuple[float, list[int]]:
    status = byway.status()
    return 0.0, [
        os.getpid(),
        *(process["pid"] for process in (status["controller"], *status["workers"])),
    ]


if __name__ == "__main__":
    FOLDER, OWN, GIB = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
    jax.config.update("jax_num_cpu_devices", DEVICES)
    works: dict[str, Any] = {}
    for make in (large, small):
        kind = make.__name__
        works[f"checksum {kind}"] = lambda _, make=make: (0.0, checksum(make()))
        works[f"save {kind}"] = partial(save, make, kind)
        for owner in ("byway", "orbax"):
            works[f"restore {owner}-{kind}"] = partial(restore, make, f"{owner}-{kind}")
    fastest = partial(save, large, "fastest", use_ocdbt=False, use_compression=False)
    serve(
        **works,
        save_fastest=fastest,
        write_raw=write_raw,
        read_raw=read_raw,
        pids=pids,
        forget=forget,
    )
