"""Slurm's variables and the Kubernetes manifest. `make test-schedulers` runs Ray and Slurm."""

import contextlib
import copy
import os
import signal
import subprocess
import sys

import kubernetes_validate
import pytest
import yaml
from byway._schedulers import slurm
from byway._schedulers.plan import SchedulerError
from harness import BYWAY, ROOT, background, code, run

MANIFEST = list(yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text()))


def task(number, count):
    values = {"PROCID": number, "LOCALID": number, "NODEID": 0, "JOB_ID": 7, "STEP_ID": 0}
    values |= {"STEP_NUM_TASKS": count, "STEP_TASKS_PER_NODE": count}
    return {f"SLURM_{name}": str(value) for name, value in values.items()}


@contextlib.contextmanager
def srun(folder, count, *args):
    command = [BYWAY, "run", f"--slurm={folder}", "--controller-host=127.0.0.1", *args]
    with contextlib.ExitStack() as stack:
        tasks = (background(command, task(n, count), stderr=subprocess.PIPE) for n in range(count))
        yield list(map(stack.enter_context, tasks))


def test_each_task_is_a_worker_that_is_replaced_and_only_the_first_runs_the_script(tmp_path):
    script = """
        import os, time
        import byway, jax, numpy as np
        rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "x"), jax.P("x"))
        victim = byway.status()["workers"][1]["pid"]
        os.kill(victim, 9)
        while (last := byway.status()["workers"][1])["pid"] == victim or last["state"] != "up":
            time.sleep(0.05)
        print(jax.device_count(), jax.device_put(np.arange(4), rows).sum())
    """
    with srun(tmp_path, 2, "--devices-per-worker=2", "--", sys.executable, *code(script)) as tasks:
        outputs = [process.communicate() for process in tasks]
        assert [output for output, _ in outputs] == ["4 6\n", ""], outputs
        assert [process.returncode for process in tasks] == [0, 0]
    assert list(tmp_path.iterdir()) == []


def test_a_worker_that_cannot_start_ends_the_job_with_its_cause(tmp_path):
    with srun(tmp_path, 2, "--platform=abacus", "--", "sleep", "600") as (first, second):
        assert "--platform abacus is none of" in first.communicate()[1]
        assert first.returncode == 1
        second.wait()


@pytest.mark.parametrize(
    ("args", "variables", "message"),
    [
        ("run --slurm true", {}, "--slurm is for the tasks of srun"),
        ("run --slurm --workers=3 true", task(0, 2), "--workers is 3, but srun has 2 tasks"),
        ("run --slurm --spares=2 true", task(0, 2), "--spares is 2, but srun has only 2 tasks"),
        ("run --slurm --ray true", {}, "cannot be used with"),
        ("run --ray --ray-resource=CPU true", {}, "expected NAME=AMOUNT"),
        ("run --ray --connect=:1 true", {}, "cannot be used with"),
    ],
)
def test_bad_flags_name_the_cause(args, variables, message):
    done = run([BYWAY, *args.split()], env=variables, check=False)
    assert done.returncode in (1, 2) and message in done.stderr


def test_a_first_task_with_one_cpu_says_so(tmp_path):
    cpu, *others = os.sched_getaffinity(0)
    command = [BYWAY, "run", f"--slurm={tmp_path}", "--controller-host=127.0.0.1", "--"]
    command += [sys.executable, *code("import jax; jax.devices()")]
    done = run(["taskset", "--cpu-list", cpu, *command], env=task(0, 1))
    assert ("give srun --cpus-per-task" in done.stderr) == (os.cpu_count() > 1)
    assert not others or run(command, env=task(0, 1)).stderr == ""


@pytest.fixture
def share(monkeypatch, tmp_path):
    """The share of a node's second task, given the GPUs of each of its tasks."""

    def find(lists, gpus=1, variable="SLURM_STEP_GPUS"):
        layout = {"STEP_TASKS_PER_NODE": f"3(x2),{len(lists)}", "NODEID": "2", "LOCALID": "1"}
        for name, value in layout.items():
            monkeypatch.setenv(f"SLURM_{name}", value)
        # As under cgroups, where each task's GPUs are counted from 0.
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
        monkeypatch.setenv(variable, lists[1])
        for number, own in enumerate(lists):
            if number != 1 and own is not None:
                (tmp_path / f"2-{number}.gpus").write_text(own)
        return slurm.share(gpus, tmp_path)

    return find


@pytest.mark.parametrize("variable", ["SLURM_STEP_GPUS", "CUDA_VISIBLE_DEVICES"])
@pytest.mark.parametrize(
    ("lists", "gpus", "expected"),
    [
        (["0,1,2,3"] * 4, 1, (1, 4)),
        (["0,1"] * 2, 1, (1, 2)),
        (["0", "1", "2", "3"], 1, (0, 1)),
        (["0,1", "0,1", "2,3", "2,3"], 1, (1, 2)),
        (["0,1", "2,3", "0,1", "2,3"], 1, (0, 2)),
        (["0", "1", "2", "3"], 0, (1, 4)),
    ],
)
def test_a_task_finds_its_share_of_its_node(share, lists, gpus, expected, variable):
    assert share(lists, gpus, variable) == expected


@pytest.mark.parametrize(
    ("lists", "message"),
    [(["0,1", "1,2"], "GPUs 1,2 and 0,1, which overlap"), (["0", "1", None], "have not started")],
)
def test_a_task_that_cannot_find_its_share_says_why(share, lists, message):
    with pytest.raises(SchedulerError, match=message):
        share(lists)


def test_a_script_that_leaves_at_a_preemption_does_not_count_against_the_job():
    (job,) = (part["spec"] for part in MANIFEST if part["kind"] == "Job")
    (script,) = job["template"]["spec"]["containers"]
    left = {"containerName": script["name"], "operator": "In", "values": [128 + signal.SIGTERM]}
    assert {"action": "Ignore", "onExitCodes": left} in job["podFailurePolicy"]["rules"]


def test_the_manifest_has_a_spare_that_may_take_any_slot():
    job, workers = (part["spec"] for part in MANIFEST[-2:])
    assert (
        f"--workers={workers['replicas'] - 1}"
        in job["template"]["spec"]["initContainers"][0]["args"]
    )
    assert not any("--slot" in arg for arg in workers["template"]["spec"]["containers"][0]["args"])


def test_the_patch_for_gpus_fits_the_manifest_and_the_image_finds_the_driver(tmp_path):
    patch = yaml.safe_load((ROOT / "deploy/kubernetes-gpu.yaml").read_text())
    workers = copy.deepcopy(MANIFEST[-1])
    (old,), (new,) = (part["spec"]["template"]["spec"]["containers"] for part in (workers, patch))
    assert new["name"] == old["name"] and new["args"][:-1] == old["args"][:-1]
    assert new["resources"]["limits"].keys() == {"nvidia.com/gpu", *old["resources"]["limits"]}
    assert int(new["resources"]["limits"]["memory"].removesuffix("Gi")) >= 64
    old |= new
    kubernetes_validate.validate(workers, "1.33", strict=True)
    args = new["args"]
    done = run([BYWAY, *args], env={"BYWAY_CREDENTIALS": str(tmp_path / "none")}, check=False)
    assert done.returncode == 1 and str(tmp_path / "none") in done.stderr
    image = (ROOT / "deploy/Dockerfile").read_text().rpartition("\nFROM ")[2]
    assert "ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64" in image.splitlines()


def test_the_manifest_fits_the_schema_of_kubernetes():
    for resource in MANIFEST:
        kubernetes_validate.validate(resource, "1.33", strict=True)
    misspelt = copy.deepcopy(MANIFEST[-1])
    misspelt["spec"]["template"]["spec"]["containers"][0]["arg"] = []
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(misspelt, "1.33", strict=True)


def test_the_manifests_commands_get_as_far_as_their_credentials(tmp_path):
    pods = [part["spec"]["template"]["spec"] for part in MANIFEST if "template" in part["spec"]]
    containers = [c for pod in pods for c in (*pod.get("initContainers", ()), *pod["containers"])]
    assert len(containers) == 3
    for container in containers:
        args = container["args"]
        done = run([BYWAY, *args], env={"BYWAY_CREDENTIALS": str(tmp_path / "none")}, check=False)
        assert done.returncode == 1 and str(tmp_path / "none") in done.stderr
