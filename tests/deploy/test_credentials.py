"""A cluster with credentials, on loopback. `tests/long/hosts.py` spreads one over a network."""

import base64
import contextlib
import json
import os
import resource
import socket
import stat
import sys
import threading
from pathlib import Path
from typing import NamedTuple

import byway
import credentials
import doors
import psutil
import pytest
from harness import BYWAY, background, eventually, pids, run
from profiles import WORKERS, cluster_processes, only_run

# More than a TLS record, a tunnel's buffer and a chunk, up, from worker to worker, and down.
ROUND_TRIP = """
import jax, numpy as np
data = np.arange(3 << 20, dtype=np.int32)
x = jax.device_put(data, jax.NamedSharding(jax.make_mesh((2,), ("w",)), jax.P("w")))
moved = jax.device_put(x, jax.devices()[1])
jax.debug.print("{} {}", x.max(), np.array_equal(moved, data))
"""
ROUND_TRIP_OUTPUT = f"{(3 << 20) - 1} True\n"

FEW_FILES = 256


class Secured(NamedTuple):
    address: str
    log: Path
    certificate: str

    def status(self):
        return byway.status(self.address)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return credentials.make(tmp_path_factory.mktemp("credentials"))


@pytest.fixture(scope="module")
def secured(files, tmp_path_factory):
    """Its processes log all that they can. It must come through every test unharmed."""
    log = tmp_path_factory.mktemp("secured") / "log"
    env = {"BYWAY_CREDENTIALS": str(files.right), "BYWAY_LOG": "byway=trace"}
    with contextlib.ExitStack() as stack:
        errors = stack.enter_context(log.open("a"))
        limited = ["prlimit", f"--nofile={FEW_FILES}"]
        command = [*limited, BYWAY, "controller", "--listen=:0", "--workers=2"]
        controller = stack.enter_context(background(command, env, stderr=errors))
        address = eventually(lambda: log.read_text().partition("waiting at ")[2]).split()[0]
        for _ in range(2):
            join = [BYWAY, "worker", f"--join={address}"]
            stack.enter_context(background(join, env, stderr=errors))
        assert controller.stdout.readline() == f"ready grpc://{address}\n"
        certificate = run([BYWAY, "credentials", "certificate", files.right]).stdout
        cluster = Secured(address, log, certificate)
        yield cluster
        assert [(w["state"], w["incarnation"]) for w in cluster.status()["workers"]] == [
            ("up", 1)
        ] * 2


def test_credentials_are_one_private_file_that_is_not_overwritten(tmp_path):
    home, file = {"HOME": str(tmp_path)}, tmp_path / "new folder" / "cluster"
    create = [BYWAY, "credentials", "create", "~/new folder/cluster"]
    done = run(create, env=home, umask=0)
    first = credentials.token(file)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (file, file.parent)] == [0o600, 0o700]
    assert first not in done.stdout + done.stderr
    assert "--force" in run(create, env=home, check=False).stderr
    assert credentials.token(file) == first
    run([*create, "--force"], env=home)
    assert credentials.token(file) != first and list(file.parent.iterdir()) == [file]


@pytest.mark.parametrize("mode", [0o644, 0o640, 0o604, 0o620])
def test_a_file_that_others_may_open_is_refused(tmp_path, mode):
    file = credentials.make(tmp_path).right
    file.chmod(mode)
    for command in ["credentials", "certificate", file], ["controller", f"--credentials={file}"]:
        done = run([BYWAY, *command], check=False)
        assert done.returncode == 1 and f"{mode:04o}): run `chmod 600 {file}`" in done.stderr
    with pytest.raises(byway.ClusterError, match="other users may open it"):
        byway.status("127.0.0.1:1", credentials=file)


@pytest.mark.skipif(os.geteuid() != 0, reason="a mount namespace takes root")
def test_a_file_on_a_read_only_mount_may_have_any_mode(tmp_path):
    file = credentials.make(tmp_path).right
    file.chmod(0o444)
    mount = 'mount --bind -o ro "$0" "$0" && exec "$@"'
    done = run(
        ["unshare", "-m", "sh", "-c", mount, file, BYWAY, "credentials", "certificate", file]
    )
    assert "BEGIN CERTIFICATE" in done.stdout and done.stderr == ""


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ("controller --listen 0.0.0.0:0", "byway credentials create"),
        ("up --listen [::]:0", "byway credentials create"),
        ("controller --credentials /no/such/file", "/no/such/file as credentials: No such file"),
        ("status --credentials /dev/zero", "it has no token"),
    ],
)
def test_missing_credentials_are_named(args, cause):
    done = run([BYWAY, *args.split()], check=False)
    assert done.returncode == 1 and cause in done.stderr


def test_a_script_runs_through_a_tunnel_that_ends_with_it(secured, files):
    script = ROUND_TRIP + "import byway, os, sys\nprint(os.environ['BYWAY_ADDRESS'])\n"
    script += "sys.exit(len(byway.status()['workers']) + 40)"
    flags = [f"--connect=grpc://{secured.address}", f"--credentials={files.right}"]
    done = run([BYWAY, "run", *flags, "--", sys.executable, "-c", script], check=False)
    result, tunnel = done.stdout.splitlines(keepends=True)
    assert (done.returncode, result, done.stderr) == (42, ROUND_TRIP_OUTPUT, "")
    with pytest.raises(ConnectionRefusedError):
        doors.connect(tunnel)


def test_connect_takes_credentials_and_a_private_cluster_ignores_them(secured, files):
    script = f"""
import byway, psutil
with byway.connect("{secured.address}") as cluster:
    (tunnel,) = psutil.Process().children()
    assert "tunnel" in tunnel.cmdline() and cluster.address == "{secured.address}"
    exec({ROUND_TRIP!r})
    assert len(byway.status()["clients"]) == len(cluster.status()["clients"]) > 0
    with byway.start(workers=1) as private:
        assert len(byway.status(private.address)["workers"]) == 1 and not tunnel.is_running()
"""
    done = run([sys.executable, "-c", script], env={"BYWAY_CREDENTIALS": str(files.right)})
    assert done.stdout == ROUND_TRIP_OUTPUT


def test_status_and_profile_take_credentials(secured, files, tmp_path):
    flags = [secured.address, f"--credentials={files.right}"]
    status = json.loads(run([BYWAY, "status", "--json", *flags]).stdout)
    assert pids(status) == pids(byway.status(secured.address, credentials=files.right))
    run([BYWAY, "profile", *flags, "--seconds=0.01", f"--output={tmp_path}"])
    assert cluster_processes(only_run(tmp_path)) == ["byway_controller", *WORKERS]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("wrong_token", "UNAUTHENTICATED: the token is not this cluster's"),
        ("other_cluster", "UNAUTHENTICATED: its certificate is not trusted"),
    ],
)
def test_wrong_credentials_give_one_message(secured, files, name, cause):
    file, address = getattr(files, name), secured.address
    for args in (
        ["status", address],
        ["profile", address, "--output=unused"],
        ["tunnel", address],
        ["run", f"--connect={address}", "true"],
        ["worker", f"--join={address}"],
    ):
        done = run([BYWAY, *args], env={"BYWAY_CREDENTIALS": str(file)}, check=False)
        (line,) = done.stderr.splitlines()
        assert done.returncode == 1 and line.startswith(f"byway: cannot connect to {address}: ")
        assert cause in line
    for call in byway.connect, byway.status:
        with pytest.raises(byway.ClusterError, match=cause):
            call(address, credentials=file)


def test_each_link_takes_the_right_token_alone(secured, files):
    monitoring = run([BYWAY, "credentials", "monitoring-token", files.right]).stdout.strip()
    tokens = credentials.token(files.right), credentials.token(files.wrong_token), monitoring
    listeners = [(secured.address, role) for role in ("client", "worker", "grpc", "http")]
    listeners += [(worker["address"], "peer") for worker in secured.status()["workers"]]
    for address, role in listeners:
        answers = [doors.link(address, role, secured.certificate, token) for token in tokens]
        assert answers == ["in", "UNAUTHENTICATED", "UNAUTHENTICATED"], role


def test_the_pages_take_a_token_over_https_only(secured, files):
    monitoring = run([BYWAY, "credentials", "monitoring-token", files.right]).stdout.strip()
    password = base64.b64encode(f"anyone:{monitoring}".encode()).decode()

    def get(path, authorization, certificate=secured.certificate):
        headers = {"Host": "head.invalid", "Authorization": authorization}
        return doors.get(secured.address, path, certificate, **headers)

    for path in "/", "/status.json", "/metrics":
        assert get(path, f"Bearer {monitoring}") == get(path, f"Basic {password}") == 200
        assert get(path, f"Bearer {credentials.token(files.wrong_token)}") == 401
        assert get(path, f"Bearer {monitoring}", certificate=None) == 401
        assert doors.get(secured.address, path, secured.certificate, Host="head.invalid") == 403


def test_another_version_of_byway_is_named(secured):
    reason = doors.verdict(secured.address, "worker", version="99.0.0")
    assert (
        reason == f"the cluster runs byway {byway.__version__}, which cannot talk to byway 99.0.0"
    )


def test_idle_connections_are_dropped_and_crowd_nobody_out(secured, files):
    assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 3 * FEW_FILES
    # Silence, and the beginnings of TLS and of a link.
    beginnings = [b"", b"\x16\x03\x01\x02\x00\x01", b"\0byway\r\n\x20"] * (FEW_FILES // 2)
    with contextlib.ExitStack() as stack:
        idle = [stack.enter_context(doors.connect(secured.address)) for _ in beginnings]
        for connection, beginning in zip(idle, beginnings, strict=True):
            with contextlib.suppress(ConnectionError):
                connection.sendall(beginning)
        status = byway.status(secured.address, credentials=files.right)
        assert psutil.Process(status["controller"]["pid"]).num_fds() < FEW_FILES // 2
        # The newest still waits, so it is not its timeout that has made room.
        idle[-1].setblocking(False)
        with pytest.raises(BlockingIOError):
            idle[-1].recv(1)
        idle[-1].settimeout(60)
        for connection in idle:
            with contextlib.suppress(ConnectionError):
                assert connection.recv(1) == b""


def test_the_token_goes_only_to_the_right_certificate(files):
    """A listener that says it has no TLS gets no token either."""
    heard = bytearray()

    def listen(server):
        for reply in b"\x15\x03\x03\x00\x02\x02\x70", b"HTTP/1.1 400 Bad Request\r\n\r\n":
            with server.accept()[0] as connection:
                heard.extend(connection.recv(1 << 16))
                connection.sendall(reply)

    with socket.create_server(("127.0.0.1", 0)) as server:
        listener = threading.Thread(target=listen, args=[server], daemon=True)
        listener.start()
        with pytest.raises(byway.ClusterError, match="the other end is not byway"):
            byway.status(f":{server.getsockname()[1]}", credentials=files.right)
        listener.join()
    assert b"\0byway" in heard and credentials.token(files.right).encode() not in heard


def test_the_token_is_in_no_command_line_log_or_status(secured, files):
    status = secured.status()
    processes = [psutil.Process(pid) for pid in pids(status)]
    shown = [secured.log.read_text(), json.dumps(status)]
    shown += [f"{process.cmdline()} {process.environ()}" for process in processes]
    assert "has joined" in shown[0]
    for file in files:
        assert not any(credentials.token(file) in text for text in shown)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_another_user_gets_in_with_the_token_and_not_without(secured, files):
    script = """
    controller, peer, certificate, token = *sys.argv[1:], input()
    for trusted, shown in (None, None), (certificate, None), (certificate, token):
        links = (controller, "client"), (controller, "worker"), (peer, "peer")
        print(*{doors.link(address, role, trusted, shown) for address, role in links})
    print(*{doors.call(controller, m) for m in ("GetVersion", "IfrtSession", *doors.HOST_BUFFERS)})
    print(doors.get(controller, "/status.json"), doors.get(controller, "/", certificate))
    """
    peer = secured.status()["workers"][0]["address"]
    visit = doors.as_user(doors.NOBODY, script, secured.address, peer, secured.certificate)
    answers = run(**visit, input=credentials.token(files.right)).stdout.split()
    assert answers == [*["UNAUTHENTICATED"] * 2, "in", "UNAUTHENTICATED", "401", "401"]
