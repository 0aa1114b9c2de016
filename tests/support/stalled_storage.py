"""A cluster whose storage can be made to stall."""

import contextlib

import byway
from harness import ROOT, run
from plugins import simulated_gpus


@contextlib.contextmanager
def stalling_cluster(folder):
    """Two workers with simulated GPUs, whose saves stall while this folder has certain files."""
    source = ROOT / "tests/support/stalled_storage.c"
    run(["cc", "-shared", "-fPIC", "-o", folder / "stalls.so", source])
    variables = {"LD_PRELOAD": str(folder / "stalls.so"), "STALLS": str(folder)}
    with byway.start(workers=2, platform="cuda", worker_env=simulated_gpus(folder) | variables):
        yield folder
