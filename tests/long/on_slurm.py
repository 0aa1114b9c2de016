"""byway under a real Slurm of two nodes, both on loopback. `make test-schedulers` runs it."""

import contextlib
import getpass
import os
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
from harness import BYWAY, ROOT, eventually, run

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
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
CommunicationParameters=NoInAddrAny
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/controller.log
SlurmdLogFile={folder}/%n.log
NodeName=node[1-2] NodeHostname=localhost NodeAddr=127.0.0.1 Port=[17001-17002] CPUs=2
PartitionName=all Nodes=ALL Default=YES State=UP
"""


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    """The variables with which Slurm's commands find it."""
    isolation.require()
    assert os.readlink("/proc/self/ns/uts") != os.readlink(f"/proc/{os.getppid()}/ns/uts")
    socket.sethostname("localhost")
    # Slurm's lookups find nothing on a machine whose only address is 127.0.0.1.
    run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"])
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(CONFIGURATION.format(user=getpass.getuser(), folder=folder))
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


def test_the_batch_script_saves_at_sigterm_and_resumes(slurm, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    batch = ["sbatch", "--parsable", "--output=log", ROOT / "deploy/slurm.sbatch"]
    job = run([*batch, "--steps=100000", "--save-every=5"], env=slurm, cwd=tmp_path).stdout.strip()
    try:
        eventually(lambda: any(tmp_path.glob("demo/*0")), 400)
        run(["scancel", "--signal=TERM", job], env=slurm)
        eventually(lambda: not run(["squeue", "--noheader"], env=slurm).stdout, 120)
    finally:
        run(["scancel", job], env=slurm, check=False)
        print(log := (tmp_path / "log").read_text())
    step = int(log.partition("preempted, and saved after step ")[2].split()[0])
    run([*batch[:1], "--wait", *batch[1:], f"--steps={step + 5}"], 400, slurm, cwd=tmp_path)
    assert f"resuming after step {step}\n" in (tmp_path / "log").read_text()
