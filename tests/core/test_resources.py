"""What a script holds in its own process and in the cluster is bounded, and is given back."""

import gc
import os
import threading

import byway
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import bytes_in_use, byway_run, code, eventually
from jax.experimental.colocated_python import colocated_python


def queued():
    return byway.status()["clients"][0]["queued"]


def test_fetching_many_leaves_takes_few_threads(mesh):
    sharding = jax.NamedSharding(mesh, jax.P(("w", "d")))
    tree = jax.device_put([np.full(4, n) for n in range(600)], sharding)
    before = len(os.listdir("/proc/self/task"))
    assert [leaf[3] for leaf in jax.device_get(tree)] == list(range(600))
    assert len(os.listdir("/proc/self/task")) - before < 400


@pytest.mark.parametrize("view", [np.asarray, memoryview, np.from_dlpack, jax.device_get])
def test_a_copy_in_the_script_does_not_keep_its_array(cluster, view):
    copy = view(jnp.full(1 << 20, 7))
    gc.collect()
    eventually(lambda: bytes_in_use(cluster.status()) < 1 << 20)
    assert copy[-1] == 7


def test_dropped_colocated_functions_leave_the_controller(cluster):
    def executables():
        gc.collect()
        return cluster.status()["clients"][0]["executables"]

    x, before = jax.device_put(1, jax.devices()[0]), executables()
    for n in range(5):
        assert colocated_python(lambda x, n=n: x * n)(x) == n
    eventually(lambda: executables() <= before + 2)


def test_a_callback_reads_an_array_while_the_script_is_held_back(cluster):
    finished, taken, read = jnp.arange(3).block_until_ready(), [0], []
    step = jax.jit(lambda x: x + 1)

    def report():
        eventually(lambda: queued() >= 32)
        while (seen := taken[0]) and not threading.Event().wait(0.5) and taken[0] != seen:
            pass
        read.append((np.asarray(finished).tolist(), taken[0]))

    x = step(jax.jit(lambda x: (jax.debug.callback(report), x + 1)[1])(step(jnp.int32(-3))))
    for taken[0] in range(1, 3001):
        x = step(x)
    assert x == 3000
    ((values, ahead),) = read
    assert values == [0, 1, 2] and ahead <= 1024


def test_slow_steps_run_32_ahead_also_after_many_fast_ones():
    script = """
        import os, signal, threading, time
        import byway, jax, jax.numpy as jnp
        fast = jax.jit(lambda x: x + 1)
        # 32 of these must take over two seconds, also on a fast processor.
        slow = jax.jit(lambda x: jax.lax.fori_loop(0, 10**7, lambda _, x: jnp.cos(x), x))
        x = slow(fast(jnp.ones(64))).block_until_ready()
        for _ in range(500):
            x = fast(x)
        x.block_until_ready()
        os.kill(byway.status()["workers"][0]["pid"], signal.SIGSTOP)

        def report():
            time.sleep(2)
            print(byway.status()["clients"][0]["queued"], flush=True)
            os._exit(0)

        threading.Thread(target=report).start()
        while True:
            x = slow(x)
    """
    # The launches that are still on their way when the script asks for more are not counted.
    assert 32 <= int(byway_run(code(script), 1, 1).stdout) <= 64


def test_shared_memory_of_a_loader_goes_with_its_cluster(tmp_path):
    script = """
        import jax, numpy as np
        from byway.data import WorkerIterator
        def loader(index, count):
            from multiprocessing.shared_memory import SharedMemory
            block = SharedMemory(create=True, size=4096)
            print(block.name)
            while True:
                yield np.ones(1)
        batches = WorkerIterator(loader, jax.NamedSharding(jax.make_mesh((1,), ("x",)), jax.P()))
        next(batches)
    """
    name = byway_run(code(script), 1, 1).stderr.split()[2]
    assert name.startswith("psm_")
    eventually(lambda: not os.path.exists(f"/dev/shm/{name}"))
