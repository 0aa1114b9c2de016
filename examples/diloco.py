"""Train the demo's transformer DiLoCo-style: slices train apart, and now and then average.

In each round every slice takes some steps on its own batches. The slices then average how far they
have moved, and an outer optimizer applies that to the shared model.

If a slice loses a worker, byway makes its arrays again, so the script has no code for that.

    byway run --workers 3 --slices 3 -- python examples/diloco.py --lose-slice-in 4
    XLA_FLAGS=--xla_force_host_platform_device_count=3 python examples/diloco.py
"""

import argparse
import os
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
from byway import collectives
from train_lm import (
    Corpus,
    InputError,
    State,
    Tokens,
    Trainer,
    local_worker,
    make_mesh,
    read_text,
    run_script,
)

HINTS = collectives.Hints(bytes_per_pack=256 << 10)
OUTER = optax.sgd(learning_rate=0.7, momentum=0.6, nesterov=True)


class Slice:
    """One slice's model as it trains, and its copy of the shared model, the same in all."""

    def __init__(self, trainer: Trainer, initial: State, batches: Iterator[Tokens]) -> None:
        self.trainer, self._batches = trainer, batches
        shardings = trainer.state_sharding
        broadcast = collectives.ReductionToOneDevice().broadcast
        self._state = broadcast(initial, shardings)
        params = broadcast(initial.params, shardings.params)
        self.shared = State(params, jax.jit(OUTER.init, keep_unused=True)(params))
        self._outer_step = jax.jit(outer_step, out_shardings=(None, shardings.params))
        self._losses: list[jax.Array] = []

    def step(self) -> None:
        batch = jax.device_put(next(self._batches), self.trainer.batch_sharding)
        self._state, loss = self.trainer.step(self._state, batch)
        self._losses.append(loss)

    def progress(self) -> Any:
        """This round's change to the model, as a gradient, and its mean loss."""
        return summarize(self.shared.params, self._state.params, self._losses)

    def start_round(self, gradient: Any) -> None:
        self.shared, params = self._outer_step(self.shared, gradient)
        self._state = self._state._replace(params=params)
        self._losses = []


@jax.jit
def summarize(before: Any, after: Any, losses: list[jax.Array]) -> tuple[Any, jax.Array]:
    return jax.tree.map(jnp.subtract, before, after), jnp.stack(losses).mean()


def outer_step(shared: State, gradient: Any) -> tuple[State, Any]:
    """Returns the new parameters twice, since training consumes one copy."""
    updates, momentum = OUTER.update(gradient, shared.optimizer)
    params = optax.apply_updates(shared.params, updates)
    return State(params, momentum), params


def synchronize(slices: list[Slice]) -> float:
    """End a round, and return its mean loss."""
    means = collectives.all_reduce([one.progress() for one in slices], "mean", HINTS)
    for one, (gradient, _) in zip(slices, means, strict=True):
        one.start_round(gradient)
    return float(means[0][1])


def device_groups() -> list[list[Any]]:
    """The devices of each slice. Without slices, three equal parts of the devices."""
    slices: dict[int, list[Any]] = {}
    for device in jax.devices():
        slices.setdefault(getattr(device, "slice_index", 0), []).append(device)
    if len(slices) > 1:
        return list(slices.values())
    if not (size := jax.device_count() // 3):
        raise InputError("this needs several slices, or three devices: see --help")
    return [jax.devices()[start : start + size] for start in range(0, 3 * size, size)]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--text", type=Path, metavar="FILE", help="text to learn (default: Python's help topics)")
    add("--rounds", type=int, default=12, help="how often to average (default: %(default)s)")
    add("--inner-steps", type=int, default=25, help="steps in a round (default: %(default)s)")
    add("--lose-slice-in", type=int, metavar="ROUND", help="kill a worker of the last slice then")
    args = parser.parse_args()
    if min(args.rounds, args.inner_steps) < 1:
        parser.error("--rounds and --inner-steps must be 1 or more")
    if args.lose_slice_in is not None and not 1 <= args.lose_slice_in <= args.rounds:
        parser.error(f"--lose-slice-in must be from 1 to {args.rounds}")
    return args


def main() -> None:
    args = parse_arguments()
    corpus, groups = Corpus.from_text(read_text(args.text)), device_groups()
    if args.lose_slice_in:
        local_worker(groups[-1][-1], "--lose-slice-in")
    steps = args.rounds * args.inner_steps
    trainers = [Trainer(len(corpus.alphabet), make_mesh(devices), steps) for devices in groups]
    initial = trainers[0].init(0)
    slices = [Slice(trainer, initial, corpus.batches(n)) for n, trainer in enumerate(trainers)]
    for number in range(1, args.rounds + 1):
        # Taking turns keeps all slices busy.
        for one in slices * args.inner_steps:
            one.step()
        if number == args.lose_slice_in:
            print(f"killing a worker of slice {len(slices) - 1}", flush=True)
            os.kill(local_worker(groups[-1][-1], "--lose-slice-in"), signal.SIGKILL)
        loss = synchronize(slices)
        print(f"round {number}: loss {loss:.3f} on {len(slices)} slices", flush=True)


if __name__ == "__main__":
    run_script(main)
