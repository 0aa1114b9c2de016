"""Processes whose clocks disagree end up on one time axis."""

import subprocess

import harness
import profiles
import pytest
from harness import BYWAY
from profiles import WORKERS

pytestmark = pytest.mark.filterwarnings("ignore:builtin type .* has no __module__")

# Time namespaces cannot move the wall clock, so a preloaded library does.
SHIFTED_CLOCK = """
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *time) {
    int failed = syscall(SYS_clock_gettime, clock, time);
    if (!failed && clock == CLOCK_REALTIME) time->tv_sec += atoi(getenv("AHEAD"));
    return failed;
}
"""

SCRIPT = """
    import jax, numpy as np

    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("i",)), jax.P("i"))
    x = jax.device_put(np.ones((2, 1 << 21), np.float32), rows)
    total = jax.jit(lambda x: x.sum(0))
    total(x).block_until_ready()
    with jax.profiler.trace("."), jax.profiler.TraceAnnotation("step"):
        total(x).block_until_ready()
"""


def test_the_halves_of_a_collective_overlap_although_clocks_differ(tmp_path):
    library = tmp_path / "clock.so"
    harness.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=SHIFTED_CLOCK)

    def ahead(seconds):
        return {"LD_PRELOAD": str(library), "AHEAD": str(seconds)}

    controller = [BYWAY, "controller", "--listen=127.0.0.1:0", "--workers=2"]
    with harness.background(controller, stderr=subprocess.PIPE) as process:
        address = process.stderr.readline().split()[3]
        worker = [BYWAY, "worker", "--join", address]
        with (
            harness.background([*worker, "--slot=0"]),
            harness.background([*worker, "--slot=1"], ahead(7)),
        ):
            harness.Up(process).run(harness.code(SCRIPT), cwd=tmp_path, env=ahead(3))

    run = profiles.only_run(tmp_path)
    client = profiles.client_process(run)
    slack = 0.0
    for process, seconds in zip([*WORKERS, client], [0, 7, 3], strict=True):
        clock = profiles.environment(run, process)
        error = clock["byway_clock_error_ns"] / 1e9
        assert clock["byway_clock_offset_ns"] / 1e9 == pytest.approx(seconds, abs=error + 0.1)
        slack += error
    (step,) = (event for event in profiles.events(run, client) if event.name == "step")
    halves = []
    for worker in WORKERS:
        half = [event for event in profiles.events(run, worker) if "all-reduce" in event.name]
        halves.append((half[0].start, max(event.end for event in half)))
    starts, ends = zip(*halves, strict=True)
    assert max(starts) < min(ends)
    assert step.start - slack < min(starts) and max(starts) < step.end + slack
