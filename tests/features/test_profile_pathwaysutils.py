"""The requests of `pathwaysutils.profiling`."""

import json
import os
import signal
import socket
import sys

import harness
import jax
import numpy as np
import profiles
import pytest
from pathwaysutils import plugin_executable, profiling
from profiles import WORKERS

pytestmark = pytest.mark.filterwarnings("ignore:builtin type .* has no __module__")


@pytest.fixture(autouse=True)
def local_folders(cluster, monkeypatch):
    """It takes only `gs://` paths, which `test_profile_bucket.py` covers."""
    monkeypatch.setattr(profiling, "_validate_path", lambda path: None)


def work():
    for device in jax.devices():
        jax.jit(lambda x: x @ x)(jax.device_put(np.eye(8), device)).block_until_ready()


def program(**request):
    """A function that runs a request without `xprofTraceOptions`."""
    executable = plugin_executable.PluginExecutable(json.dumps({"profileRequest": request}))
    return lambda: executable.call()[1].result()


def test_the_default_is_one_worker(tmp_path):
    with profiling.trace(tmp_path):
        work()
    run = profiles.only_run(tmp_path)
    assert profiles.cluster_processes(run) == ["byway_controller", WORKERS[0]]
    assert profiles.operations(run, WORKERS[0])
    processes = [profiles.client_process(run), WORKERS[0]]
    assert len({profiles.environment(run, p)["profile_start_time"] for p in processes}) == 1


def test_a_request_with_every_field(tmp_path):
    options = jax.profiler.ProfileOptions()
    options.session_id, options.duration_ms, options.host_tracer_level = "mine", 200_000, 3
    options.advanced_configuration = {"camelCase": 1, "b": True, "c": "some text"}
    with profiling.trace(tmp_path, profiler_options=options, max_num_hosts=5):
        work()
    run = profiles.only_run(tmp_path)
    assert run.name == "mine"
    for worker in WORKERS:
        assert profiles.operations(run, worker)
        contents = (run / f"{worker}.xplane.pb").read_bytes()
        assert b"camelCase" in contents and b"some text" in contents


def test_a_request_without_options_has_no_results_and_runs_twice(tmp_path):
    run = program(traceLocation=str(tmp_path), devices={"deviceIds": [3]}, blockUntilStart=True)
    run()
    run()
    assert profiles.cluster_processes(profiles.only_run(tmp_path)) == [WORKERS[1]]
    with pytest.raises(jax.errors.JaxRuntimeError, match="trace has ended"):
        run()


def test_files_are_written_when_the_duration_runs_out(tmp_path):
    run = program(traceLocation=str(tmp_path), maxDurationSecs=0.05)
    run()
    harness.eventually(lambda: profiles.cluster_processes(profiles.only_run(tmp_path)) == WORKERS)
    run()


def test_a_dropped_program_ends_its_trace(cluster, tmp_path):
    run = program(traceLocation=str(tmp_path))
    run()
    assert cluster.status()["controller"]["trace"]
    del run
    harness.eventually(lambda: not cluster.status()["controller"]["trace"])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"maxNumHost": 2}, "unknown field `max_num_host`"),
        ({"xprofTraceOptions": {"hostTraceLevel": "high"}}, "malformed profileRequest"),
        ({"maxDurationSecs": -1}, "maxDurationSecs"),
        ({"devices": {"deviceIds": [99]}}, "99"),
        ({"traceLocation": os.devnull}, "cannot write a profile to /dev/null"),
        ({"traceLocation": "ftp://somewhere/x"}, "ftp"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(tmp_path, change, cause):
    with pytest.raises(jax.errors.JaxRuntimeError, match=cause):
        program(**{"traceLocation": str(tmp_path)} | change)()
    with profiling.trace(tmp_path):
        pass
    assert WORKERS[0] in profiles.cluster_processes(profiles.only_run(tmp_path))


def test_collect_profile(cluster, tmp_path):
    script = """
        import socket, sys, time
        import jax, pathwaysutils
        from pathwaysutils import profiling

        pathwaysutils.initialize()
        profiling._validate_path = lambda path: None
        port = int(sys.argv[1])
        jax.profiler.start_server(port)
        while socket.socket().connect_ex(("127.0.0.1", port)):
            time.sleep(0.02)
        assert profiling.collect_profile(port, 50, "127.0.0.1", sys.argv[2])
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [harness.BYWAY, "run", "--connect", cluster.address, "--", sys.executable]
    env = {"PATHWAYS_PROFILING_SERVER_HOST": "127.0.0.1", "no_proxy": "127.0.0.1"}
    harness.run([*command, *harness.code(script), port, tmp_path], env=env)
    run = profiles.only_run(tmp_path)
    assert profiles.cluster_processes(run) == ["byway_controller", WORKERS[0]]
    assert profiles.client_process(run)


def test_a_loss_fails_the_stop_after_the_other_files_are_written(cluster, tmp_path):
    profiling.start_trace(tmp_path, max_num_hosts=2)
    os.kill(cluster.status()["workers"][0]["pid"], signal.SIGKILL)
    harness.eventually(lambda: cluster.status()["failures"])
    with pytest.raises(jax.errors.JaxRuntimeError, match="no file of worker 0"):
        profiling.stop_trace()
    run = profiles.only_run(tmp_path)
    assert profiles.cluster_processes(run) == ["byway_controller", WORKERS[1]]
    harness.eventually(lambda: cluster.status()["workers"][0]["state"] == "up")


def test_jax_profiler_covers_every_worker_after_initialize(cluster, tmp_path):
    script = """
        import sys, jax, pathwaysutils
        pathwaysutils.initialize()
        jax.profiler.start_trace(sys.argv[1], max_num_hosts=1)
        jax.profiler.stop_trace()
        with jax.profiler.trace(sys.argv[2]):
            jax.numpy.ones(4).block_until_ready()
    """
    folders = [tmp_path / "started", tmp_path / "scoped"]
    command = [sys.executable, *harness.code(script), *folders]
    harness.run([harness.BYWAY, "run", "--connect", cluster.address, "--", *command])
    for folder in folders:
        processes = profiles.cluster_processes(profiles.only_run(folder))
        assert processes == ["byway_controller", *WORKERS]
