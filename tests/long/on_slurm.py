"""byway under a real Slurm of two nodes, both on loopback. `make test-schedulers` runs it."""

import contextlib
import getpass
import os
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
from harness import BYWAY, ROOT, code, eventually, run
from plugins import simulated_gpus

from benchmarks import isolation

pytestmark = [
    pytest.mark.timeout(900),
    pytest.mark.skipif(not shutil.which("slurmd"), reason="needs slurmctld, slurmd and srun"),
]

CONFIGURATION = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=100
GresTypes=gpu
SlurmdParameters=config_overrides
CommunicationParameters=NoInAddrAny
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/controller.log
SlurmdLogFile={folder}/%n.log
NodeName=node[1-2] NodeHostname=localhost NodeAddr=127.0.0.1 Port=[17001-17002] {resources}
PartitionName=all Nodes=ALL Default=YES State=UP
"""

REPLACEMENTS = ROOT / "tests/support/replacements.py"

RESOURCES = "CPUs=4 RealMemory=1000 Gres=gpu:4"

# Slurm only wants a device file for each GPU.
GPUS = "".join(f"Name=gpu File=/dev/{name}\n" for name in ("null", "zero", "full", "random"))


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    """The variables with which Slurm's commands find it."""
    isolation.require()
    assert os.readlink("/proc/self/ns/uts") != os.readlink(f"/proc/{os.getppid()}/ns/uts")
    socket.sethostname("localhost")
    # Slurm's lookups find nothing on a machine whose only address is 127.0.0.1.
    run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"])
    folder = tmp_path_factory.mktemp("slurm")
    settings = CONFIGURATION.format(user=getpass.getuser(), folder=folder, resources=RESOURCES)
    (folder / "slurm.conf").write_text(settings)
    (folder / "gres.conf").write_text(GPUS)
    variables = {"SLURM_CONF": str(folder / "slurm.conf"), "HOME": str(folder)}
    variables["PATH"] = f"{Path(BYWAY).parent}:{os.environ['PATH']}"
    with contextlib.ExitStack() as stack:
        for command in (["slurmctld"], ["slurmd", "-Nnode1"], ["slurmd", "-Nnode2"]):
            daemon = subprocess.Popen([*command, "-D"], env=os.environ | variables)
            stack.enter_context(daemon)
            stack.callback(daemon.terminate)
        states = ["sinfo", "--noheader", "--Node", "--format=%t"]
        eventually(lambda: run(states, env=variables, check=False).stdout == "idle\nidle\n", 60)
        yield variables


def test_four_tasks_on_two_nodes_are_one_cluster(slurm):
    script = (
        "import jax; print(jax.device_count(), jax.pmap(jax.numpy.square)(jax.numpy.arange(4)))"
    )
    command = ["srun", "-N2", "-n4", "byway", "run", "--slurm", "--", "python", "-c", script]
    done = run(command, timeout=300, env=slurm)
    assert (done.stdout, done.stderr) == ("4 [0 1 4 9]\n", "")


def test_a_script_notices_nothing_when_the_worker_of_each_node_is_killed(slurm):
    script = """
        import os
        import byway, jax, numpy as np
        rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "x"), jax.P("x"))
        step = jax.jit(lambda x: x + x.max(), donate_argnums=0)
        x = jax.device_put(np.arange(4), rows)
        for victim in (1, 0):
            x = step(x).block_until_ready()
            os.kill(byway.status()["workers"][victim]["pid"], 9)
            x = step(x).block_until_ready()
        print(x, [worker["incarnation"] for worker in byway.status()["workers"]])
    """
    command = ["srun", "-N2", "-n2", "byway", "run", "--slurm", "--recovery-timeout=300", "python"]
    done = run([*command, *code(script)], 600, slurm)
    assert done.stdout == "[45 46 47 48] [2, 2]\n"


@pytest.mark.parametrize(
    ("flags", "faults", "outcome"),
    [
        ([], ["SIGSTOP", "SIGTERM"], "1 lost, 1 drained"),
        (["--spares=1"], ["SIGSTOP", "SIGKILL", "SIGTERM@parent"], "2 lost, 1 drained"),
    ],
)
def test_a_worker_on_another_node_is_replaced_and_moved(slurm, flags, faults, outcome):
    command = ["srun", "-N2", f"-n{2 + len(flags)}", "--distribution=cyclic"]
    command += ["byway", "run", "--slurm", *flags, "--", "python", REPLACEMENTS, *faults]
    done = run(command, timeout=600, env=slurm | ({"SPARES": "1"} if flags else {}))
    assert done.stdout == f"{outcome}\n"


def test_a_script_does_not_wait_for_a_task_that_has_ended(slurm):
    script = """
        import os, byway, jax, psutil
        x = jax.device_put(1, jax.devices()[1]).block_until_ready()
        worker = psutil.Process(byway.status()["workers"][1]["pid"])
        worker.parent().terminate()
        try:
            while True:
                x = (x + 1).block_until_ready()
        except jax.errors.JaxRuntimeError as error:
            print(error)
    """
    flags = ["--slurm", "--grace-period=1", "--recovery-timeout=3600"]
    command = ["srun", "-N2", "-n2", "byway", "run", *flags, "--", "python", *code(script)]
    assert "worker 1 is not replaced again" in run(command, timeout=300, env=slurm).stdout


@pytest.mark.parametrize(
    "binding",
    [
        "--gpus-per-task=1",
        "--gpus=4",
        "--gpus=4 --gpu-bind=closest",
        "--gpus=4 --gpu-bind=mask_gpu:0x3,0x3,0xc,0xc",
    ],
)
def test_no_two_workers_of_a_node_claim_the_same_gpus(slurm, tmp_path, binding):
    script = """
        import byway, jax, psutil
        jax.devices()
        for worker in byway.status()["workers"]:
            process = psutil.Process(worker["pid"])
            (share,) = (flag for flag in process.cmdline() if flag.startswith("--share="))
            visible = process.environ()["CUDA_VISIBLE_DEVICES"].split(",")
            print(visible[int(share.removeprefix("--share=").partition("/")[0])])
    """
    flags = [f"--worker-env={name}={value}" for name, value in simulated_gpus(tmp_path).items()]
    flags += ["--slurm", "--platform=cuda", "--devices-per-worker=1"]
    command = ["srun", "-N1", "-n4", *binding.split(), "byway", "run", *flags, "python"]
    assert sorted(run([*command, *code(script)], 300, slurm).stdout.split()) == ["0", "1", "2", "3"]


def test_the_batch_script_saves_at_sigterm_and_resumes(slurm, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    batch = ["sbatch", "--parsable", "--output=log", ROOT / "deploy/slurm.sbatch"]
    job = run([*batch, "--steps=100000", "--save-every=5"], env=slurm, cwd=tmp_path).stdout.strip()
    try:
        eventually(lambda: any(tmp_path.glob("demo/*0")), 400)
        assert "cpu=8,mem=2000M" in run(["scontrol", "show", "step", f"{job}.0"], env=slurm).stdout
        run(["scancel", "--signal=TERM", job], env=slurm)
        eventually(lambda: not run(["squeue", "--noheader"], env=slurm).stdout, 120)
    finally:
        run(["scancel", job], env=slurm, check=False)
        print(log := (tmp_path / "log").read_text())
    step = int(log.partition("preempted, and saved after step ")[2].split()[0])
    run([*batch[:1], "--wait", *batch[1:], f"--steps={step + 5}"], 400, slurm, cwd=tmp_path)
    assert f"resuming after step {step}\n" in (tmp_path / "log").read_text()
