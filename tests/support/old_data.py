"""The values in `data/0.2.0`, which that release wrote. As a script, it writes them to a folder."""

import itertools
import os
import sys
from pathlib import Path

import jax
import numpy as np
from byway import calibration, safetensors
from checkpoint_trees import LAYOUTS, mesh_of, save
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

CHECKPOINTS = {
    f"{'ocdbt' if ocdbt else 'files'}-zarr{2 + zarr3}{'-zstd' * zstd}": (ocdbt, zarr3, zstd)
    for (ocdbt, zarr3), zstd in itertools.product(LAYOUTS, (0, 1))
}
BATCH = (np.arange(-40, 88, dtype=np.float32) ** 3 / 1000).reshape(16, 8)


def tensors():
    def put(array, *spec):
        return jax.device_put(array, NamedSharding(mesh_of(jax.devices()), P(*spec)))

    return {
        "weights": put(np.arange(384, dtype=np.float32).reshape(16, 24) / 7, "w", "d"),
        "half": put((np.arange(24).reshape(4, 6) / 4).astype("bfloat16"), None, "w"),
        "mask": put(np.arange(6) % 3 == 0),
        "zeros": put(np.zeros(4, np.int32), "d"),
        "scalar": put(np.float32(2.5)),
    }


def state():
    key = jax.random.wrap_key_data(np.uint32([3, 4]))
    return {"params": tensors(), "key": key, "step": 7, "host": np.arange(3), "name": "old"}


def write(folder):
    for name, (ocdbt, zarr3, zstd) in CHECKPOINTS.items():
        os.environ["BYWAY_CHECKPOINT_ZSTD"] = str(zstd)
        save(folder / name, state(), ocdbt, zarr3)
    safetensors.save(folder / "safetensors", tensors(), metadata={"format": "pt"}, file_bytes=1000)
    with calibration.Calibration(folder / "calibration.pb", num_bins=32):
        jax.jit(lambda x: calibration.observe(x, "x", axis=1))(BATCH)


if __name__ == "__main__":
    write(Path(sys.argv[1]).resolve())
