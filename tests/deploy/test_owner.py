"""Only the user who started a cluster gets in."""

import json
import os
import subprocess
import sys

import doors
import pytest
from harness import BYWAY, ROOT, background, byway_up, code, eventually, run

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")


@pytest.fixture(scope="module")
def up():
    with byway_up(workers=1, stderr=subprocess.DEVNULL) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def tunnel(up):
    with background([BYWAY, "tunnel", up.target], stderr=subprocess.DEVNULL) as process:
        yield process.stdout.readline().split()[1]


@pytest.mark.parametrize(
    ("user", "answer", "page"), [(0, "in", 200), (doors.NOBODY, "PERMISSION_DENIED", 403)]
)
def test_each_listener_admits_its_owner_and_refuses_another_user(up, tunnel, user, answer, page):
    script = """
    controller, tunnel, peer = sys.argv[1:]
    answers = [doors.link(controller, "worker"), doors.link(peer, "peer")]
    pages = []
    for address in controller, tunnel:
        answers += [doors.link(address, role) for role in ("client", "grpc", "http")]
        answers += [doors.call(address, m) for m in ("GetVersion", "IfrtSession")]
        answers += [doors.call(address, method) for method in doors.HOST_BUFFERS]
        pages += [doors.get(address, path) for path in ("/", "/status.json")]
    monitoring = [doors.get(controller, path) for path in ("/healthz", "/readyz", "/metrics")]
    print(json.dumps([answers, pages, monitoring]))
    """
    peer = up.status()["workers"][0]["address"]
    answers = json.loads(run(**doors.as_user(user, script, up.target, tunnel, peer)).stdout)
    assert answers == [[answer] * 18, [page] * 4, [200] * 3]


def test_the_stock_client_of_another_user_is_told_why(up):
    script = """
        import os, sys
        from jax.extend.backend import ifrt_proxy
        options = ifrt_proxy.ClientConnectionOptions()
        options.connection_timeout_in_seconds = 1
        os.setuid(int(sys.argv[2]))
        ifrt_proxy.get_client(sys.argv[1], options)
    """
    env = {"IFRT_PROXY_USE_INSECURE_GRPC_CREDENTIALS": "true", "no_grpc_proxy": "127.0.0.1"}
    done = run([sys.executable, *code(script), up.target, doors.NOBODY], env=env, check=False)
    assert "PERMISSION_DENIED" in done.stderr and "only the user who started" in done.stderr


def test_the_rendezvous_store_answers_its_own_worker_alone(up):
    name = doors.store_of(up.status()["workers"][0]["pid"])
    for user in 0, doors.NOBODY:
        visit = doors.as_user(user, "    print(doors.store(sys.argv[1]))", name)
        assert run(**visit).stdout == "PERMISSION_DENIED\n"
    script = f"""
        import sys, jax
        from jax.experimental import colocated_python
        @colocated_python.colocated_python
        def ask(x):
            sys.path.append("{ROOT / "tests/support"}")
            import doors
            answer = doors.store("{name}")
            assert answer == "in", answer
            return x
        cpu = colocated_python.colocated_cpu_devices(jax.devices()[:1])[0]
        print(ask(jax.device_put(7, cpu)))
    """
    assert up.run(code(script)).stdout == "7\n"


def test_another_user_is_turned_away_at_gloos_ports_while_training_goes_on():
    script = """
        import jax, numpy as np
        rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "x"), jax.P("x"))
        step = jax.jit(lambda w, x: w - (w - x).mean() / 2)
        weight, batch = 8.0, jax.device_put(np.zeros(4, np.float32), rows)
        while input():
            weight = step(weight, batch)
            print(weight, flush=True)
    """
    with (
        byway_up(devices=1, stderr=subprocess.DEVNULL) as up,
        background(up.command(code(script))) as training,
    ):
        ports = [doors.gloo_of(worker) for worker in up.status()["workers"]]
        visit = doors.as_user(doors.NOBODY, "    print(*map(doors.gloo, sys.argv[1:]))", *ports)
        # The first visit comes before the workers have connected, when it could take their places.
        for weight in 4.0, 2.0:
            assert run(**visit).stdout == "out out\n"
            print("step", file=training.stdin, flush=True)
            assert training.stdout.readline() == f"{weight}\n"
        status = up.status()
        assert (status["failures"], status["errors"], status["controller"]["epoch"]) == ([], [], 0)
        refusal = f"refused a connection from uid {doors.NOBODY}"
        eventually(lambda: run([BYWAY, "logs", up.target]).stdout.count(refusal) == 2)


def test_a_worker_does_not_join_another_users_listener():
    script = """
    with socket.create_server(("127.0.0.1", 0)) as server:
        print(server.getsockname()[1], flush=True)
        connection, _ = server.accept()
        # The verdict that lets a link in.
        connection.sendall(struct.pack("<IQ3B", 3, 0, 0, 30, 0))
        input()
    """
    with background(**doors.as_user(doors.NOBODY, script)) as other:
        done = run([BYWAY, "worker", f"--join=:{int(other.stdout.readline())}"], check=False)
    assert done.returncode == 1
    assert f"what listens there belongs to another user (uid {doors.NOBODY})" in done.stderr
