"""byway on a real Ray of two nodes, both on loopback. `make test-schedulers` runs it."""

import os
import signal
import subprocess
import sys
import tempfile

import byway
import jax
import psutil
import pytest
import ray
from harness import BYWAY, ROOT, byway_run, byway_up, code, eventually, is_gone, pids, run
from plugins import simulated_gpus
from ray._private.node import Node
from ray.cluster_utils import Cluster

from benchmarks import isolation

pytestmark = pytest.mark.timeout(900)

NODE = {"node_ip_address": "127.0.0.1", "object_store_memory": 100 << 20}


@pytest.fixture(scope="module")
def nodes():
    isolation.require()
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as home:
        # That server asks cloud metadata addresses, even with the dashboard off.
        patch.setattr(Node, "start_api_server", lambda *args, **options: None)
        for name in ("HOME", "RAY_TMPDIR"):
            patch.setenv(name, home)
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        # By default Ray's actors, and so the workers, yield to everything else on the machine.
        patch.setenv("RAY_worker_niceness", "0")
        cluster = Cluster()
        try:
            cluster.add_node(num_cpus=2, num_gpus=4, include_dashboard=False, **NODE)
            ray.init(cluster.address, _node_ip_address="127.0.0.1")
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()


@pytest.fixture(autouse=True)
def everything_is_given_back(nodes):
    yield
    eventually(lambda: ray.available_resources().get("CPU") == 2, 60)


def replacement(up, old):
    def new():
        worker = up.status()["workers"][old["id"]]
        return worker["pid"] != old["pid"] and worker["state"] == "up" and worker

    return eventually(new, 180)


def test_the_demo_notices_nothing_when_a_worker_and_then_an_actor_is_killed(tmp_path):
    demo = [ROOT / "examples/train_lm.py", "--steps=120"]
    saving = ["--save-every=10", f"--checkpoint={tmp_path}/saved"]
    with byway_up(flags=["--ray", "--recovery-timeout=300"]) as up:
        workers = up.status()["workers"]
        actor = psutil.Process(workers[1]["pid"]).parent()
        assert actor.cmdline()[0].startswith("ray::Supervisor")
        command = up.command([*demo, *saving, f"--losses={tmp_path}/losses.json"])
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as script:
            eventually(lambda: any(tmp_path.glob("saved/*0")), 300)
            os.kill(workers[0]["pid"], signal.SIGKILL)
            eventually(lambda: up.status()["clients"][0]["recovery"]["recoveries"], 300)
            actor.kill()
            output = script.communicate()[0]
        assert script.returncode == 0 and is_gone(workers[1]["pid"])
        assert [worker["incarnation"] for worker in up.status()["workers"]] == [2, 2]
        undisturbed = up.run([*demo, f"--losses={tmp_path}/undisturbed.json"], timeout=600)
        assert output == undisturbed.stdout
        assert (tmp_path / "losses.json").read_text() == (tmp_path / "undisturbed.json").read_text()
        everyone = pids(up.status())
        up.process.terminate()
        assert up.process.wait() == 0
    eventually(lambda: all(map(is_gone, everyone)))


def test_elastic_training_outlives_a_worker_in_one_run():
    flags = ["--ray", "--ray-resource=CPU=0.5", "--slices=3"]
    done = byway_run([ROOT / "examples/elastic.py", "--kill-at=25"], 3, 1, flags=flags)
    counts = [line.split()[4] for line in done.stdout.splitlines() if "training on" in line]
    assert counts[0] == counts[-1] == "3" and len(counts) > 1


def test_a_frozen_worker_is_ended_and_a_lost_nodes_worker_moves(nodes):
    spare = nodes.add_node(num_cpus=1, resources={"spare": 1}, **NODE)
    flags = ["--ray", "--ray-resource=spare=1", "--heartbeat-timeout=5"]
    with byway_up(workers=1, devices=1, flags=flags) as up:
        (worker,) = up.status()["workers"]
        os.kill(worker["pid"], signal.SIGSTOP)
        worker = replacement(up, worker)
        nodes.remove_node(spare, allow_graceful=False)
        spare = nodes.add_node(num_cpus=1, resources={"spare": 1}, **NODE)
        replacement(up, worker)
        assert up.run(code("import jax; print(jax.numpy.arange(3).sum())")).stdout == "3\n"
    nodes.remove_node(spare)


@pytest.mark.parametrize(
    ("flags", "faults", "outcome"),
    [
        ([], ["SIGTERM"], "0 lost, 1 drained"),
        (["--spares=1"], ["SIGKILL@parent", "SIGTERM", "SIGKILL"], "2 lost, 1 drained"),
    ],
)
def test_a_worker_is_moved_and_a_spare_takes_its_slot(flags, faults, outcome):
    script, variables = ROOT / "tests/support/replacements.py", {"SPARES": "1"} if flags else {}
    flags = ["--ray", "--ray-resource=CPU=0.5", *flags]
    done = byway_run([script, *faults], 2, 1, timeout=600, flags=flags, env=variables)
    assert done.stdout == f"{outcome}\n"


def test_the_workers_of_a_node_have_consecutive_slots(nodes):
    spare = nodes.add_node(num_cpus=2, **NODE)
    flags = ["--ray", "--ray-strategy=SPREAD"]
    with byway_up(workers=4, devices=1, flags=flags) as up:
        actors = [psutil.Process(worker["pid"]).parent() for worker in up.status()["workers"]]
        raylets = [actor.ppid() for actor in actors]
        assert raylets[0] == raylets[1] != raylets[2] == raylets[3]
    nodes.remove_node(spare)


def test_workers_get_the_gpus_that_ray_assigns(tmp_path):
    with byway.start(2, 2, platform="cuda", ray=True, worker_env=simulated_gpus(tmp_path)):
        assert [device.platform for device in jax.devices()] == ["gpu"] * 4
        processes = [psutil.Process(worker["pid"]) for worker in byway.status()["workers"]]
        masks = [process.environ()["CUDA_VISIBLE_DEVICES"].split(",") for process in processes]
        assert sorted(masks[0] + masks[1]) == ["0", "1", "2", "3"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--ray", "--workers=3", "--start-timeout=25"], "waiting for Ray to place 3 x {'CPU': 1"),
        (["--ray", "--platform=abacus"], "--platform abacus is none of"),
        (["--ray", "--controller-host=127.0.0.1", "--ray-resource=bundle=1"], "cannot place"),
        (["--ray=local"], "HOST:PORT of a running Ray head"),
    ],
)
def test_a_cluster_that_cannot_form_says_why(flags, message):
    script = [sys.executable, *code("import jax; print(jax.devices())")]
    done = run([BYWAY, "run", *flags, "--", *script], check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert message in done.stderr
