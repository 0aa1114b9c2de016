"""Loses workers of the cluster that this process is connected to."""

import os
import signal

import byway
import jax
import numpy as np
from harness import eventually
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P


def on(*devices, spec="x"):
    return NamedSharding(Mesh(np.array(jax.devices())[list(devices)], "x"), P(spec))


def workers():
    return byway.status()["workers"]


def recovery():
    (own,) = (client for client in byway.status()["clients"] if client["pid"] == os.getpid())
    return own["recovery"]


def kill(*numbers):
    """Returns once the controller has noticed."""
    pids = {number: workers()[number]["pid"] for number in numbers}
    for how in (signal.SIGSTOP, signal.SIGKILL):
        for pid in pids.values():
            os.kill(pid, how)
    for number, pid in pids.items():
        eventually(
            lambda n=number, pid=pid: (w := workers()[n])["pid"] != pid or w["state"] != "up"
        )


def settle():
    """Waits until all workers are up, and this client has caught up."""
    eventually(lambda: all(worker["state"] == "up" for worker in workers()), 120)
    eventually(lambda: not recovery()["is_recovering"])


def recovery_lines():
    """What the controller has said of all recoveries, once this client has caught up."""
    settle()
    events = reversed(byway.status()["timeline"])
    return [event["message"] for event in events if event["kind"] == "recovery"]


def await_snapshot():
    """Waits until all that this client has made so far is in its snapshot."""
    jax.device_put(0).block_until_ready()
    eventually(lambda: recovery()["logged_ops"] == 0, 60)
