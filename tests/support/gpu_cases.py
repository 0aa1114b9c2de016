"""Ordinary JAX for all the devices that there are. `gpu.py` runs it natively and under byway.

It writes each case's result, and each timing, to the file that it is given.
"""

import os
import signal
import sys
import tempfile
import threading
import time
from functools import partial

import byway
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from byway import calibration
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

LEAVES = 500


def mesh(devices=None):
    return Mesh(np.array(devices or jax.devices()), "x")


def is_gpu():
    return jax.default_backend() == "gpu"


def is_real_gpu():
    return is_gpu() and "simulated" not in jax.devices()[0].client.platform_version


def halves():
    """Two meshes, which are disjoint unless there is only one device."""
    devices, half = jax.devices(), max(jax.device_count() // 2, 1)
    return mesh(devices[:half]), mesh(devices[-half:])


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


def copies_between_devices():
    x, (first, second) = rows(64, 64 * jax.device_count()) + 1, halves()
    places = (first, P("x")), (second, P("x")), (mesh(), P(None, "x")), (first, P())
    for place in places:
        x = jax.device_put(x, NamedSharding(*place))
    return x


class Training:
    """A model of many small leaves and one matrix, whose step takes a fresh batch."""

    def __init__(self, on):
        width = 2048 if is_real_gpu() else 32
        self._rows, self._random = NamedSharding(on, P("x")), np.random.default_rng(0)
        self._batches = self._random.normal(size=(4, 64 * on.size, width)).astype(np.float32)
        leaves = [np.full(width, n / LEAVES, np.float32) for n in range(LEAVES)]
        self.state = jax.device_put(
            (np.eye(width, dtype=np.float32), leaves), NamedSharding(on, P())
        )

    def step(self):
        batch = jax.device_put(self._batches[self._random.integers(4)], self._rows)
        self.state = self._step(self.state, batch)
        return self.state[0]

    def compile(self):
        self._step.lower(self.state, jax.device_put(self._batches[0], self._rows)).compile()

    def value(self):
        return np.concatenate([np.asarray(self.state[0])[0], self.state[1][0], self.state[1][-1]])

    @staticmethod
    @partial(jax.jit, donate_argnums=0)
    def _step(state, x):
        weights, leaves = state
        gradient = jax.grad(lambda w: jnp.tanh(jnp.tanh(x @ w) @ w).mean())(weights)
        return weights - gradient, [0.9 * leaf + gradient[0] for leaf in leaves]


def many_leaves_and_fresh_batches():
    training = Training(mesh())
    for _ in range(10):
        training.step()
    return training.value()


def two_meshes_at_once():
    trainings = [Training(half) for half in halves()]
    for _ in range(10):
        for training in trainings:
            training.step()
    return [training.value() for training in trainings]


def seconds_of(step):
    """The time of one call among many, whose results are waited for only at the end."""
    times = []
    for _ in range(6):
        began = time.perf_counter()
        for _ in range(20):
            result = step()
        jax.block_until_ready(result)
        times.append((time.perf_counter() - began) / 20)
    return np.median(times[1:])


def step_with_one_weight():
    @partial(jax.jit, donate_argnums=0)
    def step(weights, x):
        return weights - 1e-3 * jax.grad(lambda w: jnp.tanh(jnp.tanh(x @ w) @ w).mean())(weights)

    def advance():
        nonlocal weights
        weights = step(weights, x)
        return weights

    width = 4096 if is_real_gpu() else 256
    x = rows(width, width, dtype=jnp.bfloat16)
    weights = jax.device_put(np.eye(width, dtype=jnp.bfloat16), NamedSharding(mesh(), P()))
    return seconds_of(advance)


def step_with_500_leaves_and_a_fresh_batch():
    return seconds_of(Training(mesh()).step)


def step_on_half_of_the_devices():
    return seconds_of(Training(halves()[0]).step)


def step_on_both_halves():
    trainings = [Training(half) for half in halves()]
    return seconds_of(lambda: [training.step() for training in trainings])


def copy_to_another_device():
    x = (
        jax.device_put(np.ones(1 << (24 if is_real_gpu() else 16), np.float32), jax.devices()[0])
        + 1
    )
    return seconds_of(lambda: jax.device_put(x, jax.devices()[-1], may_alias=False))


def save_beside_a_donating_step(shard_bytes):
    """Saves state of this size on each device while steps overwrite it, and restores it."""
    sharding = NamedSharding(mesh(), P("x"))
    shape = (jax.device_count(), shard_bytes // 32)
    step = jax.jit(lambda state: [x + 1 for x in state], donate_argnums=0)
    ones = jax.jit(lambda: jnp.ones(shape), out_shardings=sharding)
    state = step([ones() for _ in range(8)])
    like = [jax.ShapeDtypeStruct(shape, np.float32, sharding=sharding)] * 8
    with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(f"{folder}/saved", state)
        state = step(step(state))
        checkpointer.wait_until_finished()
        last = float(state[-1].max())
        for x in state:
            x.delete()
        restored = checkpointer.restore(f"{folder}/saved", like)
        print(last, min(float(x.min()) for x in restored), max(float(x.max()) for x in restored))


def train_through_a_kill(kill_at, path):
    """Kills the first worker during a step, unless that is None. A script that is told of the loss
    starts again. Writes the final state, the seconds that the steps took, and what it was told."""
    errors, began = [], None
    while True:
        try:
            training = Training(mesh())
            # Compiling would otherwise wait for the worker that is stopped.
            training.compile()
            for number in range(20):
                if number == kill_at and began is None:
                    jax.block_until_ready(training.state)
                    began = kill_in_next_collective()
                training.step()
            value = training.value()
            break
        except jax.errors.JaxRuntimeError as error:
            errors.append(str(error))
            if "DATA_LOSS" not in str(error) or time.perf_counter() > began + 600:
                raise
            time.sleep(1)
    seconds = time.perf_counter() - began if began else 0
    np.savez(path, value=value, seconds=seconds, errors=errors)


def kill_in_next_collective():
    """Stops the first worker, so that the others wait for it, and kills it a second later."""
    victim = byway.status()["workers"][0]["pid"]
    os.kill(victim, signal.SIGSTOP)
    threading.Timer(1, os.kill, [victim, signal.SIGKILL]).start()
    return time.perf_counter() + 1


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
    copies_between_devices,
    many_leaves_and_fresh_batches,
    two_meshes_at_once,
]

# These call kernels that a simulated GPU lacks.
NEED_CUDA = [cudnn_attention, pallas_kernel, linear_algebra, callback]

TIMINGS = [
    step_with_one_weight,
    step_with_500_leaves_and_a_fresh_batch,
    step_on_half_of_the_devices,
    step_on_both_halves,
    copy_to_another_device,
]


def main(path):
    """A case that fails leaves its error, so that one run shows all that is wrong."""
    jax.config.update("jax_default_matmul_precision", "highest")
    device = jax.devices()[0]
    names = ("platform", "device_kind", "compute_capability")
    results = {"device": [str(getattr(device, name, None)) for name in names]}
    results["device"].append(device.client.platform_version)
    for case in (*CASES, *TIMINGS):
        if case in NEED_CUDA and is_gpu() and not is_real_gpu():
            continue
        try:
            results[case.__name__] = np.asarray(case()).astype(np.float64)
        except Exception as error:  # noqa: BLE001
            results[case.__name__] = f"{type(error).__name__}: {error}"
    np.savez(path, **results)


if __name__ == "__main__":
    main(sys.argv[1])
