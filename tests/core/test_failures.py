"""Lost workers without recovery, stalls and memory limits, on real processes."""

import contextlib
import functools
import os
import re
import signal
import socket
import sys
import threading
import time
from pathlib import Path

import byway
import cloudpickle
import grpc
import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
import raw_client as raw
from doors import gloo_of
from harness import background, code, eventually, is_gone
from jax.experimental import colocated_python
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

cloudpickle.register_pickle_by_value(sys.modules[__name__])

Lost = jax.errors.JaxRuntimeError
HEARTBEAT_TIMEOUT = 3


@pytest.fixture(scope="module")
def three():
    options = {"heartbeat_timeout": HEARTBEAT_TIMEOUT, "memory_per_worker": "256MiB"}
    options |= {"recovery": "off"}
    with byway.start(3, slices=3, stall_warning=1, client_timeout=2, **options) as cluster:
        yield cluster


@pytest.fixture
def cluster(three):
    eventually(lambda: all(worker["state"] == "up" for worker in three.status()["workers"]), 120)
    return three


def on(*workers):
    return NamedSharding(Mesh(np.array(jax.devices())[list(workers)], "x"), P("x"))


def send(cluster, worker, number):
    pid = cluster.status()["workers"][worker]["pid"]
    os.kill(pid, number)
    return pid


def await_replacement(cluster, worker, old):
    def is_replaced():
        status = cluster.status()["workers"][worker]
        return status["state"] == "up" and status["pid"] != old

    eventually(is_replaced, 120)


@jax.jit
def step(x):
    return x + 1 + 0 * x.sum()


@jax.jit
def spin(x, rounds):
    """A collective in each round."""
    return jax.lax.fori_loop(0, rounds, lambda _, x: step(x), x)


def test_slices_are_numbered(cluster):
    assert [device.slice_index for device in jax.devices()] == [0, 1, 2]


@pytest.mark.parametrize(
    ("number", "cause"), [(signal.SIGKILL, "SIGKILL"), (signal.SIGSTOP, "has not answered")]
)
def test_a_worker_lost_in_a_collective_costs_one_exception(cluster, number, cause):
    full = step(jax.device_put(np.zeros(3, np.float32), on(0, 1, 2)))
    kept = step(jax.device_put(np.zeros(2, np.float32), on(0, 1))).block_until_ready()
    endless = spin(full, 1 << 30)
    queued_behind = step(kept)
    eventually(lambda: all(w["running"] == "jit_spin" for w in cluster.status()["workers"]))
    pid = send(cluster, 2, number)
    with pytest.raises(Lost, match=f"DATA_LOSS: worker 2 on .* was lost: .*{cause}"):
        endless.block_until_ready()
    now = cluster.status()["workers"][2]
    assert now["state"] != "up" or now["pid"] != pid
    assert step(queued_behind).tolist() == [3, 3]

    await_replacement(cluster, 2, pid)
    assert is_gone(pid)
    with pytest.raises(Lost, match="DATA_LOSS"):
        step(full).block_until_ready()
    assert spin(jax.device_put(np.zeros(3, np.float32), on(0, 1, 2)), 5).tolist() == [5] * 3
    assert jax.device_put(kept, on(2, 0)).tolist() == [1, 1]


def has_a_message_partly_sent(pid):
    """Gloo alone asks epoll for room in a socket without edge triggering, and only then."""
    for file in Path(f"/proc/{pid}/fdinfo").iterdir():
        with contextlib.suppress(OSError):
            if re.search(r"events: +1d ", file.read_text()):
                return True
    return False


def test_a_worker_lost_in_the_middle_of_a_message_leaves_no_thread_or_array_behind(cluster):
    """Gloo tells no waiting thread when a connection ends with a message partly sent."""

    @jax.jit
    @jax.shard_map(mesh=on(0, 1).mesh, in_specs=P("x"), out_specs=P("x"))
    def swap_for_ever(x):
        swap = functools.partial(jax.lax.ppermute, axis_name="x", perm=[(0, 1), (1, 0)])
        return jax.lax.fori_loop(0, 1 << 30, lambda _, x: swap(x), x)

    def survivor():
        return cluster.status()["workers"][0]

    def is_stopped_in_a_message():
        peer.resume()
        eventually(lambda: has_a_message_partly_sent(first))
        peer.suspend()
        eventually(lambda: peer.status() == psutil.STATUS_STOPPED)
        return has_a_message_partly_sent(first)

    peer, first = psutil.Process(cluster.status()["workers"][1]["pid"]), survivor()["pid"]
    # A message is far larger than the buffers of a socket.
    shard_bytes = 32 << 20
    endless = swap_for_ever(jnp.zeros(2 * shard_bytes, np.uint8, device=on(0, 1)))
    eventually(lambda: survivor()["running"] == "jit_swap_for_ever")
    eventually(lambda: survivor()["bytes_in_use"] >= shard_bytes)
    eventually(is_stopped_in_a_message)
    peer.kill()
    with pytest.raises(Lost, match="DATA_LOSS: worker 1"):
        endless.block_until_ready()
    del endless
    await_replacement(cluster, 1, peer.pid)
    eventually(lambda: survivor()["bytes_in_use"] < shard_bytes)
    eventually(lambda: survivor()["abandoned_collectives"] == 0)
    assert spin(jax.device_put(np.zeros(3, np.float32), on(0, 1, 2)), 5).tolist() == [5] * 3
    assert survivor()["pid"] == first


@pytest.mark.slow
def test_a_worker_lost_before_it_connects_leaves_no_thread_behind(cluster):
    def status(worker):
        return cluster.status()["workers"][worker]

    def port(worker):
        # The Gloo of the last epoch may still be listening.
        with contextlib.suppress(ValueError):
            return socket.htons(int(gloo_of(status(worker)).rpartition(":")[2]))

    step(jax.device_put(np.zeros(3, np.float32), on(0, 1, 2))).block_until_ready()
    # Of two workers on one host, the one whose port is higher in network order connects.
    survivor, victim = sorted((1, 2), key=lambda worker: eventually(lambda: port(worker)))
    x = jax.device_put(np.zeros(2, np.float32), on(2, 1))
    first, may_go_on = status(survivor)["pid"], threading.Event()
    hold = jax.jit(lambda x: jax.pure_callback(lambda x: may_go_on.wait(60) * x, x, x))
    held = hold(jax.device_put(np.float32(0), jax.devices()[survivor]))
    try:
        result = step(x)
        # By then the victim has published its address, and waits for that of the survivor.
        eventually(lambda: status(victim)["waiting_for"])
        pid = send(cluster, victim, signal.SIGSTOP)
    finally:
        may_go_on.set()
    with pytest.raises(Lost, match=f"DATA_LOSS: worker {victim}"):
        result.block_until_ready()
    await_replacement(cluster, victim, pid)
    assert step(jax.device_put(np.zeros(2, np.float32), on(2, 1))).tolist() == [1, 1]
    eventually(lambda: status(survivor)["abandoned_collectives"] == 0)
    assert (held.item(), status(survivor)["pid"]) == (0, first)


def test_a_fetch_that_was_announced_early_names_the_lost_worker(cluster):
    increment = jax.jit(lambda x: x + 1)
    x = jax.device_put(np.int32(0), jax.devices()[1])
    for count in range(1, 50):
        x = increment(x)
        assert x.item() == count
    pid = send(cluster, 1, signal.SIGSTOP)
    threading.Timer(0.3, os.kill, (pid, signal.SIGKILL)).start()
    with pytest.raises(Lost, match=r"DATA_LOSS.*worker 1"):
        np.asarray(increment(x))
    await_replacement(cluster, 1, pid)


@pytest.mark.parametrize("is_called_meanwhile", [False, True])
def test_functions_that_close_over_arrays_work_again_after_a_loss(cluster, is_called_meanwhile):
    table, traces = np.arange(3000, dtype=np.float32), []
    on_a_survivor = jnp.asarray(table)

    def closing_over(constant, callback=False):
        def look_up(x):
            traces.append(x)
            if callback:
                jax.debug.callback(lambda: None)
            return x + constant

        return jax.jit(look_up)

    def ones():
        return jax.device_put(np.ones_like(table), on(0, 1, 2))

    functions = [closing_over(table), closing_over(on_a_survivor)]
    functions += [closing_over(table, back).lower(ones()).compile() for back in (False, True)]

    def check():
        for function in functions * 2:
            np.testing.assert_array_equal(function(ones()), table + 1)

    check()
    pid = send(cluster, 2, signal.SIGKILL)
    eventually(lambda: cluster.status()["workers"][2]["state"] != "up")
    if is_called_meanwhile:
        for function in functions[:-1]:
            with pytest.raises(Lost, match="DATA_LOSS"):
                function(ones()).block_until_ready()
    await_replacement(cluster, 2, pid)
    check()
    assert len(traces) == len(functions)


def test_a_download_that_loses_its_worker_midway_says_so(cluster):
    value = np.arange(16 << 20, dtype=np.float32)
    with raw.Session(cluster.address) as session:
        handle, (buffer,) = session.put(value, device=1), session.new()
        session.call("copy_to_host_buffer", array_handle=handle, host_buffer_handle=buffer)
        chunks = session.chunks(buffer)
        received = [next(chunks)]
        pid = send(cluster, 1, signal.SIGKILL)
        await_replacement(cluster, 1, pid)
        with pytest.raises(grpc.RpcError, match=r"worker 1 on .* was lost"):
            received.extend(chunks)
    assert value.tobytes().startswith(b"".join(received))


def test_state_in_a_lost_worker_never_starts_afresh(cluster):
    @colocated_python.colocated_python_class
    class Counter:
        count = 0

        def next(self, x):
            self.count += 1
            return x + self.count

    def zero():
        return jax.device_put(np.int32(0), jax.devices()[1])

    @colocated_python.colocated_python
    def crash(x):
        print("last words", flush=True)
        os.abort()

    counter, stateless = Counter(), colocated_python.colocated_python(lambda x: x + 7)
    assert [int(f(zero())) for f in (counter.next, stateless) * 2] == [1, 7, 2, 7]
    pid = cluster.status()["workers"][1]["pid"]
    with pytest.raises(Lost, match="(?s)DATA_LOSS: worker 1.*SIGABRT.*last words"):
        crash(zero())
    await_replacement(cluster, 1, pid)
    for _ in range(2):
        with pytest.raises(Lost, match="DATA_LOSS"):
            counter.next(zero()).block_until_ready()
    assert [int(stateless(zero())), int(Counter().next(zero()))] == [7, 1]


def test_a_worker_that_holds_the_gil_is_not_lost(cluster):
    @colocated_python.colocated_python
    def hold(x):
        import ctypes

        ctypes.PyDLL(None).sleep(HEARTBEAT_TIMEOUT + 1)
        return x

    assert int(hold(jax.device_put(5, jax.devices()[0]))) == 5


def test_a_stall_says_what_waits_for_whom(cluster):
    release = threading.Event()

    def wait(x):
        release.wait(60)
        return x

    slow = jax.jit(lambda x: jax.pure_callback(wait, jax.ShapeDtypeStruct((), x.dtype), x))
    result = slow(jax.device_put(1.0, jax.devices()[1]))
    stall = eventually(lambda: cluster.status()["workers"][1]["stalled"])
    # With nobody else waiting, a callback may take as long as it likes.
    time.sleep(2)
    release.set()
    assert "jit__lambda" in stall and "a callback" in stall
    assert result == 1
    eventually(lambda: cluster.status()["workers"][1]["stalled"] is None)


def test_a_suspended_client_does_not_hold_up_the_others(cluster):
    script = """
        import os, signal, jax
        suspend = lambda: os.kill(os.getpid(), signal.SIGSTOP)
        jax.jit(lambda x: (jax.debug.callback(suspend), x + 1)[1])(1.0).block_until_ready()
    """
    launcher = [sys.executable, "-m", "byway", "run", "--connect", cluster.address]
    with background([*launcher, sys.executable, *code(script)]) as other:
        eventually(lambda: psutil.Process(other.pid).status() == psutil.STATUS_STOPPED, 120)
        assert step(jax.device_put(np.zeros(3, np.float32), on(0, 1, 2))).tolist() == [1] * 3


def test_passing_the_memory_budget_fails_that_array_alone(cluster):
    kept = jax.device_put(np.arange(3.0), on(0, 1, 2))
    pids = [worker["pid"] for worker in cluster.status()["workers"]]
    first = jax.devices()[0]
    ballast = jnp.zeros(160 << 20, jnp.uint8, device=first).block_until_ready()
    spread = jax.jit(lambda x: jnp.full(360 << 20, x.sum(), jnp.uint8), out_shardings=on(0, 1, 2))
    for attempt in (
        lambda: jax.device_put(np.zeros(100 << 20, np.uint8), first),
        lambda: ballast + 1,
        lambda: spread(kept),
    ):
        with pytest.raises(Lost, match="RESOURCE_EXHAUSTED.*worker 0.*--memory-per-worker"):
            attempt().block_until_ready()
    ballast.delete()
    assert spread(kept).block_until_ready().size == 360 << 20
    assert [worker["pid"] for worker in cluster.status()["workers"]] == pids


def test_a_client_that_runs_ahead_is_slowed(cluster):
    heavy = jax.jit(lambda x, batch: jnp.tanh(x @ x) + batch[0])
    x, batch, longest = jnp.ones((400, 400)), np.zeros(1 << 20, np.float32), 0
    for number in range(300):
        x = heavy(x, batch)
        if number % 20 == 0:
            status = cluster.status()
            # The worker is sent 30 ms of work, which is more launches on a faster machine.
            held_back = status["clients"][0]["queued"] - status["workers"][0]["queued"]
            longest = max(longest, held_back)
    # Unchecked, the batches would be five times the worker's budget.
    x.block_until_ready()
    # An upload and a launch for each of the batches that fit the client's 256 MiB and its socket.
    assert longest <= 2 * 66


def test_a_deadline_turns_a_stall_into_an_error_and_replacements_have_a_limit():
    with byway.start(2, launch_deadline=3, max_restarts=0) as cluster:
        x = jax.device_put(np.zeros(2, np.float32), on(0, 1))
        with pytest.raises(Lost, match="jit_spin.*workers 0, 1.*--launch-deadline"):
            spin(x, 1 << 30).block_until_ready()
        one = jax.device_put(np.float32(1), jax.devices()[1])
        hang = jax.jit(lambda x: jax.lax.while_loop(lambda v: v > 0, jnp.cos, x))
        with pytest.raises(Lost, match="jit__lambda.*worker 1.*--launch-deadline"):
            hang(one).block_until_ready()
        with pytest.raises(Lost, match=r"jit_step.*for worker 1 \(.*--launch-deadline"):
            step(x).block_until_ready()
        assert np.asarray(one) == 1
        send(cluster, 1, signal.SIGKILL)
        eventually(lambda: cluster.status()["workers"][1]["state"] == "lost")
        # pathwaysutils probes a slice like this, and guards only the wait.
        probe = jax.pmap(lambda x: x + 1, devices=jax.devices()[1:])(np.array([99]))
        with pytest.raises(Lost, match="DATA_LOSS"):
            probe.block_until_ready()
        assert cluster.status()["workers"][1]["incarnation"] == 1
