"""Reads the files of a profile."""

import json
from typing import NamedTuple

import jax

WORKERS = ["byway_worker_0", "byway_worker_1"]


class Event(NamedTuple):
    line: str
    name: str
    start: float
    end: float
    stats: dict


def only_run(log_dir):
    (run,) = (log_dir / "plugins/profile").iterdir()
    return run


def cluster_processes(run):
    return sorted(path.name.removesuffix(".xplane.pb") for path in run.glob("byway_*.xplane.pb"))


def client_process(run):
    (path,) = (path for path in run.glob("*.xplane.pb") if not path.name.startswith("byway_"))
    return path.name.removesuffix(".xplane.pb")


def plane(run, process, name):
    data = jax.profiler.ProfileData.from_file(str(run / f"{process}.xplane.pb"))
    return data.find_plane_with_name(name)


def events(run, process):
    """In the order of their start, with times in seconds."""
    found = [
        Event(line.name, event.name, event.start_ns / 1e9, event.end_ns / 1e9, dict(event.stats))
        for line in plane(run, process, "/host:CPU").lines
        for event in line.events
    ]
    return sorted(found, key=lambda event: event.start)


def operations(run, process):
    return [event for event in events(run, process) if "hlo_op" in event.stats]


def environment(run, process):
    return dict(plane(run, process, "Task Environment").stats)


def convert(run, processes, tool):
    """What XProf's own converter makes of these processes' files."""
    from xprof.convert import raw_to_tool_data

    paths = [str(run / f"{process}.xplane.pb") for process in processes]
    data, _ = raw_to_tool_data.xspace_to_tool_data(paths, tool, {"use_saved_result": False})
    return json.loads(data)
