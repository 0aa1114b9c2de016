"""ROCm and TPUs, as the simulated plugin under those names."""

import json

import pytest
from byway._worker import gpu
from harness import BYWAY, byway_run, code, run
from jax._src import hardware_utils
from plugins import Events, simulated_gpus


@pytest.fixture(scope="module")
def on_rocm(tmp_path_factory):
    """What a script on two workers prints, and what their devices did."""
    script = """
        import json
        import jax, numpy as np
        from byway import calibration
        rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices("gpu")), "x"), jax.P("x"))
        with calibration.Calibration() as counting:
            model = jax.jit(lambda x: calibration.observe(x - 3, "x").sum())
            total = float(model(jax.device_put(np.arange(8.0), rows)))
        ends = [float(end) for end in counting.statistics().range("x", "min_max")]
        print(json.dumps({"device": str(jax.devices("rocm")[3]), "total": total, "range": ends}))
    """
    variables = simulated_gpus(tmp_path_factory.mktemp("driver"), "rocm")
    events = Events(variables)
    flags = [f"--worker-env={name}={value}" for name, value in variables.items()]
    done = byway_run(code(script), flags=["--platform=rocm", *flags])
    return json.loads(done.stdout.splitlines()[-1]), events


def test_programs_and_calibration_run_on_rocm(on_rocm):
    assert on_rocm[0] == {"device": "rocm:3", "total": 4, "range": [-3, 4]}


def test_the_workers_of_a_machine_divide_its_amd_gpus(on_rocm):
    assert sorted(start["visible"] for start in on_rocm[1]["start"]) == ["0,1", "2,3"]


def test_rocm_compiles_without_its_peers_and_can_abort_its_collectives(on_rocm):
    events = on_rocm[1]
    assert {c["overrides"]["xla_gpu_shard_autotuning"] for c in events["compile"]} == {False}
    assert "--xla_gpu_nccl_blocking_communicators=false" in events["start"][0]["flags"]


@pytest.mark.parametrize(
    ("masks", "found"),
    [
        ({"ROCR_VISIBLE_DEVICES": "1,2,3"}, 3),
        ({"CUDA_VISIBLE_DEVICES": "3"}, 1),
        ({"HIP_VISIBLE_DEVICES": "0,1", "CUDA_VISIBLE_DEVICES": "3"}, 2),
        ({"ROCR_VISIBLE_DEVICES": "1,2,3", "HIP_VISIBLE_DEVICES": ""}, 0),
    ],
)
def test_amd_gpus_that_are_hidden_do_not_count(monkeypatch, masks, found):
    monkeypatch.setattr(hardware_utils, "num_available_amd_gpus", lambda stop_at=None: 4)
    monkeypatch.setattr(gpu.os, "environ", masks)
    with pytest.raises(RuntimeError, match=f"1 x 4 GPUs are needed .* ROCm sees {found} "):
        gpu.claim("rocm", 4, (0, 1))


@pytest.mark.parametrize(("amd", "platform"), [(0, "cuda"), (1, "rocm")])
def test_gpu_means_rocm_on_a_machine_that_has_only_amd_gpus(monkeypatch, amd, platform):
    monkeypatch.setattr(hardware_utils, "has_visible_nvidia_gpu", lambda: False)
    monkeypatch.setattr(hardware_utils, "num_available_amd_gpus", lambda stop_at=None: amd)
    assert gpu.choose_platform() == platform


@pytest.mark.skipif(hardware_utils.num_available_amd_gpus() > 0, reason="it has an AMD GPU")
def test_rocm_without_a_gpu_is_refused():
    done = run([BYWAY, "worker", "--join=127.0.0.1:1", "--platform=rocm"], check=False)
    assert done.returncode == 1
    assert "--platform rocm needs an AMD GPU, and this machine has none" in done.stderr


@pytest.mark.parametrize("platform", ["tpu", "/opt/libtpu.so"])
def test_tpus_are_refused_by_name(tmp_path, platform):
    flags = ["--join=127.0.0.1:1", f"--platform={platform}"]
    done = run([BYWAY, "worker", *flags], env=simulated_gpus(tmp_path, "tpu"), check=False)
    assert done.returncode == 1
    assert "byway does not support TPUs" in done.stderr and "Traceback" not in done.stderr
