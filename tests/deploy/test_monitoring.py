"""`byway status`, the controller's HTTP pages, and its logs."""

import contextlib
import http.client
import json
import os
import signal
import subprocess

import byway
import harness
import jax
import numpy as np
import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families


@pytest.fixture(scope="module")
def cluster():
    with byway.start(workers=2, memory_per_worker="16MiB") as started:
        yield started


def get(address, path, method="GET", **headers):
    address = address.removeprefix("grpc://")
    with contextlib.closing(http.client.HTTPConnection(address, timeout=30)) as connection:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read().decode()


def metrics(address):
    status, text = get(address, "/metrics")
    families = list(text_string_to_metric_families(text))
    assert status == 200
    assert all(f.documentation and f.type in ("counter", "gauge") for f in families)
    samples = [sample for family in families for sample in family.samples]
    by_key = {(s.name, *s.labels.values()): s.value for s in samples}
    assert len(by_key) == len(samples)
    return by_key


def test_metrics_follow_the_work(cluster):
    before = metrics(cluster.address)
    x = jax.device_put(np.ones(1 << 18, np.float32), jax.devices()[-1])
    for _ in range(10):
        x = x + x
    x.block_until_ready()
    after = metrics(cluster.address)
    growth = {key: after[key] - before[key] for key in after}
    assert growth["byway_worker_finished_ops_total", "0"] == 0
    assert growth["byway_worker_finished_ops_total", "1"] == 11
    assert growth["byway_worker_busy_seconds_total", "1"] > 0
    assert growth["byway_relayed_bytes_total",] == x.nbytes
    assert after["byway_worker_memory_bytes", "1"] >= x.nbytes
    assert after["byway_worker_up", "1"] == after["byway_clients",] == 1
    assert after["byway_worker_io_raw_bytes_total", "1", "write"] == 0


def test_status_shows_workers_and_a_failed_program(cluster):
    def too_big():
        return jax.lax.iota(np.float32, 1 << 23)

    for _ in range(2):
        with pytest.raises(jax.errors.JaxRuntimeError):
            jax.jit(too_big)().block_until_ready()
    (error,) = json.loads(get(cluster.address, "/status.json")[1])["errors"]
    assert "too_big" in error["message"] and error["count"] == 2
    lines = harness.run([harness.BYWAY, "status", cluster.address]).stdout.splitlines()
    assert lines[2].split()[-5:] == ["MEMORY", "READ", "WRITTEN", "QUEUE", "RUNNING"]
    assert [line.split()[:2] for line in lines[3:5]] == [["0", "up"], ["1", "up"]]
    assert " ago: " in lines[-1] and "too_big" in lines[-1]


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:8080", 200),
        ("LOCALHOST", 200),
        ("[::1]:1", 200),
        ("elsewhere.invalid", 403),
        ("localhost.elsewhere.invalid", 403),
        ("127.0.0.1.elsewhere.invalid:29000", 403),
        ("", 403),
    ],
)
def test_only_our_own_host_is_served(cluster, host, status):
    for path in "/", "/status.json", "/metrics":
        assert get(cluster.address, path, Host=host)[0] == status


def test_other_requests_are_answered_in_http(cluster):
    assert get(cluster.address, "/", "HEAD") == (200, "")
    assert get(cluster.address, "/healthz?verbose")[0] == 200
    assert get(cluster.address, "/nothing")[0] == 404
    # These begin with the same letter as gRPC's preface.
    assert get(cluster.address, "/", "POST")[0] == get(cluster.address, "/", "PUT")[0] == 405


def test_health_and_logs_through_a_loss():
    env = {"BYWAY_LOG_FORMAT": "json"}
    with harness.byway_up(2, 1, ["--max-restarts=0"], env=env, stderr=subprocess.PIPE) as up:
        page = up.target.replace("grpc", "http")
        assert up.process.stderr.readline() == f"byway: status page at {page}/\n"
        assert get(up.target, "/readyz") == (200, "2 of 2 workers are up\n")
        os.kill(up.status()["workers"][1]["pid"], signal.SIGKILL)
        entry = json.loads(up.process.stderr.readline())
        assert entry["level"] == "WARN" and "worker 1" in entry["fields"]["message"]
        harness.eventually(lambda: get(up.target, "/readyz")[0] == 503)
        assert get(up.target, "/healthz") == (200, "1 of 2 workers are up\n")
        assert metrics(up.target)["byway_worker_up", "1"] == 0
