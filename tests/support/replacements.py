"""A script that has workers of its own cluster replaced, while it holds an array on them."""

import os
import signal
import sys

import byway
import jax
import numpy as np
import psutil
from harness import eventually, is_gone
from jax.experimental.multihost_utils import reached_preemption_sync_point
from losses import on, workers


def main(*faults):
    """Each fault is a signal for the last worker, or for its supervisor if it ends in `@parent`."""
    rows = on(*range(jax.device_count()))
    step = jax.jit(lambda x: x + x.sum(), out_shardings=rows)
    expected = np.arange(2 * jax.device_count())
    x = jax.device_put(expected, rows)
    has_spares = "SPARES" in os.environ
    for number, fault in enumerate(faults):
        name, _, parent = fault.partition("@")
        x, expected = step(x).block_until_ready(), expected + expected.sum()
        assert not reached_preemption_sync_point(number)
        spares = has_spares and eventually(lambda: byway.status()["spares"], 180)
        old = workers()[-1]["pid"]
        os.kill(psutil.Process(old).ppid() if parent else old, signal.Signals[name])
        eventually(lambda old=old: (w := workers()[-1])["pid"] != old and w["state"] == "up", 180)
        eventually(lambda old=old: is_gone(old))
        assert not spares or workers()[-1]["pid"] == spares[0]["pid"]
    assert np.array_equal(x, expected) and not reached_preemption_sync_point(len(faults))
    print(len(byway.status()["failures"]), "lost,", workers()[-1]["drains"], "drained")


if __name__ == "__main__":
    main(*sys.argv[1:])
