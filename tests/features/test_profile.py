"""`jax.profiler` and `byway profile` on a real cluster."""

import os
import signal
import subprocess
import sys
import time

import byway
import harness
import jax
import numpy as np
import profiles
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from profiles import WORKERS

pytestmark = pytest.mark.filterwarnings("ignore:builtin type .* has no __module__")

EVERYONE = ["byway_controller", *WORKERS]


@jax.jit
def gram(x):
    return x.T @ x


@pytest.fixture
def step(mesh):
    x = jax.device_put(np.ones((64, 32), np.float32), NamedSharding(mesh, P(("w", "d"))))
    return lambda: gram(x).block_until_ready()


def assert_traces(step, log_dir):
    with jax.profiler.trace(log_dir):
        step()
    assert all(profiles.operations(profiles.only_run(log_dir), worker) for worker in WORKERS)


def is_tracing(address):
    return byway.status(address)["controller"]["trace"] is not None


def test_a_script_traces_twice_and_xprof_reads_both(tmp_path):
    script = """
        import os
        import jax, numpy as np
        from jax.profiler import ProfileOptions, start_trace, stop_trace, trace

        os.chdir("only the client is here")
        # The call that makes the backend.
        start_trace("plain run")
        rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("i",)), jax.P("i"))
        x = jax.device_put(np.ones((64, 32), np.float32), rows)
        gram = jax.jit(lambda x: x.T @ x)
        gram(x).block_until_ready()
        stop_trace()

        options = ProfileOptions()
        options.python_tracer_level = 0
        options.host_tracer_level = 3
        options.session_id = "named"
        options.advanced_configuration = {"someKey": "some text", "count": 7, "flag": True}
        with trace("with options", profiler_options=options):
            gram(x).block_until_ready()
    """
    home = tmp_path / "only the client is here"
    home.mkdir()
    harness.byway_run(harness.code(script), devices=1, cwd=tmp_path)

    plain, named = profiles.only_run(home / "plain run"), profiles.only_run(home / "with options")
    assert named.name == "named"
    for run in plain, named:
        assert profiles.cluster_processes(run) == EVERYONE
        everyone = [profiles.client_process(run), *EVERYONE]
        view = profiles.convert(run, everyone, "trace_viewer@")["traceEvents"]
        titles = {e["args"]["name"] for e in view if e.get("name") == "process_name"}
        assert all(any(process in title for title in titles) for process in everyone), titles
        for worker in WORKERS:
            names = {event.name for event in profiles.operations(run, worker)}
            assert any("all-reduce" in name for name in names), names
            view = profiles.convert(run, [worker], "trace_viewer")["traceEvents"]
            assert names | {"jit__lambda"} <= {event.get("name") for event in view}
        table = profiles.convert(run, WORKERS, "framework_op_stats")[0]
        rows = [[cell["v"] for cell in row["c"]] for row in table["rows"]]
        ((count, micros),) = (row[4:6] for row in rows if row[3] == "jit__lambda/all-reduce")
        assert count == len(WORKERS) and micros > 0
    for worker in WORKERS:
        assert any(event.name.startswith("$") for event in profiles.events(plain, worker))
        assert not any(event.name.startswith("$") for event in profiles.events(named, worker))
        options = profiles.environment(named, worker)["profile_options"]
        assert "someKey" in options and "some text" in options


def test_our_own_work_is_on_the_timeline(cluster, tmp_path):
    def unseen(x):
        return x * 3

    first, *_, last = jax.devices()
    with jax.profiler.trace(tmp_path):
        x = jax.jit(unseen)(jax.device_put(np.ones(1000, np.float32), first))
        np.asarray(jax.device_put(x, last))
    run = profiles.only_run(tmp_path)
    controller, source, target = (
        {(e.line, e.name): e for e in profiles.events(run, process)} for process in EVERYONE
    )
    launches = []
    for spans in controller, source:
        compiled = spans["byway compile", "compile jit_unseen"]
        queued, launched = spans["byway queue", "jit_unseen"], spans["byway launch", "jit_unseen"]
        assert compiled.end <= queued.start <= launched.start
        launches.append(launched.stats["op"])
    assert launches[0] == launches[1]
    assert source["byway transfer", "upload"].stats["output_bytes"] == 4000
    assert target["byway transfer", "transfer"].stats["output_bytes"] == 4000
    assert target["byway peer", "from worker 0"].stats["bytes"] == 4000
    assert target["byway transfer", "download"].stats["input_bytes"] == 4000


def test_mistakes_are_named_and_the_next_trace_works(step, tmp_path):
    with pytest.raises(RuntimeError, match="No profile started"):
        jax.profiler.stop_trace()
    with jax.profiler.trace(tmp_path / "a"), pytest.raises(RuntimeError, match="already been"):
        jax.profiler.start_trace(tmp_path / "b")
    assert_traces(step, tmp_path / "c")


def test_a_trace_outlives_a_folder_that_cannot_be_written(step, tmp_path):
    (tmp_path / "file").touch()
    session = jax.profiler.start_trace(tmp_path / "file")
    step()
    with pytest.raises(RuntimeError, match="cannot write a profile to .*file: Not a directory"):
        jax.profiler.stop_trace()
    if jax.__version_info__ >= (0, 12):
        session.export_profile_data(tmp_path / "rescued")
    else:
        # This jax returns no session, and lets a stop that has failed be tried again.
        (tmp_path / "file").unlink()
        jax.profiler.stop_trace()
        (tmp_path / "file").rename(tmp_path / "rescued")
    assert profiles.cluster_processes(profiles.only_run(tmp_path / "rescued")) == EVERYONE
    assert_traces(step, tmp_path / "next")


def test_quick_traces_do_not_overwrite_each_other(cluster, tmp_path):
    for _ in range(3):
        with jax.profiler.trace(tmp_path, create_perfetto_trace=True):
            pass
    assert len(list(tmp_path.glob("plugins/profile/*/byway_worker_0.xplane.pb"))) == 3
    assert list(tmp_path.glob("plugins/profile/*/perfetto_trace.json.gz"))


def test_a_trace_is_cut_at_its_duration(step, tmp_path):
    step()
    options = jax.profiler.ProfileOptions()
    options.duration_ms = 1
    with jax.profiler.trace(tmp_path, profiler_options=options):
        time.sleep(0.01)
        step()
    for process in EVERYONE:
        events = profiles.events(profiles.only_run(tmp_path), process)
        assert not [event for event in events if event.line.startswith("byway ")]


def test_byway_profile_traces_a_running_job(cluster, step, tmp_path):
    command = [harness.BYWAY, "profile", cluster.address, "--seconds=200", "--output=~/my traces"]
    env = {"HOME": str(tmp_path)}
    with harness.background(command, env, stderr=subprocess.PIPE) as process:
        assert "tracing" in process.stderr.readline()
        step()
        with pytest.raises(RuntimeError, match="already being traced"):
            jax.profiler.start_trace(tmp_path / "second")
        process.send_signal(signal.SIGINT)
        printed = process.stdout.read()
        assert process.wait() == 0
    run = profiles.only_run(tmp_path / "my traces")
    assert printed == f"{run}\n"
    assert all(profiles.operations(run, worker) for worker in WORKERS)

    harness.run([*command[:3], "--seconds=0.05", "--output=timed"], cwd=tmp_path)
    assert profiles.cluster_processes(profiles.only_run(tmp_path / "timed")) == EVERYONE
    refused = harness.run([*command[:4], "--output", run / "byway_worker_0.xplane.pb"], check=False)
    assert refused.returncode == 1 and "cannot write a profile" in refused.stderr


def test_a_client_that_dies_ends_its_trace(cluster, step, tmp_path):
    script = harness.code("import jax; jax.profiler.start_trace('x'); print(flush=True); input()")
    command = [harness.BYWAY, "run", "--connect", cluster.address, "--", sys.executable, *script]
    with harness.background(command, cwd=tmp_path) as client:
        client.stdout.readline()
        assert is_tracing(cluster.address)
    harness.eventually(lambda: not is_tracing(cluster.address))
    assert_traces(step, tmp_path)


def test_a_lost_worker_is_reported_and_the_others_are_written(cluster, step, tmp_path, caplog):
    with jax.profiler.trace(tmp_path):
        step()
        os.kill(cluster.status()["workers"][1]["pid"], signal.SIGKILL)
        harness.eventually(lambda: cluster.status()["failures"])
    run = profiles.only_run(tmp_path)
    assert profiles.cluster_processes(run) == EVERYONE[:2]
    assert profiles.operations(run, WORKERS[0])
    assert "the profile has no file of worker 1" in caplog.text and "lost" in caplog.text
    harness.eventually(lambda: cluster.status()["workers"][1]["state"] == "up")
    with jax.profiler.trace(tmp_path / "next"):
        pass
    assert profiles.cluster_processes(profiles.only_run(tmp_path / "next")) == EVERYONE
