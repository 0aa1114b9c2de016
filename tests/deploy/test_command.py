"""The `byway` command: what it starts, what it passes on, and what it leaves behind."""

import json
import os
import pty
import signal
import socket
import subprocess
import sys

import byway
import pytest
from harness import (
    BYWAY,
    background,
    bytes_in_use,
    byway_command,
    byway_run,
    byway_up,
    code,
    eventually,
    is_gone,
    pids,
    run,
)

SHARDED_SUM = """
import jax, numpy as np
mesh = jax.sharding.Mesh(np.array(jax.devices()), "x")
x = jax.device_put(np.arange(8.0), jax.NamedSharding(mesh, jax.P("x")))
print(jax.device_count(), jax.jit(lambda x: x.sum())(x), flush=True)
"""

# Prints the ids of all processes, then waits and says how it was stopped.
WAITER = """
import json, os, signal, sys, time
import byway, jax.numpy as jnp
def stop(number, _):
    time.sleep(0.3)  # A second delivery of the signal would arrive now.
    print(signal.Signals(number).name, jnp.arange(3).sum(), flush=True)
    sys.exit(7)
signal.signal(signal.SIGINT, stop)
signal.signal(signal.SIGTERM, stop)
jnp.arange(3).sum().block_until_ready()
status = byway.status()
cluster = [status["controller"]["pid"], *(worker["pid"] for worker in status["workers"])]
print(json.dumps([os.getpid(), *cluster]), flush=True)
time.sleep(600)
"""


@pytest.fixture(scope="module")
def up():
    with byway_up() as cluster:
        yield cluster


def test_a_script_runs_unchanged_and_quietly_behind_a_proxy():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{closed.getsockname()[1]}"
        done = byway_run(code(SHARDED_SUM), env={"http_proxy": proxy, "https_proxy": proxy})
    assert (done.stdout, done.stderr) == ("4 28.0\n", "")


@pytest.mark.skipif(os.geteuid() != 0, reason="a network namespace takes root")
def test_no_network_but_loopback_is_needed():
    # Sets the flags of `lo` to IFF_UP, without needing `ip`.
    bring_up = "import fcntl, os, socket, struct, sys; fcntl.ioctl(socket.socket(), 0x8914, "
    bring_up += "struct.pack('16sH22x', b'lo', 1)); os.execv(sys.argv[1], sys.argv[1:])"
    alone = ["unshare", "--net", sys.executable, "-c", bring_up]
    if run(["unshare", "--net", "true"], check=False).returncode:
        pytest.skip("this machine allows no network namespaces")
    assert run([*alone, *byway_command(code(SHARDED_SUM))]).stdout == "4 28.0\n"


def test_one_worker_is_a_cluster_too():
    assert byway_run(code(SHARDED_SUM), workers=1, devices=4).stdout == "4 28.0\n"


def test_arguments_stdin_and_the_exit_code_pass_through(tmp_path):
    (tmp_path / "byway.py").write_text("raise SystemExit('the wrong byway')")
    script = "import sys; print(sys.argv[1:], input()); sys.exit(3)"
    args = ["-c", script, "--workers", "a b"]
    done = byway_run(args, workers=1, check=False, input="typed\n", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (3, "['--workers', 'a b'] typed\n")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_reaches_the_script_while_the_cluster_lives_on(number):
    with background(byway_command(code(WAITER), workers=1, devices=1)) as process:
        _, *cluster = everyone = json.loads(process.stdout.readline())
        # A scheduler signals every process at once.
        for pid in (*cluster, process.pid):
            os.kill(pid, number)
        assert process.stdout.read() == f"{number.name} 3\n"
        assert process.wait() == 7
    assert all(map(is_gone, everyone))


def test_ctrl_c_in_a_terminal_reaches_the_script_once():
    keyboard, terminal = pty.openpty()
    take_terminal = "import fcntl, os, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY); "
    command = [sys.executable, "-c", take_terminal + "os.execv(sys.argv[1], sys.argv[1:])"]
    counting = WAITER.replace("def stop(number, _):", "def stop(number, _):\n    print('once')")
    command += byway_command(code(counting), workers=1, devices=1)
    options = {"stdin": terminal, "stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen(command, text=True, **options) as process:
        process.stdout.readline()
        os.write(keyboard, b"\x03")
        assert process.stdout.read() == "once\nSIGINT 3\n"
    os.close(keyboard)
    os.close(terminal)


def test_killing_byway_run_leaves_no_process_behind():
    launcher = ["sh", "-c", '"$@"; true', "sh", sys.executable, *code(WAITER)]
    with background([BYWAY, "run", "--workers=2", "--", *launcher]) as process:
        everyone = json.loads(process.stdout.readline())
        process.kill()
    eventually(lambda: all(map(is_gone, everyone)))


def test_the_script_gets_an_error_when_the_controller_dies():
    script = """
        import os, byway, jax.numpy as jnp
        x = jnp.ones(3).block_until_ready()
        status = byway.status()
        print(status["workers"][0]["pid"], flush=True)
        os.kill(status["controller"]["pid"], 9)
        print(x + 1)
    """
    done = byway_run(code(script), workers=1, check=False, timeout=60)
    assert done.returncode == 1
    assert "UNAVAILABLE" in done.stderr
    assert "the controller was killed by SIGKILL" in done.stderr
    eventually(lambda: is_gone(int(done.stdout)))


@pytest.mark.parametrize(
    ("args", "status", "cause"),
    [
        ("run", 2, "<COMMAND>"),
        ("run --wrokers 2 -- true", 2, "--wrokers"),
        ("run --workers 0 -- true", 2, "--workers"),
        ("run --workers 3 --slices 2 -- true", 1, "--slices 2 does not divide --workers 3"),
        ("run --memory-per-worker lots -- true", 2, "a size such as"),
        ("run --connect head:1 --workers 2 -- true", 2, "cannot be used with"),
        ("run -- no-such-command", 127, "cannot run no-such-command"),
        ("run --platform abacus -- sleep 600", 1, "--platform abacus is none of"),
        ("up --port 0 --worker-env XLA_FLAGS=--no_such_flag", 1, "no_such_flag"),
        ("status head:port", 2, "the port must be"),
    ],
)
def test_bad_input_is_named(args, status, cause):
    done = run([BYWAY, *args.split()], check=False)
    assert (done.returncode, done.stdout) == (status, "")
    assert cause in done.stderr


def test_an_unsupported_jaxlib_is_named(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import jax, jaxlib.version; jaxlib.version.__version__ = '0.9.0'"
    )
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    done = run([BYWAY, "up", "--port=0", f"--worker-env=PYTHONPATH={path}"], check=False)
    assert done.returncode == 1
    assert "this is jaxlib 0.9.0" in done.stderr


def test_a_port_in_use_and_an_absent_cluster_are_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = run([BYWAY, "up", f"--port={port}"], check=False)
    assert done.returncode == 1
    assert f"127.0.0.1:{port}: Address already in use" in done.stderr
    for args in (["status", f":{port}"], ["run", f"--connect=:{port}", "true"]):
        done = run([BYWAY, *args], check=False)
        assert done.returncode == 1
        assert f"cannot connect to 127.0.0.1:{port}" in done.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_up_stops_on_a_signal_and_takes_its_workers_along(number):
    with byway_up(workers=1, stderr=subprocess.PIPE) as up:
        everyone = pids(up.status())
        assert up.process.stderr.readline().startswith("byway: status page at http://")
        up.process.send_signal(number)
        assert (up.process.wait(), up.process.stderr.read()) == (0, "")
        assert all(map(is_gone, everyone))


def test_stock_jax_reaches_up_with_three_variables_and_without_the_client_package(up):
    variables = {
        "JAX_PLATFORMS": "proxy",
        "JAX_BACKEND_TARGET": up.target,
        "IFRT_PROXY_USE_INSECURE_GRPC_CREDENTIALS": "true",
    }
    hidden = "import sys; sys.modules['byway'] = None\n"
    assert run([sys.executable, "-c", hidden + SHARDED_SUM], env=variables).stdout == "4 28.0\n"


def test_status_has_the_promised_fields(up):
    status = json.loads(run([BYWAY, "status", up.target, "--json"]).stdout)
    assert status["controller"].keys() >= {"pid", "relayed_bytes"}
    assert isinstance(status["clients"], list)
    for number, worker in enumerate(status["workers"]):
        assert worker.keys() >= {"pid", "host", "slice", "bytes_in_use"}
        assert (worker["id"], worker["state"]) == (number, "up")
        for direction in ("read", "write"):
            assert worker["io"][direction].keys() >= {"requested_bytes", "raw_bytes", "seconds"}
    table = run([BYWAY, "status", up.target]).stdout
    assert all(str(worker["pid"]) in table for worker in status["workers"])


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_client_leaves_no_array_behind(up, is_killed):
    script = SHARDED_SUM + "for _ in range(500): x = x + x.sum() * 0\nprint(flush=True); input()"
    with background(up.command(code(script))) as client:
        client.stdout.readline()
        client.stdout.readline()
        eventually(lambda: bytes_in_use(up.status()) > 0)
        if is_killed:
            client.kill()
        else:
            client.communicate("\n")
    eventually(lambda: not (status := up.status())["clients"] and bytes_in_use(status) == 0)


def test_a_program_is_compiled_once_for_all_clients_and_restarts(tmp_path):
    def compiled(up):
        assert up.run(code(SHARDED_SUM)).stdout == "4 28.0\n"
        return up.status()["controller"]["programs"]["compiled"]

    variables = {"BYWAY_CACHE_DIR": str(tmp_path)}
    with byway_up(env=variables) as up:
        assert compiled(up) == compiled(up) == 1
    with byway_up(env=variables) as up:
        assert compiled(up) == 0


def test_jaxs_own_compilation_cache_stays_quiet(up, tmp_path):
    variables = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    assert up.run(code(SHARDED_SUM), env=variables).stderr == ""


def test_start_and_connect_switch_jax_to_a_cluster_and_back(up):
    script = f"""
        import byway, jax, jax.numpy as jnp
        def show():
            jax.debug.print("{{}}", jnp.ones(()) * jax.device_count(), ordered=True)
        show()
        with byway.start(workers=1, devices_per_worker=3):
            show()
            worker = byway.status()["workers"][0]["pid"]
        show()
        byway.connect("{up.target.removeprefix("grpc://")}")
        show()
        jax.effects_barrier()
        print(worker)
    """
    done = run([sys.executable, *code(script)])
    *counts, worker = done.stdout.split()
    assert (counts, done.stderr) == (["1.0", "3.0", "1.0", "4.0"], "")
    assert is_gone(int(worker))


def test_start_and_connect_name_what_went_wrong():
    with pytest.raises(byway.ClusterError, match="--slices 2 does not divide"):
        byway.start(workers=3, slices=2)
    with pytest.raises(ValueError, match="not an address"):
        byway.connect("ftp://head")


def test_workers_join_a_controller_in_any_order_with_any_number_of_devices():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    join = [BYWAY, "worker", f"--join={address}"]
    with (
        background([*join, "--devices=1"]),
        background([BYWAY, "controller", f"--listen={address}", "--workers=2"]) as controller,
        background([*join, "--devices=3"]),
    ):
        assert controller.stdout.readline() == f"ready grpc://{address}\n"
        extra = run([*join, "--devices=2"], check=False)
        assert "no slot is for a worker with 2 devices" in extra.stderr
        script = [BYWAY, "run", "--connect", address, sys.executable, *code(SHARDED_SUM)]
        assert run(script).stdout == "4 28.0\n"
