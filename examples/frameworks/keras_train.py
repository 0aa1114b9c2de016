"""Trains a small Keras model with `keras.distribution`, and prints its losses.

KERAS_BACKEND=jax byway run --workers 2 --devices-per-worker 2 -- python keras_train.py model
"""

import argparse
import tempfile
from pathlib import Path

import keras
import numpy as np
from keras import distribution


def model_parallel() -> distribution.ModelParallel:
    devices = distribution.list_devices()
    mesh = distribution.DeviceMesh((len(devices) // 2, 2), ["batch", "model"], devices)
    layouts = distribution.LayoutMap(mesh)
    layouts["hidden/kernel"] = (None, "model")
    layouts["out/kernel"] = ("model", None)
    return distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parallel", choices=["data", "model"])
    is_data_parallel = parser.parse_args().parallel == "data"
    distribution.set_distribution(
        distribution.DataParallel() if is_data_parallel else model_parallel()
    )
    keras.utils.set_random_seed(0)
    x = np.random.default_rng(0).normal(size=(128, 8)).astype(np.float32)
    y = np.sin(x[:, :2])

    model = keras.Sequential(
        [
            keras.Input((8,)),
            keras.layers.Dense(32, activation="relu", name="hidden"),
            keras.layers.Dropout(0.1),
            keras.layers.Dense(2, name="out"),
        ]
    )
    model.compile(keras.optimizers.Adam(0.01), "mse")
    for loss in model.fit(x, y, batch_size=32, epochs=3, verbose=0).history["loss"]:
        print(f"loss: {loss:.6f}")
    print(f"devices: {len(model.weights[0].value.sharding.device_set)}")

    with tempfile.TemporaryDirectory() as folder:
        model.save(Path(folder, "model.keras"))
        loaded = keras.saving.load_model(Path(folder, "model.keras"))
    print(f"loss: {loaded.evaluate(x, y, batch_size=32, verbose=0):.6f}")


if __name__ == "__main__":
    main()
