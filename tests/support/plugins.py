"""PJRT plugins that need no GPU."""

import json
from contextlib import contextmanager
from importlib import resources
from pathlib import Path

from harness import ROOT, run

CPU_PLUGIN = str(resources.files("xla_plugins.xla_cpu_pjrt") / "xla_cpu_pjrt.so")


def simulated_gpus(folder, platform="cuda"):
    """The variables that give a worker the plugin in `simulated_gpu`, built in this folder."""
    source = ROOT / "tests/support/simulated_gpu"
    driver = folder / ("libamdhip64.so.7" if platform == "rocm" else "libcuda.so.1")
    run(["cc", "-shared", "-fPIC", "-o", driver, source / "libcuda.c"])
    return {
        "PYTHONPATH": str(source),
        "LD_LIBRARY_PATH": str(folder),
        "CPU_PLUGIN": CPU_PLUGIN,
        "SIMULATED_GPU_PLATFORM": platform,
        "SIMULATED_GPU_FOLDER": str(folder),
    }


class Events:
    """What the simulated GPUs with these variables do from now on, or since their start."""

    def __init__(self, variables, since_start=False):
        self._path = Path(variables["SIMULATED_GPU_FOLDER"], "events")
        self._start = self._path.stat().st_size if self._path.exists() and not since_start else 0

    def __getitem__(self, name):
        lines = self._path.read_bytes()[self._start :].split(b"\n")[:-1]
        return [event for event in map(json.loads, lines) if event["event"] == name]

    @contextmanager
    def held(self):
        """No launch ends meanwhile."""
        (flag := self._path.with_name("hold")).touch()
        try:
            yield
        finally:
            flag.unlink()
