"""A client, a controller and three workers, each on a host of its own, with TLS."""

import contextlib
import json
import os
import subprocess
import sys
import threading

import credentials
import numpy as np
import orbax.checkpoint as ocp
import profiles
import pytest
import spot_machines
from harness import BYWAY, ROOT, background, bytes_in_use, code, eventually, native_run, run
from network import Network

TRAINING = ROOT / "tests/support/hosts_training.py"
UNCHANGED_SCRIPT = ROOT / "scripts/chaos/training.py"
HEARTBEAT = "--heartbeat-timeout=4"

SETUP = """
    import jax, numpy as np
    devices = jax.devices()
    sharding = jax.NamedSharding(jax.make_mesh((len(devices),), ("d",)), jax.P("d"))
    def total():
        return int(jax.device_put(np.arange(12), sharding).sum())
    def moved():
        there = jax.device_put(np.arange(12), devices[-1])
        return int(jax.device_put(there, devices[0]).sum())
"""
BOTH = SETUP + "    print(total(), moved())"


class Site:
    """The network, and byway's processes on it."""

    def __init__(self, network, files, stack):
        self.network, self.files, self._stack = network, files, stack
        self.laptop, self.head, *self.nodes = network.hosts
        self.env = {"BYWAY_CREDENTIALS": str(files.right)}

    def start(self, host, *args, **options):
        process = background(host.command(BYWAY, *args), self.env, **options)
        return self._stack.enter_context(process)

    def script(self, args, address=None, **options):
        connect = f"--connect={address or self.head.ip}"
        return self.start(self.laptop, "run", connect, "--", sys.executable, *args, **options)

    def status(self, address=None):
        done = self.laptop.run(BYWAY, "status", address or self.head.ip, "--json", env=self.env)
        return json.loads(done.stdout)

    def workers(self, field, address=None):
        return [worker[field] for worker in self.status(address)["workers"]]

    def form(self, *extra):
        """Workers of 1, 1 and 2 devices, which start before their controller."""
        for slot, (node, devices) in enumerate(zip(self.nodes, (1, 1, 2), strict=True)):
            flags = f"--join={self.head.ip}", f"--slot={slot}", f"--devices={devices}"
            self.start(node, "worker", *flags)
        flags = "--listen=0.0.0.0", "--workers=3", HEARTBEAT, *extra
        ready = self.start(self.head, "controller", *flags).stdout.readline()
        assert ready == "ready grpc://0.0.0.0:29000\n"


@pytest.fixture(scope="module")
def network():
    with contextlib.ExitStack() as stack:
        yield Network(stack, ["laptop", "head", "node0", "node1", "node2"])


@pytest.fixture
def site(network, tmp_path):
    with contextlib.ExitStack() as stack:
        yield Site(network, credentials.make(tmp_path), stack)


def say(process):
    print(file=process.stdin, flush=True)


@pytest.mark.parametrize(("team_size", "leader"), [(1, None), (3, 0)])
def test_training_saves_profiles_and_recovers_from_a_cut(site, tmp_path, team_size, leader):
    ours, theirs = tmp_path / "cluster", tmp_path / "native"
    expected = json.loads(native_run([TRAINING, theirs]).stdout)
    site.form(f"--team-size={team_size}", "--recovery=off")
    eventually(lambda: site.workers("leader") == [None, leader, leader])
    assert site.workers("host") == ["node0", "node1", "node2"]
    assert [a.split(":")[0] for a in site.workers("address")] == [n.ip for n in site.nodes]
    client = site.script([TRAINING, ours, "wait"])
    assert client.stdout.readline() == "saved\n"
    pids = site.workers("pid")
    assert sum(io["write"]["requested_bytes"] for io in site.workers("io")) == 2 * 32 * 256 * 4

    with site.network.cut(site.nodes[1]):
        say(client)
        error = json.loads(client.stdout.readline())
        assert "DATA_LOSS" in error and "worker 1 on node1" in error
        assert site.workers("state") == ["up", "lost", "up"]
    result = json.loads(client.stdout.readline())
    assert client.wait() == 0
    assert (site.workers("pid"), site.workers("incarnation")) == (pids, [1, 2, 1])

    assert expected["losses"][-1] < expected["losses"][0] / 2
    for name in "losses", "weights":
        np.testing.assert_allclose(result[name], expected[name], rtol=1e-5, atol=1e-6)
    for name in "in", "out":
        args = {key: ocp.RestoreArgs(restore_type=np.ndarray) for key in ("in", "out")}
        saved, native = (
            ocp.PyTreeCheckpointer().restore(folder / "checkpoint", restore_args=args)[name]
            for folder in (ours, theirs)
        )
        np.testing.assert_allclose(saved, native, rtol=1e-5, atol=1e-6)
    trace, native_trace = (profiles.only_run(folder / "trace") for folder in (ours, theirs))

    def kinds(run, process):
        return {event.name.split(".")[0] for event in profiles.operations(run, process)}

    native_kinds = kinds(native_trace, profiles.client_process(native_trace))
    assert "all-reduce" in native_kinds
    assert [kinds(trace, f"byway_worker_{n}") for n in range(3)] == [native_kinds] * 3


@pytest.mark.parametrize(("lost", "comes_back"), [(0, False), (1, True)])
def test_a_script_notices_nothing_when_all_workers_of_a_host_are_lost(
    site, tmp_path, lost, comes_back
):
    *used, spare = site.nodes
    slots = range(2 * lost, 2 * lost + 2)

    def join(node, slot):
        return site.start(node, "worker", f"--join={site.head.ip}", f"--slot={slot}")

    def recovery():
        return site.status()["clients"][0]["recovery"]

    workers = [join(used[slot // 2], slot) for slot in range(4)]
    control = "controller", "--listen=0.0.0.0", "--workers=4", HEARTBEAT
    assert site.start(site.head, *control).stdout.readline().startswith("ready")
    assert site.workers("failure_domain") == ["node0", "node0", "node1", "node1"]
    stop, lines = tmp_path / "stop", []
    client = site.script([UNCHANGED_SCRIPT, tmp_path / "disturbed", f"--stop-file={stop}"])
    reader = threading.Thread(target=lines.extend, args=[client.stdout], daemon=True)
    reader.start()

    # The log then no longer reaches back to the start, so the state must come from the mirrors.
    eventually(lambda: lines, 120)
    snapshots = recovery()["snapshots"]
    eventually(lambda: recovery()["snapshots"] >= snapshots + 2, 120)
    assert recovery()["protection"] == "domain"

    with site.network.cut(used[lost]):
        eventually(lambda: [site.workers("state")[slot] for slot in slots] == ["lost"] * 2)
        assert recovery()["is_recovering"]
        if not comes_back:
            for slot in slots:
                workers[slot].kill()
                join(spare, slot)
    eventually(lambda: recovery()["recoveries"] == 1, 120)
    assert site.workers("incarnation") == [1 + (slot in slots) for slot in range(4)]
    assert {site.workers("host")[slot] for slot in slots} == {
        (used[lost] if comes_back else spare).name
    }
    seen = len(lines)
    eventually(lambda: len(lines) > seen + 100, 120)
    stop.touch()
    assert client.wait() == 0
    reader.join()

    word, steps, _ = lines[-1].split()
    assert word == "final" and len(lines) == 3 * int(steps) + 1
    undisturbed = site.script([UNCHANGED_SCRIPT, tmp_path / "undisturbed", f"--steps={steps}"])
    assert sorted(lines) == sorted(undisturbed.stdout)


def test_a_suspended_script_resumes_on_other_hosts(site, tmp_path):
    def join(node):
        return site.start(node, "worker", f"--join={site.head.ip}")

    workers = [join(site.nodes[0]), join(site.nodes[0])]
    control = "controller", "--listen=0.0.0.0", "--workers=2", f"--snapshot-dir={tmp_path}"
    assert site.start(site.head, *control).stdout.readline().startswith("ready")
    errors = tmp_path / "errors"
    with errors.open("w") as stderr:
        client = site.script([*code(spot_machines.TRAINING), 3], stderr=stderr)
    script = spot_machines.Script(client, 3, errors)
    script.advance()
    spot_machines.preempt(*workers)
    assert spot_machines.shares(tmp_path)
    join(site.nodes[1]), join(site.nodes[2])
    script.finish()
    assert sorted(site.workers("host")) == ["node1", "node2"]


def test_each_listener_takes_the_token_from_everyone(site):
    site.form()
    script = """
        import json, sys, doors
        controller, peer = sys.argv[1:]
        certificate, right, wrong, monitoring = json.load(sys.stdin)
        links = [(controller, role) for role in ("client", "worker", "grpc", "http")]
        links.append((peer, "peer"))
        for trusted, token in [(None, None), *((certificate, t) for t in (None, wrong, right))]:
            print(*{doors.link(address, role, trusted, token) for address, role in links})
        methods = "GetVersion", "IfrtSession", *doors.HOST_BUFFERS
        print(*{doors.call(controller, method) for method in methods})
        for path in "/", "/status.json", "/metrics", "/healthz", "/readyz":
            tokens = ({"Authorization": f"Bearer {token}"} for token in (wrong, monitoring))
            secure = (doors.get(controller, path, certificate, **header) for header in tokens)
            print(path, doors.get(controller, path, Host=controller), *secure)
    """
    certificate, monitoring = (
        run([BYWAY, "credentials", what, site.files.right]).stdout.strip()
        for what in ("certificate", "monitoring-token")
    )
    tokens = map(credentials.token, (site.files.right, site.files.wrong_token))
    secrets = json.dumps([certificate, *tokens, monitoring])
    path = os.pathsep.join(
        filter(None, [str(ROOT / "tests/support"), os.environ.get("PYTHONPATH")])
    )
    peer = site.workers("address")[0]
    # A container's forwarded port looks like its own user on loopback, so that is not enough.
    for host, name, metrics in (site.laptop, site.head.ip, 401), (site.head, "localhost", 200):
        visit = sys.executable, *code(script), f"{name}:29000", peer
        assert host.run(*visit, input=secrets, env={"PYTHONPATH": path}).stdout.splitlines() == [
            *["UNAUTHENTICATED"] * 3,
            "in",
            "UNAUTHENTICATED",
            "/ 401 401 200",
            "/status.json 401 401 200",
            f"/metrics {metrics} 401 200",
            "/healthz 200 401 200",
            "/readyz 200 401 200",
        ]

    join = BYWAY, "worker", f"--join={site.head.ip}"
    for flags, env, cause in [
        ([], {}, "takes the cluster's credentials"),
        ([f"--credentials={site.files.wrong_token}"], {}, "the token is not this cluster's"),
        ([f"--credentials={site.files.other_cluster}"], {}, "its certificate is not trusted"),
        (["--devices=7"], site.env, "no slot is for a worker with 7 devices"),
        (["--slot=3"], site.env, "slot 3 is not one of the cluster's, 0 to 2"),
        ([f"--advertise={site.head.ip}"], site.env, "no address or interface of this machine"),
    ]:
        done = site.laptop.run(*join, *flags, env=env, check=False)
        (line,) = done.stderr.splitlines()
        assert done.returncode == 1 and cause in line
    with site.network.cut(site.laptop):
        done = site.laptop.run(BYWAY, "status", site.head.ip, env=site.env, check=False)
    assert done.stderr == f"byway: cannot connect to {site.head.ip}:29000: no answer in 10 s\n"
    assert site.script(code(BOTH)).stdout.read() == "66 66\n"
    assert site.workers("incarnation") == [1, 1, 1]


def test_gloo_admits_only_the_hosts_that_have_workers(site):
    site.form()
    worker, node = site.status()["workers"][0], site.nodes[0]
    path = {"PYTHONPATH": str(ROOT / "tests/support")}
    find = "import doors, json, sys; print(doors.gloo_of(json.load(sys.stdin)))"
    port = node.run(sys.executable, "-c", find, input=json.dumps(worker), env=path).stdout.strip()
    visit = sys.executable, "-c", "import doors, sys; print(doors.gloo(sys.argv[1]))", port
    for _ in range(2):
        for host in site.laptop, site.head:
            assert host.run(*visit, env=path).stdout == "out\n"
        assert site.script(code(BOTH)).stdout.read() == "66 66\n"
    assert site.status()["errors"] == []


def test_the_doctor_names_a_slow_link_and_the_workers_that_cannot_reach_each_other(site):
    site.form()
    doctor, node = (BYWAY, "doctor", site.head.ip), site.nodes[1]
    with site.network.cut(site.nodes[2], site.nodes[:2]):
        done = site.laptop.run(*doctor, env=site.env, check=False)
    assert done.returncode == 1 and "--advertise" in done.stdout
    assert "FAIL  reach: workers 0-1 cannot reach worker 2\n" in done.stdout
    node.run("sh", "-c", "tc qdisc add dev eth0 root tbf rate 80mbit burst 64k latency 50ms")
    try:
        lines = site.laptop.run(*doctor, env=site.env).stdout.splitlines()
    finally:
        node.run("tc", "qdisc", "delete", "dev", "eth0", "root")
    (speed,) = (line for line in lines if line.startswith("warn  speed"))
    assert speed.endswith("(worker 1 to 2)")
    assert "ok    collectives: a sum over all devices is right" in lines


def test_ipv6_a_worker_beside_the_controller_and_an_advertised_address(site):
    head, (first, second, _) = site.head, site.nodes
    control = "controller", "--listen=::", "--workers=3", HEARTBEAT
    controller = site.start(head, *control, stderr=subprocess.PIPE)
    site.start(head, "worker", "--join=localhost", "--slot=0")
    site.start(first, "worker", f"--join=grpc://[{head.ipv6}]:29000", "--slot=1")
    assert any("1 of 3 missing: worker 2" in line for line in controller.stderr)
    join = "worker", f"--join={head.ip}"
    refused = second.run(BYWAY, *join, env=site.env, check=False)
    assert "cannot mix IPv4 and IPv6" in refused.stderr
    site.start(second, *join, f"--advertise={second.ipv6}")
    assert controller.stdout.readline() == "ready grpc://[::]:29000\n"
    listening = [address.rpartition(":")[0] for address in site.workers("address", head.ipv6)]
    assert listening == [f"[{host.ipv6}]" for host in (head, first, second)]
    assert site.script(code(BOTH), head.ipv6).stdout.read() == "66 66\n"


def test_workers_notice_a_controller_whose_machine_has_vanished(site):
    controller = site.start(site.head, "controller", "--listen=0.0.0.0", HEARTBEAT)
    join = "worker", f"--join={site.head.ip}", "--advertise=eth0"
    worker = site.start(site.nodes[0], *join, stderr=subprocess.PIPE)
    assert controller.stdout.readline().startswith("ready")
    with site.network.cut(site.head):
        controller.kill()
        assert any("starting afresh" in line for line in worker.stderr)
    assert site.start(site.head, "controller", "--listen=0.0.0.0").stdout.readline()
    assert site.workers("pid") == [worker.pid]


def test_a_successor_waits_until_a_vanished_worker_is_missed(site):
    old, new = site.nodes[:2]
    control = "controller", "--listen=0.0.0.0", "--heartbeat-timeout=30"
    controller = site.start(site.head, *control)
    site.start(old, "worker", f"--join={site.head.ip}")
    assert controller.stdout.readline().startswith("ready")
    with site.network.cut(old):
        successor = site.start(new, "worker", f"--join={site.head.ip}")
        eventually(lambda: successor.poll() or site.workers("host") == [new.name], 120)
        assert successor.poll() is None
        assert site.script(code(BOTH)).stdout.read() == "66 66\n"
    assert site.workers("pid") == [successor.pid]


def test_a_client_that_is_cut_off_gets_an_error_and_its_arrays_are_freed(site):
    up = site.start(site.head, "up", "--listen=0.0.0.0", "--workers=2", HEARTBEAT)
    assert up.stdout.readline().startswith("ready")
    script = SETUP + "    kept = jax.device_put(np.ones(1000), sharding).block_until_ready()\n"
    script += "    print(total(), moved(), flush=True); input(); total()"
    client = site.script(code(script), stderr=subprocess.PIPE)
    assert client.stdout.readline() == "66 66\n"

    def status():
        return json.loads(site.head.run(BYWAY, "status", "--json", env=site.env).stdout)

    assert bytes_in_use(status()) > 0
    with site.network.cut(site.laptop):
        errors = client.communicate("\n")[1]
        assert "lost the controller" in errors and "UNAVAILABLE" in errors
        eventually(lambda: not (now := status())["clients"] and bytes_in_use(now) == 0, 120)


def test_workers_that_lose_each_other_but_not_the_controller_give_errors(site):
    # Gloo connects for as long as TCP does, which by default is two minutes.
    for node in site.nodes:
        node.run("sh", "-c", "echo 2 > /proc/sys/net/ipv4/tcp_syn_retries")
    site.form()
    script = """
    print(total(), moved(), flush=True)
    input()
    for attempt in total, moved, total:
        try:
            attempt()
        except jax.errors.JaxRuntimeError as error:
            print(repr(str(error)), flush=True)
    input()
    print(total(), moved())
    """
    client = site.script(code(SETUP + script))
    assert client.stdout.readline() == "66 66\n"
    with site.network.cut(site.nodes[2], site.nodes[:2]):
        say(client)
        assert "failed on worker" in client.stdout.readline()
        assert "cannot fetch from worker 2" in client.stdout.readline()
        assert "failed on worker" in client.stdout.readline()
    say(client)
    assert client.stdout.readline() == "66 66\n"
    assert site.workers("incarnation") == [1, 1, 1]
