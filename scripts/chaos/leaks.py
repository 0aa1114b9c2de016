"""Whether a process that outlives the faults has grown."""

import time
from collections.abc import Mapping
from pathlib import Path

import psutil

# How much the figures wander.
NOISE = {"threads": 12, "descriptors": 12, "MiB": 40}

# Long enough for a worker to drop its old engines, and for a save to end.
SAMPLES, SAMPLE_SECONDS = 20, 0.1

type Footprint = dict[str, int]


def footprints(pids: Mapping[str, int]) -> dict[str, Footprint]:
    """The least that each process holds over the next two seconds."""
    processes = {name: psutil.Process(pid) for name, pid in pids.items()}
    samples = []
    for _ in range(SAMPLES):
        time.sleep(SAMPLE_SECONDS)
        samples.append({name: _sample(process) for name, process in processes.items()})
    return {name: {key: min(one[name][key] for one in samples) for key in NOISE} for name in pids}


def report(name: str, early: Footprint, late: Footprint, abandoned: int | None = None) -> list[str]:
    """Prints both footprints, and returns what has grown. Only workers abandon collectives."""
    changes = [f"{early[key]} to {late[key]} {key}" for key in NOISE]
    changes += [f"{abandoned} abandoned collectives"] * (abandoned is not None)
    print(f"{name}, from early in the run to its end: {', '.join(changes)}")
    return [
        f"{name} has grown in {key}"
        for key, noise in NOISE.items()
        if late[key] > early[key] + noise
    ]


def _sample(process: psutil.Process) -> Footprint:
    return {
        "threads": process.num_threads(),
        "descriptors": process.num_fds(),
        "MiB": _memory(process) >> 20,
    }


def _memory(process: psutil.Process) -> int:
    """The resident bytes, apart from the code of libraries, which is read in when it first runs.

    A worker's first compilation may come at any time, and reads in about 35 MiB of jaxlib.
    """
    maps = process.memory_maps()
    return sum(one.anonymous if ".so" in Path(one.path).suffixes else one.rss for one in maps)
