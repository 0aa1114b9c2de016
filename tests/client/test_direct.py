"""Uploads and downloads on the package's own connection. The differential test has more dtypes."""

import gc
import itertools
import os
import signal
import sys
import threading
import weakref
from pathlib import Path

import byway
import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from byway import _threads
from byway._patches import direct
from harness import bytes_in_use, eventually
from jax.experimental import io_callback
from losses import kill, on, settle, workers

LARGE = np.arange(32 << 20, dtype=np.int32).reshape(2, -1)


@pytest.fixture
def outcomes(cluster, monkeypatch):
    """Whether each direct transfer has succeeded, since the stock client hides one that fails."""
    seen = []

    def noted(function):
        return lambda *args: (result := function(*args), seen.append(result is not None))[0]

    monkeypatch.setattr(direct, "_read", noted(direct._read))
    monkeypatch.setattr(direct, "upload", noted(direct.upload))
    return seen


@pytest.mark.parametrize("shape", [(4, 4, 4), (4, 8, 40_000), (4, 100_000, 4)])
def test_each_shard_lands_in_its_place(outcomes, shape):
    value = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    mesh = jax.sharding.Mesh(np.array(jax.devices())[[[3, 0], [1, 2]]], ("a", "b"))
    specs = [(), ("b",), (None, "a"), ("b", None, "a"), (None, None, ("b", "a")), (None, "a", "b")]
    for spec in specs:
        read = np.asarray(jax.device_put(value, jax.NamedSharding(mesh, jax.P(*spec))))
        assert np.array_equal(read, value) and not read.flags.writeable
    assert outcomes == [True] * len(specs)


@pytest.mark.parametrize("dtype", [jnp.int4, jnp.float8_e4m3fn, jnp.float4_e2m1fn, bool])
def test_narrow_dtypes_are_read_as_natively(outcomes, dtype):
    value = np.arange(-6, 6).astype(dtype)
    read = np.asarray(jax.device_put(value, on(0, 1, 2, 3)))
    assert read.dtype == dtype and np.array_equal(read, value) and outcomes == [True]


@pytest.mark.parametrize("read", [np.asarray, lambda x: jax.device_get([x, 0])[0]])
def test_a_download_takes_little_more_memory_than_its_array(cluster, read):
    def peak():
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) << 10

    x = jax.device_put(LARGE, on(0, 2)).block_until_ready()
    Path("/proc/self/clear_refs").write_text("5")
    before, value = peak(), read(x)
    assert peak() - before < 1.3 * LARGE.nbytes and np.array_equal(value, LARGE)


def test_a_large_upload_can_be_donated_and_is_replayed_after_a_loss(outcomes):
    source = LARGE.copy()
    split, copied = jax.device_put(source, on(2, 0)), jax.device_put(source[0], on(1, 3, spec=None))
    source[...] = 0
    doubled = jax.jit(lambda x: x * 2, donate_argnums=0)(split)
    kill(1)
    assert np.array_equal(doubled, LARGE * 2) and np.array_equal(copied, LARGE[0])
    assert outcomes == [True] * 4
    settle()


@pytest.mark.parametrize("way", ["upload", "download"])
def test_ctrl_c_ends_a_transfer_and_leaves_nothing_behind(outcomes, way):
    def relayed():
        return byway.status()["controller"]["relayed_bytes"]

    def interrupt():
        eventually(lambda: relayed() > before)
        os.kill(os.getpid(), signal.SIGINT)

    x = jax.device_put(LARGE, on(0, 2)).block_until_ready()
    before, frozen = relayed(), psutil.Process(workers()[1]["pid"])
    frozen.suspend()
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt).start()
            jax.device_put(LARGE, on(0, 2)) if way == "upload" else np.asarray(x)
    finally:
        frozen.resume()
    assert np.array_equal(x, LARGE) and np.array_equal(jax.device_put(LARGE, on(0, 2)), LARGE)
    assert outcomes == [True] * 4
    del x
    eventually(lambda: not byway.status()["clients"][0]["queued"])
    eventually(lambda: bytes_in_use(byway.status()) < LARGE.nbytes / 2)


def test_a_prefetch_of_a_failed_or_donated_array_raises_only_when_it_is_read(cluster):
    def fail():
        raise ValueError("no such batch")

    failed = jax.jit(lambda: io_callback(fail, jax.ShapeDtypeStruct((2 << 20,), np.int32)))()
    donated = jnp.zeros(2 << 20)
    jax.copy_to_host_async([failed, donated])
    assert jax.jit(lambda x: x + 1, donate_argnums=0)(donated)[-1] == 1
    with pytest.raises(RuntimeError, match="has been deleted"):
        np.asarray(donated)
    for wait in (lambda: np.asarray(failed)), jax.effects_barrier:
        with pytest.raises(jax.errors.JaxRuntimeError, match="no such batch"):
            wait()


def test_a_shard_of_strings_is_left_to_the_stock_client(cluster):
    x = jax.device_put(np.array(list("abcd"), np.dtypes.StringDType()), on(0, 1, 2, 3))
    assert np.asarray(x.addressable_shards[1].data).tolist() == ["b"]


def test_ctrl_c_while_a_thread_starts_is_raised_and_neither_repeats_nor_keeps_its_target():
    def start_and_interrupt(moment):
        def hook(*_):
            if next(events) == moment:
                raise KeyboardInterrupt

        def target():
            runs.append(moment)

        events = itertools.count()
        try:
            sys.setprofile(hook)
            _threads.start("test", target)
            sys.setprofile(None)
        except KeyboardInterrupt:
            return weakref.ref(target)
        assert next(events) <= moment, "it was swallowed"

    runs = []
    for moment in itertools.count():
        if (target := start_and_interrupt(moment)) is None:
            break
        eventually(lambda target=target: target() is None or gc.collect() < 0, 5)
    eventually(lambda: moment in runs)
    assert moment > 3 and len(runs) == len(set(runs))
