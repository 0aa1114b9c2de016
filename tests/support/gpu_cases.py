"""Ordinary JAX for all the devices that there are. `gpu.py` runs it natively and under byway.

It writes each case's result, and the time of a training step, to the file that it is given.
"""

import sys
import tempfile
import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from byway import calibration
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P


def mesh():
    return Mesh(np.array(jax.devices()), "x")


def is_gpu():
    return jax.default_backend() == "gpu"


def rows(*shape, dtype=np.float32):
    """Random values, with a block of this shape on each device."""
    shape = (shape[0] * jax.device_count(), *shape[1:])
    values = np.random.default_rng(0).normal(size=shape).astype(dtype)
    return jax.device_put(values, NamedSharding(mesh(), P("x")))


def on_each_device(function):
    specs = {"in_specs": P("x"), "out_specs": P("x")}
    return jax.jit(jax.shard_map(function, mesh=mesh(), check_vma=False, **specs))


def attend(x):
    def loss(x):
        implementation = "cudnn" if is_gpu() else "xla"
        heads = jax.nn.dot_product_attention(x, x, x, is_causal=True, implementation=implementation)
        return heads.astype(np.float32).sum()

    return jax.grad(loss)(x)


def softmax(x):
    def kernel(source, target):
        powers = jnp.exp(source[...])
        target[...] = powers / powers.sum(axis=1, keepdims=True)

    options = {"compiler_params": triton.CompilerParams()} if is_gpu() else {"interpret": True}
    return pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), **options)(x)


def cudnn_attention():
    return on_each_device(attend)(rows(2, 128, 4, 64, dtype=jnp.bfloat16))


def pallas_kernel():
    return on_each_device(softmax)(rows(16, 64))


def collectives():
    def mix(x):
        ring = [(n, (n + 1) % jax.device_count()) for n in range(jax.device_count())]
        return jax.lax.psum(x, "x") + jax.lax.ppermute(x, "x", ring)

    x = on_each_device(mix)(rows(64, 64))
    return x @ x.T


def linear_algebra():
    x = jax.device_put(rows(32, 32), jax.devices()[-1])
    return jnp.linalg.cholesky(x.T @ x + 32 * jnp.eye(32))


def random_numbers():
    return jax.random.normal(jax.random.key(0), (64,))


def callback():
    x = jax.device_put(rows(8), jax.devices()[-1])
    return jax.jit(lambda x: jax.pure_callback(np.cumsum, x, x))(x)


def offloading():
    x = rows(8, 8)
    parked = jax.device_put(x + 1, x.sharding.with_memory_kind("pinned_host"))
    return jax.device_put(parked, x.sharding) * 2


def checkpoint():
    x = rows(256, 256) + 1
    with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(f"{folder}/saved", {"x": x})
        checkpointer.wait_until_finished()
        return checkpointer.restore(f"{folder}/saved", {"x": x})["x"] * 2


def calibration_ranges():
    with calibration.Calibration() as counting:
        jax.jit(lambda x: calibration.observe(2 * x, "x"))(rows(64, 64))
    return [counting.statistics().range("x", method) for method in ("min_max", "average_min_max")]


def step_seconds():
    @partial(jax.jit, donate_argnums=0)
    def step(weights, x):
        return weights - 1e-3 * jax.grad(lambda w: jnp.tanh(jnp.tanh(x @ w) @ w).mean())(weights)

    width = 4096 if is_gpu() else 256
    x = rows(width, width, dtype=jnp.bfloat16)
    weights = jax.device_put(np.eye(width, dtype=jnp.bfloat16), NamedSharding(mesh(), P()))
    times = []
    for _ in range(6):
        began = time.perf_counter()
        for _ in range(20):
            weights = step(weights, x)
        weights.block_until_ready()
        times.append((time.perf_counter() - began) / 20)
    return np.median(times[1:])


CASES = [
    cudnn_attention,
    pallas_kernel,
    collectives,
    linear_algebra,
    random_numbers,
    callback,
    offloading,
    checkpoint,
    calibration_ranges,
]


def main(path):
    """A case that fails leaves its error, so that one run shows all that is wrong."""
    jax.config.update("jax_default_matmul_precision", "highest")
    device = jax.devices()[0]
    names = ("platform", "device_kind", "compute_capability")
    results = {"device": [str(getattr(device, name, None)) for name in names]}
    results["device"].append(device.client.platform_version)
    for case in (*CASES, step_seconds):
        try:
            results[case.__name__] = np.asarray(case()).astype(np.float64)
        except Exception as error:  # noqa: BLE001
            results[case.__name__] = f"{type(error).__name__}: {error}"
    np.savez(path, **results)


if __name__ == "__main__":
    main(sys.argv[1])
