"""Training steps on two workers, against multi-controller JAX with Gloo and over a slow wire."""

import math
from collections.abc import Iterator

from benchmarks import delay, launch
from benchmarks.contest import BenchmarkError, Contestant, alternate, per_operation
from benchmarks.report import Row, rate_row

STEPS = 50
DELAY_SECONDS = 0.01

# Each model of `benchmarks.programs.models`, with its title and the steps of a round.
MODELS = {"demo": ("The demo's step", 50), "distilgpt2": ("distilgpt2 fine-tuning step", 3)}


def run(pairs: int) -> Iterator[Row]:
    with (
        launch.cluster(workers=2, devices=1) as cluster,
        launch.connected("training", cluster.address) as byway,
    ):
        with launch.multi_controller("training", processes=2) as peer:
            yield compare("Data-parallel step", byway, peer, "train", STEPS, pairs)
        with (
            delay.relay(int(cluster.address.rpartition(":")[2]), DELAY_SECONDS) as port,
            launch.connected("training", f"127.0.0.1:{port}") as far,
        ):
            byway.name = "without delay"
            title = f"Data-parallel step, {DELAY_SECONDS * 1e3:.0f} ms of delay each way"
            yield compare(title, far, byway, "train", STEPS, pairs)


def run_models(pairs: int) -> Iterator[Row]:
    with launch.byway("models", workers=2, devices=1) as byway:
        # The peer cannot download the model from its network namespace.
        byway.run("distilgpt2", 1)
        with launch.multi_controller("models", processes=2) as peer:
            for work, (title, steps) in MODELS.items():
                yield compare(title, byway, peer, work, steps, pairs, at_least=1.0)


def compare(
    title: str,
    ours: Contestant,
    peer: Contestant,
    work: str,
    steps: int,
    pairs: int,
    at_least: float = 0.95,
) -> Row:
    rounds = alternate(lambda: ours.run(work, steps), lambda: peer.run(work, steps), pairs)
    for our, their in rounds:
        check_losses(our.value, their.value)
    return rate_row(title, peer.name, per_operation(rounds, steps), at_least=at_least)


def check_losses(ours: list[float], theirs: list[float]) -> None:
    for step, (our, their) in enumerate(zip(ours, theirs, strict=True), 1):
        if not math.isclose(our, their, rel_tol=1e-3):
            raise BenchmarkError(f"the loss at step {step} was {our}, but {their} for the peer")
    if not ours[-1] < ours[0]:
        raise BenchmarkError(f"the loss did not fall: from {ours[0]} to {ours[-1]}")
