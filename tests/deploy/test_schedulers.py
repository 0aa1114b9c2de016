"""Slurm's variables and the Kubernetes manifest. `make test-schedulers` runs Ray and Slurm."""

import contextlib
import copy
import subprocess
import sys

import kubernetes_validate
import pytest
import yaml
from byway._schedulers import slurm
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
        ("run --slurm --ray true", {}, "cannot be used with"),
        ("run --ray --ray-resource=CPU true", {}, "expected NAME=AMOUNT"),
        ("run --ray --connect=:1 true", {}, "cannot be used with"),
    ],
)
def test_bad_flags_name_the_cause(args, variables, message):
    done = run([BYWAY, *args.split()], env=variables, check=False)
    assert done.returncode in (1, 2) and message in done.stderr


@pytest.mark.parametrize(
    ("variables", "gpus", "share"),
    [
        ({}, 1, (1, 4)),
        ({"SLURM_NODEID": "3"}, 1, (1, 2)),
        ({"SLURM_GPUS_PER_TASK": "1"}, 1, (0, 1)),
        ({"SLURM_TRES_PER_TASK": "cpu=8,gres/gpu=1"}, 1, (0, 1)),
        ({"SLURM_TRES_PER_TASK": "cpu=8"}, 1, (1, 4)),
        ({"SLURM_GPUS_PER_TASK": "1", "SLURM_GPU_BIND": "none"}, 1, (1, 4)),
        ({"SLURM_GPUS_PER_TASK": "1"}, 0, (1, 4)),
    ],
)
def test_a_task_finds_its_share_of_its_node(monkeypatch, variables, gpus, share):
    layout = {"SLURM_STEP_TASKS_PER_NODE": "4(x3),2", "SLURM_NODEID": "2", "SLURM_LOCALID": "1"}
    for name, value in (layout | variables).items():
        monkeypatch.setenv(name, value)
    assert slurm.share(gpus) == share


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
        args = [arg.replace("$(SLOT)", "1") for arg in container["args"]]
        done = run([BYWAY, *args], env={"BYWAY_CREDENTIALS": str(tmp_path / "none")}, check=False)
        assert done.returncode == 1 and str(tmp_path / "none") in done.stderr
