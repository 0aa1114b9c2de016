"""MaxText, Tunix and Keras give their native losses. `make test-frameworks`.

Each runs from an environment of its own, in PID and network namespaces of its own. MaxText kills
processes that it has not started, and all three may ask cloud addresses.
"""

import json
import re
import sys

import numpy as np
import pytest
from harness import ROOT, code, run

from benchmarks import isolation

pytestmark = pytest.mark.timeout(900)

EXAMPLES = ROOT / "examples/frameworks"
ALONE = ["unshare", "-r", "--pid", "--fork", "--mount-proc", "--kill-child"]

# Runs Python with its other arguments, and kills a worker once the first names a file of two lines.
SABOTEUR = """
    import os, pathlib, signal, subprocess, sys, time
    import byway
    metrics = pathlib.Path(sys.argv[1])
    def steps():
        return metrics.read_text().count("\\n") if metrics.exists() else 0
    script = subprocess.Popen([sys.executable, *sys.argv[2:]])
    while steps() < 2 and script.poll() is None:
        time.sleep(0.005)
    os.kill(byway.status()["workers"][1]["pid"], signal.SIGKILL)
    print("killed a worker after step", steps(), flush=True)
    sys.exit(script.wait())
"""

# The same on two workers and a spare that are started by hand, and the worker gets notice.
NOTICE = """
    import os, pathlib, subprocess, sys, time
    import byway
    metrics, address = pathlib.Path(sys.argv[1]), "127.0.0.1:29000"
    def steps():
        return metrics.read_text().count("\\n") if metrics.exists() else 0
    def start(*args):
        return subprocess.Popen([sys.executable, "-m", "byway", *args])
    start("controller", f"--listen={address}", "--workers=2")
    for _ in range(3):
        start("worker", f"--join={address}", "--devices=2")
    while True:
        time.sleep(0.2)
        try:
            if (status := byway.status(address))["spares"]:
                break
        except byway.ClusterError:
            pass
    script = start("run", f"--connect={address}", "--", sys.executable, *sys.argv[2:])
    while steps() < 12 and script.poll() is None:
        time.sleep(0.005)
    os.kill(old := status["workers"][1]["pid"], 15)
    print("the worker exited with", os.waitpid(old, 0)[1], "after step", steps(), flush=True)
    script.wait()
    print("events:", *(event["kind"] for event in reversed(byway.status(address)["timeline"])))
    sys.exit(script.returncode)
"""


def launch(framework, args, *, on_byway, has_cluster=False, **env):
    bin = ROOT / ".venv/frameworks" / framework / "bin"
    cluster = [bin / "byway", "run", "--workers=2", "--devices-per-worker=2", "--"]
    if not on_byway:
        cluster, env = [], env | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    command = [*ALONE, *isolation.wrap([*([] if has_cluster else cluster), bin / "python", *args])]
    done = run(command, timeout=400, env=env, cwd=ROOT)
    assert "does not fit" not in done.stderr, done.stderr
    return done


def losses(done):
    return [float(loss) for loss in re.findall(r"^loss: (.*)", done.stdout, re.MULTILINE)]


def assert_native(own, native):
    """Sums across processes are taken in another order."""
    print(f"native: {native}\nbyway:  {own}")
    assert len(set(native)) > 1
    np.testing.assert_allclose(own, native, rtol=1e-4, atol=2e-6)


@pytest.mark.parametrize("parallel", ["data", "model"])
def test_keras(parallel):
    args = [EXAMPLES / "keras_train.py", parallel]
    native, own = (launch("keras", args, on_byway=on, KERAS_BACKEND="jax") for on in (False, True))
    assert "devices: 4" in own.stdout and len(losses(own)) == 4
    assert_native(losses(own), losses(native))


def test_tunix_lora_resumes(tmp_path):
    def lora(*args, on_byway):
        args = [EXAMPLES / "tunix_train.py", "lora", *args]
        return losses(launch("tunix", args, on_byway=on_byway))

    first, rest = (lora(f"--steps={n}", f"--checkpoints={tmp_path}", on_byway=True) for n in (3, 6))
    assert (len(first), len(rest)) == (3, 3)
    assert_native(first + rest, lora("--steps=6", on_byway=False))


def test_tunix_grpo_on_two_meshes():
    args = [EXAMPLES / "tunix_train.py", "grpo"]
    native, own = (launch("tunix", args, on_byway=on) for on in (False, True))
    samples = [re.findall("sampled: .*", done.stdout) for done in (native, own)]
    assert samples[0] == samples[1] and len(samples[0]) == 3
    assert_native(losses(own), losses(native))


def maxtext(folder, *flags, on_byway=True, loses_a_worker=False, moves_a_worker=False):
    """The loss at each step that this run took."""
    metrics = folder / "metrics.jsonl"
    mode = ["hardware=cpu", "skip_jax_distributed_system=true"]
    args = ["-m", "maxtext.trainers.pre_train.train", EXAMPLES / "maxtext.yml"]
    args += [f"base_output_directory={folder}", f"metrics_file={metrics}", *flags]
    args += ["enable_single_controller=true"] if on_byway else mode
    metrics.unlink(missing_ok=True)
    saboteur = [*code(SABOTEUR), metrics] if loses_a_worker else []
    saboteur = [*code(NOTICE), metrics] if moves_a_worker else saboteur
    options = {"on_byway": on_byway, "has_cluster": moves_a_worker, "DECOUPLE_GCLOUD": "TRUE"}
    done = launch("maxtext", saboteur + args, **options)
    if moves_a_worker:
        assert "the worker exited with 0 after" in done.stdout, done.stdout + done.stderr
        assert "events: notice drain drain\n" in done.stdout, done.stdout + done.stderr
    if loses_a_worker:
        assert re.search("killed a worker after step [2-5]$", done.stdout, re.MULTILINE)
        assert "has recovered from the loss of worker 1" in done.stderr, done.stderr
    return [json.loads(line)["learning/loss"] for line in metrics.read_text().splitlines()]


@pytest.fixture(scope="module")
def native_maxtext(tmp_path_factory):
    return maxtext(tmp_path_factory.mktemp("native"), "steps=8", on_byway=False)


def saved_steps(folder):
    """Checks the checkpoints too."""
    checkpoints = folder / "tiny/checkpoints"
    verdict = run([sys.executable, "-m", "byway", "checkpoint", "verify", checkpoints]).stdout
    assert verdict.endswith(" 0 damaged\n")
    return sorted(int(path.name) for path in checkpoints.iterdir()), verdict


def test_maxtext_trains_saves_resumes_and_profiles(tmp_path, native_maxtext):
    first = maxtext(tmp_path)
    steps, verdict = saved_steps(tmp_path)
    assert steps == [0, 2, 3] and " 0 unchecked" in verdict
    profile = ["profiler=xplane", "skip_first_n_steps_for_profiler=1", "profiler_steps=2"]
    rest = maxtext(tmp_path, "steps=8", *profile)
    assert (len(first), len(rest)) == (4, 4)
    assert_native(first + rest, native_maxtext)
    traces = {path.name for path in tmp_path.rglob("*.xplane.pb")}
    assert all(any(f"worker_{n}" in name for name in traces) for n in range(2)), traces


def test_maxtext_survives_a_killed_worker_without_its_elastic_mode(tmp_path, native_maxtext):
    own = maxtext(tmp_path, "steps=8", "elastic_enabled=false", loses_a_worker=True)
    steps, verdict = saved_steps(tmp_path)
    assert steps == [0, 2, 4, 6, 7] and " 0 unchecked" in verdict
    assert_native(own, native_maxtext)


LONG_RUN = ("steps=300", "learning_rate_schedule_steps=300", "checkpoint_period=200")


@pytest.fixture(scope="module")
def long_native_maxtext(tmp_path_factory):
    return maxtext(tmp_path_factory.mktemp("native"), *LONG_RUN, on_byway=False)


@pytest.mark.parametrize("elastic", ["false", "true"])
def test_maxtext_runs_to_its_last_step_through_a_workers_notice(
    tmp_path, long_native_maxtext, elastic
):
    own = maxtext(tmp_path, *LONG_RUN, f"elastic_enabled={elastic}", moves_a_worker=True)
    assert saved_steps(tmp_path)[0] == [0, 200, 299]
    assert_native(own, long_native_maxtext)


def test_maxtext_saves_offloaded_state_and_trains_on(tmp_path, native_maxtext):
    """One run, since MaxText cannot resume with this flag on native JAX either."""
    own = maxtext(tmp_path, "steps=8", "optimizer_memory_host_offload=true")
    steps, verdict = saved_steps(tmp_path)
    assert steps == [0, 2, 4, 6, 7] and " 0 unchecked" in verdict
    assert_native(own, native_maxtext)


def test_maxtext_resumes_from_a_colocated_save(tmp_path, native_maxtext):
    flag = "colocated_python_checkpointing=true"
    first, rest = (maxtext(tmp_path, f"steps={steps}", flag) for steps in (5, 8))
    assert saved_steps(tmp_path)[0] == [0, 2, 4, 6, 7]
    assert_native(first + rest, native_maxtext)
