"""Stalls, deadlines, stragglers and stacks, on real processes."""

import itertools
import os
import re
import signal
import sys
import time
import urllib.request

import byway
import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from byway.data import WorkerIterator
from harness import BYWAY, ROOT, eventually, run
from jax.experimental import colocated_python
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from losses import await_snapshot

cloudpickle.register_pickle_by_value(sys.modules[__name__])

Failed = jax.errors.JaxRuntimeError
DEADLINE = 4


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("hangs")


@pytest.fixture(scope="module")
def three(folder):
    options = {"stall_warning": 1.5, "launch_deadline": DEADLINE, "memory_per_worker": "256MiB"}
    options |= {"worker_env": {"HANGS": str(folder)}, "heartbeat_timeout": 10}
    with byway.start(3, worker_import=[str(ROOT / "tests/support/hangs.py")], **options) as cluster:
        yield cluster


@pytest.fixture
def cluster(three):
    eventually(lambda: all(state == "up" for state in each(three, "state")), 120)
    eventually(lambda: not three.status()["clients"][0]["recovery"]["is_recovering"], 120)
    return three


def each(cluster, field):
    return [worker[field] for worker in cluster.status()["workers"]]


def replaced(cluster, before):
    return [n for n, pid in enumerate(each(cluster, "pid")) if pid != before[n]]


def on(*workers):
    return NamedSharding(Mesh(np.array(jax.devices())[list(workers)], "x"), P("x"))


def spread(*values):
    return jax.device_put(np.float32(values), on(*range(len(values))))


def stacks(cluster):
    return run([BYWAY, "stacks", cluster.address]).stdout


def metrics(cluster):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{cluster.address}/metrics") as page:
        return page.read().decode()


@jax.jit
def step(x):
    return x + 1 + 0 * x.sum()


def spin_if_positive(x):
    return jax.lax.while_loop(lambda v: v.ravel()[0] > 0, jnp.cos, x)


def test_a_straggler_is_named_until_it_keeps_up(cluster, folder):
    def work_until(condition):
        def worked():
            step(x).block_until_ready()
            return condition()

        return eventually(worked, 120)

    x, flag = spread(0, 0, 0), folder / f"crawl-{each(cluster, 'pid')[2]}"
    flag.touch()
    report = work_until(lambda: each(cluster, "straggling")[2])
    assert re.match(r"worker 2 takes [\d.]+ times as long as its peers: jit_step takes it", report)
    assert each(cluster, "slowdown")[2] > 1.25
    assert float(re.search(r'slowdown_ratio{worker="2"} (\S+)', metrics(cluster))[1]) > 1.25
    assert "\nworker 2 takes " in run([BYWAY, "status", cluster.address]).stdout
    flag.unlink()
    work_until(lambda: each(cluster, "slowdown")[2] is None)


def test_memory_has_a_peak_and_its_end_lists_the_largest_arrays(cluster):
    @jax.jit
    def leak(x):
        return jnp.zeros((10, 1 << 20)) + x

    device = jax.devices()[1]
    held = [leak(jax.device_put(1.0, device)) for _ in range(3)]
    held.append(jax.device_put(np.zeros((3, 1 << 20), np.int32), on(0, 1, 2)))
    jax.block_until_ready(held)
    with pytest.raises(Failed, match="RESOURCE_EXHAUSTED") as raised:
        jnp.zeros(200 << 20, jnp.uint8, device=device).block_until_ready()
    lines = str(raised.value).partition("The largest arrays on worker 1:\n")[2].splitlines()
    assert re.fullmatch(
        r" +120.0 MiB  3 x \w+\[10, 1048576] of client \d+, made by jit_leak", lines[0]
    )
    assert re.fullmatch(r" +4.0 MiB  \w+\[3, 1048576] of client \d+, made by an upload", lines[1])
    for array in held:
        array.delete()
    eventually(lambda: device.memory_stats()["bytes_in_use"] < 1 << 20)
    assert 124 << 20 <= device.memory_stats()["peak_bytes_in_use"] < 200 << 20
    assert jax.devices()[2].memory_stats()["peak_bytes_in_use"] < 100 << 20


def test_a_worker_that_hangs_is_named_shown_and_replaced_alone(cluster, folder, capfd):
    x, before = step(spread(1, 2, 3)).block_until_ready(), each(cluster, "pid")
    # A snapshot would stick too, and have the worker replaced before it has been looked at.
    await_snapshot()
    (folder / f"hang-{before[1]}").touch()
    text = eventually(lambda: (text := stacks(cluster)).count("holds the GIL") == 1 and text)
    assert re.search(r"^worker 1: .*; a thread holds the GIL$", text, re.MULTILINE)
    assert re.search(r"1 thread on worker 1:\n(  .*\n)*  .*hangs.py.* in hold_the_gil\n", text)
    assert re.search(r"2 threads on workers 0, 2:\n(  .*\n)*  .*hangs.py.* in watch\n", text)
    x = step(step(x))
    eventually(lambda: each(cluster, "waiting_for") == [[1], [], [1]])
    assert x.tolist() == [4, 5, 6]
    assert replaced(cluster, before) == [1]
    assert "it was stuck" in cluster.status()["failures"][0]["message"]
    log = capfd.readouterr().err
    assert re.search(r"jit_step .* for worker 1 \(workers 0, 2 have arrived and wait\)", log)
    assert "hold_the_gil" in log


def test_stacks_say_so_of_a_frozen_worker(cluster):
    pid = each(cluster, "pid")[2]
    os.kill(pid, signal.SIGSTOP)
    try:
        text = stacks(cluster)
    finally:
        os.kill(pid, signal.SIGCONT)
    assert re.search(r"^worker 2: .*frozen", text, re.MULTILINE)
    assert "2 threads on workers 0, 1:" in text


def test_a_program_that_sticks_again_fails_by_name_and_the_rest_is_recovered(cluster):
    @jax.jit
    @jax.shard_map(mesh=on(0, 1, 2).mesh, in_specs=P("x"), out_specs=P("x"))
    def gather(x):
        return jax.lax.psum(spin_if_positive(x + jax.lax.psum(x, "x") * 0), "x") + x

    kept, before = step(spread(1, 2, 3)), each(cluster, "incarnation")
    with pytest.raises(Failed, match=r"ABORTED: jit_gather .* for worker 2 .* stuck again"):
        gather(spread(0, 0, 1)).block_until_ready()
    assert step(kept).tolist() == [3, 4, 5]
    assert np.subtract(each(cluster, "incarnation"), before).tolist() == [0, 0, 2]


def test_a_loader_that_hangs_once_costs_no_batch(cluster, folder):
    def make_loader(index, count):
        for number in itertools.count():
            if (index, number) == (1, 2) and not (folder / "once").exists():
                (folder / "once").touch()
                time.sleep(1000)
            # Reading up to the position then takes longer than the deadline.
            time.sleep(0.6 * DEADLINE if (folder / "once").exists() and number < 2 else 0)
            yield np.float32([number])

    before = each(cluster, "pid")
    with WorkerIterator(make_loader, on(0, 1, 2)) as batches:
        assert [next(batches).tolist() for _ in range(4)] == [[n] * 3 for n in range(4)]
    assert replaced(cluster, before) == [1]
    assert "a loader of client" in cluster.status()["failures"][0]["message"]


def test_colocated_python_may_take_long_while_it_writes_and_fails_if_it_hangs(cluster, folder):
    def save(x):
        for _ in range(10 * (DEADLINE + 3)):
            (folder / f"save-{os.getpid()}").write_bytes(bytes(1 << 18))
            time.sleep(0.1)
        return x

    def read(x):
        while x.addressable_data(0)[0] and not (folder / "mounted").exists():
            time.sleep(0.1)
        return x

    def colocated(function):
        return colocated_python.colocated_python(function).specialize(out_specs_fn=lambda x: x)

    before = each(cluster, "pid")
    # The second call waits as long for its input.
    result = colocated(read)(colocated(save)(spread(0, 0, 0)))
    while not result.is_ready():
        assert not any(stall for stall in each(cluster, "stalled") if "read" in str(stall))
        time.sleep(0.1)
    assert result.tolist() == [0, 0, 0]
    with pytest.raises(
        Failed, match=r"read of client .* for worker 2, which is past --launch-deadline"
    ):
        colocated(read)(spread(0, 0, 1)).block_until_ready()
    assert replaced(cluster, before) == []
    eventually(lambda: "has not returned" in str(each(cluster, "stalled")[2]))
    (folder / "mounted").touch()
    eventually(lambda: not any(each(cluster, "stalled")))
    assert colocated(read)(spread(0, 0, 0)).tolist() == [0, 0, 0]


def test_an_import_that_waits_for_a_hung_worker_has_it_replaced(cluster, folder):
    before = each(cluster, "pid")
    await_snapshot()
    (folder / f"hang-{before[2]}").touch()
    eventually(lambda: "holds the GIL" in stacks(cluster))
    (folder / "late.py").write_text("")
    byway.import_on_workers(str(folder / "late.py"))
    eventually(lambda: replaced(cluster, before) == [2], 120)
