"""Faults under `--recovery off`, where the script gets an exception and recovers by itself.

It goes back to its last copy of the weights after each fault. It must end with the weights of an
undisturbed run, bit for bit, and the worker that is never hit must not have grown.
"""

import dataclasses
import faulthandler
import os
import random
import signal
import statistics
import threading
import time
from typing import Any

import byway
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from . import leaks

WORKERS, WIDTH, BATCH, STEPS_PER_ROUND = 3, 192, 96, 10
LIMITS = {signal.SIGKILL: 1.0, signal.SIGSTOP: 15.0}
HANG_SECONDS = 180

type Weights = list[np.ndarray]


@dataclasses.dataclass
class Fault:
    kind: signal.Signals
    at: float
    # Whether it hit a run on the full mesh, so that the next exception is its own.
    is_timed: bool
    raised: float = 0
    recovered: float = 0


@jax.jit(donate_argnums=0)
def step(layers: list[jax.Array], x: jax.Array) -> list[jax.Array]:
    def loss(layers: list[jax.Array]) -> jax.Array:
        return jnp.square(jnp.tanh(x @ layers[0]) @ layers[1] - jnp.sin(x)).mean()

    return [w - 0.5 * g for w, g in zip(layers, jax.grad(loss)(layers), strict=True)]


def train_round(weights: Weights, number: int) -> Weights:
    """Uploads, transfers between workers, collectives and downloads, and now and then a compile."""
    mesh = Mesh(np.array(jax.devices()), "x")
    columns, rows = NamedSharding(mesh, P(None, "x")), NamedSharding(mesh, P("x"))
    layers = jax.device_put(weights, [columns, rows])
    batches = np.random.default_rng(number).normal(size=(STEPS_PER_ROUND, BATCH, WIDTH))
    for x in batches.astype(np.float32):
        layers = step(layers, jax.device_put(jax.device_put(x, columns), rows))
    if number % 8 == 0:
        layers[0] = jax.jit(lambda w: w * (1 - 1e-4 / (number + 1)))(layers[0])
    return [np.asarray(layer) for layer in jax.block_until_ready(layers)]


class Saboteur(threading.Thread):
    """Hits any worker but the first, and some of them again while the cluster recovers."""

    def __init__(self, kinds: list[signal.Signals], chance: random.Random) -> None:
        super().__init__(daemon=True)
        self.faults: list[Fault] = []
        self.is_healthy = threading.Event()
        self._kinds, self._random = list(kinds), chance

    def run(self) -> None:
        while self._kinds:
            self.is_healthy.wait()
            victims = self._random.sample(byway.status()["workers"][1:], 2)
            time.sleep(self._random.uniform(0, 0.3))
            self.is_healthy.clear()
            self._hit(victims[0], is_timed=True)
            if self._kinds and self._random.random() < 0.3:
                time.sleep(self._random.uniform(0, 1.5))
                if not self.is_healthy.is_set():
                    self._hit(victims[1], is_timed=False)

    def _hit(self, worker: dict[str, Any], is_timed: bool) -> None:
        kind = self._kinds.pop()
        self.faults.append(Fault(kind, time.monotonic(), is_timed))
        os.kill(worker["pid"], kind)


def footprint() -> leaks.Footprint:
    return leaks.footprints({"worker 0": byway.status()["workers"][0]["pid"]})["worker 0"]


def survive(start: Weights, saboteur: Saboteur) -> tuple[Weights, int, leaks.Footprint]:
    """The final weights, the number of rounds, and the first worker's early footprint."""
    weights, rounds = start, 0
    early: leaks.Footprint = {}
    saboteur.start()
    while True:
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        is_last, seen = not saboteur.is_alive(), len(saboteur.faults)
        try:
            weights, rounds = train_round(weights, rounds), rounds + 1
        except jax.errors.JaxRuntimeError as error:
            if "DATA_LOSS" not in str(error):
                raise
            for fault in saboteur.faults:
                fault.raised = fault.raised or time.monotonic()
            while any(worker["state"] != "up" for worker in byway.status()["workers"]):
                time.sleep(0.1)
            continue
        if seen == len(saboteur.faults) and all(f.raised for f in saboteur.faults if f.is_timed):
            for fault in saboteur.faults:
                fault.recovered = fault.recovered or time.monotonic()
            if not early and seen:
                early = footprint()
            if is_last:
                faulthandler.cancel_dump_traceback_later()
                return weights, rounds, early
            saboteur.is_healthy.set()


def report_times(faults: list[Fault]) -> list[str]:
    problems = []
    for kind, limit in LIMITS.items():
        if timed := [fault for fault in faults if fault.kind == kind and fault.is_timed]:
            raised = [fault.raised - fault.at for fault in timed]
            recovered = [fault.recovered - fault.at for fault in timed]
            print(
                f"{kind.name}, {len(timed)} times: "
                f"exception after {statistics.median(raised):.3f} s "
                f"(at most {max(raised):.3f}, limit {limit:g}), full mesh after "
                f"{statistics.median(recovered):.1f} s (at most {max(recovered):.1f})"
            )
            problems += [f"an exception came too late after {kind.name}"] * (max(raised) >= limit)
    print(f"{sum(not fault.is_timed for fault in faults)} more faults came during a recovery")
    return problems


def run(kinds: list[signal.Signals], chance: random.Random, team_size: int | None) -> list[str]:
    """Prints what the faults cost, and returns the problems."""
    normal = np.random.default_rng(0).normal(size=(2, WIDTH, WIDTH))
    start = list((normal / WIDTH**0.5).astype(np.float32))
    with byway.start(workers=WORKERS, team_size=team_size, recovery="off"):
        saboteur = Saboteur(kinds, chance)
        weights, rounds, early = survive(start, saboteur)
        late, abandoned = footprint(), byway.status()["workers"][0]["abandoned_collectives"]
        for number in range(rounds):
            start = train_round(start, number)
    problems = report_times(saboteur.faults)
    is_equal = all(map(np.array_equal, weights, start)) and np.isfinite(np.stack(weights)).all()
    steps = rounds * STEPS_PER_ROUND
    print(f"after {steps} steps the weights equal an undisturbed run's: {is_equal}")
    problems += ["the weights differ"] * (not is_equal)
    return problems + leaks.report("worker 0", early, late, abandoned)
