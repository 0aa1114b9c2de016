"""PJRT plugins that need no GPU."""

from importlib import resources

from harness import ROOT, run

CPU_PLUGIN = str(resources.files("xla_plugins.xla_cpu_pjrt") / "xla_cpu_pjrt.so")


def simulated_gpus(folder):
    """The variables that give a worker the plugin in `simulated_gpu`, built in this folder."""
    source = ROOT / "tests/support/simulated_gpu"
    run(["cc", "-shared", "-fPIC", "-o", folder / "libcuda.so.1", source / "libcuda.c"])
    return {"PYTHONPATH": str(source), "LD_LIBRARY_PATH": str(folder), "CPU_PLUGIN": CPU_PLUGIN}
