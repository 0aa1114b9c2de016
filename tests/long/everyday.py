"""Everyday cases that each need processes of their own. `make test-everyday` runs these."""

import signal
import socket
import sys
import textwrap

import psutil
import pytest
from harness import BYWAY, background, byway_up, code, eventually, run
from test_user_code import PRELUDE, build_kernel


@pytest.fixture(scope="module")
def up():
    with byway_up() as cluster:
        yield cluster


def test_pytest_is_a_launcher_too(up, tmp_path):
    test = "import jax\ndef test_devices(): assert jax.device_count() == 4"
    (tmp_path / "test_devices.py").write_text(test)
    command = up.command(["-m", "pytest", "-q"])
    done = run(command, cwd=tmp_path, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    assert "1 passed" in done.stdout


def test_connect_works_again_after_the_cluster_was_restarted():
    script = """
        import byway, jax, jax.numpy as jnp
        for _ in range(2):
            byway.connect(input())
            x = jnp.arange(jax.device_count()).sum()
            jax.debug.callback(lambda x: print(x, flush=True), x, ordered=True)
    """
    with background([sys.executable, *code(script)]) as client:
        with byway_up(workers=1, devices=2) as up:
            print(up.target, file=client.stdin, flush=True)
            assert client.stdout.readline() == "1\n"
        port = f"--port={up.target.rpartition(':')[2]}"
        with background([BYWAY, "up", port, "--devices-per-worker=3"]) as again:
            again.stdout.readline()
            assert client.communicate(f"{up.target}\n")[0] == "3\n"
            assert client.returncode == 0


def test_a_clusters_own_imports_reach_its_replacements(tmp_path):
    build_kernel(tmp_path)
    script = """
        import time
        print(triple()(x))
        victim = byway.status()["workers"][1]["pid"]
        os.kill(victim, 9)
        while (worker := byway.status()["workers"][1])["pid"] == victim or worker["state"] != "up":
            time.sleep(0.05)
        print(triple()(jax.device_put(np.ones(4, np.float32), x.sharding)))
    """
    start = "import byway; byway.start(workers=2, worker_import=['kernels'])"
    done = run([sys.executable, "-c", start + PRELUDE + textwrap.dedent(script)], cwd=tmp_path)
    assert done.stdout == "[0. 3. 6. 9.]\n[3. 3. 3. 3.]\n"
    done = run([BYWAY, "up", "--port=0", "--worker-import=absent"], check=False)
    assert done.returncode == 1
    assert "worker 0" in done.stderr and "No module named 'absent'" in done.stderr


def test_ctrl_c_ends_the_wait_for_workers_to_join():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    script = f"""
        import byway, jax
        input()
        try:
            byway.connect(":{port}")
        except KeyboardInterrupt:
            print(jax.device_count())
    """

    def sockets(process):
        connections = psutil.Process(process.pid).net_connections()
        return [c for c in connections if port in (c.laddr.port, c.raddr and c.raddr.port)]

    with (
        background([BYWAY, "controller", f"--listen=:{port}"]) as controller,
        background([sys.executable, *code(script)]) as client,
    ):
        eventually(lambda: sockets(controller))
        print(file=client.stdin, flush=True)
        # gRPC has threads only once JAX is connecting.
        eventually(lambda: psutil.Process(client.pid).num_threads() > 5 and sockets(client), 120)
        client.send_signal(signal.SIGINT)
        assert client.communicate(timeout=60)[0] == "1\n"


def test_grains_own_processes_find_the_scripts_modules_and_resume(up, tmp_path):
    (tmp_path / "reading.py").write_text("def double(number):\n    return 2 * number\n")
    script = """
        import grain, json, reading
        from byway.data import WorkerIterator

        def dataset(index, count):
            numbers = grain.MapDataset.range(16)[index::count].map(reading.double).to_iter_dataset()
            return numbers.batch(2).mp_prefetch(grain.MultiprocessingOptions(num_workers=1))

        def data_loader(index, count):
            shard = grain.sharding.ShardOptions(index, count)
            sampler = grain.samplers.IndexSampler(16, shard, num_epochs=1)
            batch = [grain.transforms.Batch(2)]
            return grain.DataLoader(data_source=range(0, 32, 2), sampler=sampler, operations=batch)

        unfinished = WorkerIterator(data_loader, x.sharding)
        next(unfinished)
        for make in (dataset, data_loader):
            with WorkerIterator(make, x.sharding) as batches:
                seen = next(batches).tolist()
                state = json.dumps(batches.get_state())
                next(batches)
                batches.set_state(json.loads(state))
                print(sorted(seen + np.concatenate(list(batches)).tolist()))
    """
    done = up.run(["-c", PRELUDE + textwrap.dedent(script)], cwd=tmp_path, timeout=280)
    assert done.stdout == f"{list(range(0, 32, 2))}\n" * 2
    assert "Exception ignored" not in done.stderr


def test_two_clients_each_have_their_own_module_of_one_name(up, tmp_path):
    script = """
        for _ in sys.stdin:
            print(remotely(lambda x: x * 0 + __import__("config").RATE)[0], flush=True)
    """
    command = up.command(["-c", PRELUDE + textwrap.dedent(script)])
    for rate in "12":
        (tmp_path / rate).mkdir()
        (tmp_path / rate / "config.py").write_text(f"RATE = {rate}")
    with background(command, cwd=tmp_path / "1") as a, background(command, cwd=tmp_path / "2") as b:
        for client, rate in [(a, 1), (b, 2)] * 2:
            print(file=client.stdin, flush=True)
            assert float(client.stdout.readline()) == rate
