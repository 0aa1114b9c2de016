"""A lost worker costs a pause, and no exception."""

import itertools
import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import byway
import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
import raw_client as raw
from harness import byway_run, code, eventually
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback
from losses import await_snapshot, kill, on, recovery, recovery_lines, settle, workers

ALL = range(6)
VALUES = np.arange(6 * 4096, dtype=np.float32).reshape(6, -1)


@pytest.fixture(scope="module")
def three():
    with byway.start(3, 2, heartbeat_timeout=3) as cluster:
        yield cluster


@pytest.fixture
def cluster(three):
    settle()
    return three


@jax.jit(donate_argnums=0)
def step(state, batch):
    return jnp.sin(state + batch + state.mean())


def train(disturb, sharding):
    state, seen = jax.device_put(VALUES, sharding), []
    for number in range(12):
        disturb(number)
        state = step(state, jax.device_put(VALUES * number, sharding))
        if number % 3 == 0:
            seen.append(float(state.sum()))
    return seen, np.asarray(state).tobytes()


@pytest.mark.parametrize("spec", ["x", None])
def test_donated_state_has_the_same_bits_after_kills_and_a_freeze(cluster, spec):
    def disturb(number):
        if number == 2:
            kill(0)
        elif number == 5:
            await_snapshot()
        elif number == 7:
            os.kill(workers()[1]["pid"], signal.SIGSTOP)
        elif number == 10:
            eventually(lambda: recovery()["recoveries"] == before + 2, 120)
            kill(2)

    sharding, before = on(*ALL, spec=spec), recovery()["recoveries"]
    assert train(disturb, sharding) == train(lambda _: None, sharding)
    after = recovery()
    assert after["recoveries"] == before + 3 and 0 < after["goodput"] < 1


def test_replicated_state_is_held_once_and_sharded_state_twice(cluster):
    def held():
        return [worker["snapshot_bytes"] // VALUES.nbytes for worker in workers()]

    state = jax.device_put(np.tile(VALUES, 3), on(*ALL, spec=None))
    await_snapshot()
    assert held() == [3, 3, 3]
    state = jax.device_put(np.repeat(VALUES, 3, axis=1), on(*ALL))
    await_snapshot()
    assert held() == [2, 2, 2]
    del state
    eventually(lambda: held() == [0, 0, 0])


def test_replicas_that_only_claim_to_be_equal_keep_their_own_values(cluster):
    mesh = on(*ALL).mesh
    own = jax.shard_map(
        lambda x: x[0], mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P(), check_vma=False
    )
    claimed = jax.jit(own)(jax.device_put(VALUES, on(*ALL)))
    await_snapshot()
    kill(1)
    assert np.array_equal([shard.data for shard in claimed.addressable_shards], VALUES)


def test_single_shards_other_types_and_copies_come_back(cluster):
    whole = jax.device_put(VALUES, on(*ALL)) + 1
    shard = whole.addressable_shards[2].data
    del whole
    key = jax.device_put(jax.random.key(3), jax.devices()[2])
    host = jax.device_put(VALUES, on(*ALL).with_memory_kind("pinned_host"))
    empty = jax.device_put(np.zeros((6, 0), jnp.int4), on(*ALL))
    await_snapshot()
    moved = jax.device_put(shard * 2, jax.devices()[3])
    kill(1)
    assert np.array_equal(shard, VALUES[2:3] + 1) and np.array_equal(moved, 2 * VALUES[2:3] + 2)
    assert jax.random.bits(key) == jax.random.bits(jax.random.key(3))
    assert np.array_equal(host, VALUES) and np.asarray(empty).shape == (6, 0)
    assert np.array_equal(jax.device_put(host, on(*ALL)) + 1, VALUES + 1)


def test_callbacks_run_once_and_their_results_stay(cluster):
    calls, filled = [], []

    def draw(x):
        calls.append(float(x))
        return np.random.default_rng().random(dtype=np.float32)

    def fill(_, out, x):
        filled.append(1)
        np.asarray(out)[...] = np.random.default_rng().random()

    scalar = jax.ShapeDtypeStruct((), np.float32)

    @jax.jit
    def noisy(x):
        # The two calls have the same arguments.
        drawn = [io_callback(draw, scalar, x, ordered=True) for _ in range(2)]
        return x + drawn[0] - 2 * drawn[1] + buffer_callback(fill, scalar)(x)

    await_snapshot()
    results = [jax.device_put(np.float32(1), jax.devices()[2])]
    for _ in range(4):
        results.append(noisy(results[-1]))
    results[-1].block_until_ready()
    kill(1)
    last = noisy(results[-1])
    jax.effects_barrier()
    assert calls[::2] == calls[1::2] == [float(result) for result in results]
    assert len(filled) == 5 and np.isfinite(last)


def test_devices_whose_calls_are_equal_keep_their_own_answers(cluster):
    numbers, number = itertools.count(), jax.ShapeDtypeStruct((1,), np.int32)

    def fill(_, out, zero, *, more):
        np.asarray(out)[...] = np.asarray(zero) + np.asarray(more["one"]) * next(numbers)

    def draw(*_):
        drawn = io_callback(lambda: np.int32([next(numbers)]), number)
        return 0, (drawn, buffer_callback(fill, number, has_side_effect=True)(0, more={"one": 1}))

    @jax.jit
    @jax.shard_map(mesh=on(*ALL).mesh, in_specs=(), out_specs=jax.P("x"), check_vma=False)
    def draws():
        return jnp.stack(jax.lax.scan(draw, 0, length=8)[1])

    draws().block_until_ready()
    await_snapshot()
    # A snapshot of this much is not due before the kill.
    _ballast, drawn = jnp.zeros(100 << 20, jnp.uint8), draws()
    seen = np.asarray(drawn + 0)
    kill(1)
    assert np.array_equal(drawn, seen) and sorted(seen.flat) == list(range(96, next(numbers)))


def test_a_callback_that_the_client_is_still_running_is_not_called_again(cluster):
    entered, release, calls = threading.Event(), threading.Event(), []

    def slow(x):
        calls.append(x)
        entered.set()
        release.wait(120)
        return x + 1

    call = jax.jit(lambda x: io_callback(slow, jax.typeof(x), x))
    result = call(jax.device_put(np.int32(1), jax.devices()[2]))
    assert entered.wait(60)
    kill(1)
    eventually(lambda: workers()[1]["running"] == "jit__lambda", 120)
    release.set()
    assert result == 2 and len(calls) == 1


def test_a_thread_on_other_workers_goes_on_during_the_pause(cluster):
    lost, elsewhere = jax.device_put(VALUES[:2], on(4, 5)), jax.device_put(VALUES[:2], on(0, 1))
    step(elsewhere + 0, elsewhere).block_until_ready()
    supervisor = psutil.Process(workers()[2]["pid"]).parent()
    before = set(supervisor.children())

    def successors():
        return [it for it in set(supervisor.children()) - before if "worker" in it.cmdline()]

    kill(2)
    eventually(successors, 60)
    (replacement,) = successors()
    replacement.suspend()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(lambda: np.asarray(lost + 1))
        step(elsewhere + 0, elsewhere).block_until_ready()
        is_recovering = recovery()["is_recovering"]
        replacement.resume()
        assert is_recovering
        assert np.array_equal(waiting.result(), VALUES[:2] + 1)


def test_a_client_without_the_package_gets_the_rest_of_a_broken_download(cluster):
    value = np.arange(16 << 20, dtype=np.float32)
    with raw.Session(cluster.address) as session:
        handle, (buffer,) = session.put(value, device=2), session.new()
        session.call("copy_to_host_buffer", array_handle=handle, host_buffer_handle=buffer)
        chunks = session.chunks(buffer)
        received = [next(chunks)]
        kill(1)
        received.extend(chunks)
    assert b"".join(received) == value.tobytes()


def test_a_program_that_kills_each_worker_fails_by_name_and_the_rest_comes_back(cluster):
    @jax.jit
    def spin(x):
        return jax.lax.while_loop(lambda x: x[0, 0] >= 0, jnp.abs, x)

    innocent = jax.device_put(VALUES, jax.devices()[2]) + 1
    endless, later = spin(innocent), innocent + 1
    for _ in range(3):
        eventually(lambda: (w := workers()[1])["state"] == "up" and w["running"] == "jit_spin", 120)
        kill(1)
    with pytest.raises(jax.errors.JaxRuntimeError, match="ABORTED: jit_spin .* each of 3 tries"):
        endless.block_until_ready()
    assert np.array_equal(later, VALUES + 2)
    assert re.search("only in part .*: jit_spin .* 3 tries$", recovery_lines()[-1])


def test_a_script_on_one_worker_recovers_and_the_recovery_prints_one_line():
    script = """
        import os, time, byway, jax, jax.numpy as jnp
        step = jax.jit(lambda x: x * 2 + 1, donate_argnums=0)
        x = step(jnp.arange(3 << 20))
        while not byway.status()["clients"][0]["recovery"]["snapshots"]:
            time.sleep(0.05)
        x = step(x)
        os.kill(byway.status()["workers"][0]["pid"], 9)
        # This is compiled while there is no worker.
        print(int((step(x) - 7)[:25].sum()))
    """
    done = byway_run(code(script), workers=1, devices=1)
    assert done.stdout == f"{8 * sum(range(25))}\n"
    (line,) = (line for line in done.stderr.splitlines() if "recovered" in line)
    assert "worker 0" in line and "SIGKILL" in line and "replayed" in line
