"""The examples' training steps, each on a new batch from the host, under one controller or several.

Several controllers each upload only their own part of a batch, as their users do.
"""

# Parts of JAX's interface have no annotations.

import math
import sys
from collections import deque
from collections.abc import Callable, Iterable
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.programs.serve import Stopwatch, Work, serve

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))

import gpt2
import gpt2_model
import train_lm

type Step = Callable[[Any, jax.Array], tuple[Any, jax.Array]]


def train(
    step: Step, state: Any, batches: Iterable[Any], sharding: NamedSharding
) -> tuple[float, Any, list[float]]:
    """Reads each loss a few steps late, as the demo does."""
    pending: deque[jax.Array] = deque()
    losses = []
    jax.block_until_ready(state)
    with Stopwatch() as watch:
        for batch in batches:
            placed = jax.make_array_from_callback(batch.shape, sharding, batch.__getitem__)
            state, loss = step(state, placed)
            pending.append(loss)
            if len(pending) > train_lm.LOSS_LAG:
                losses.append(float(pending.popleft()))
        losses += map(float, pending)
    return watch.seconds, state, losses


@cache
def demo() -> Work:
    corpus = train_lm.Corpus.from_text(train_lm.read_text(None))
    mesh = train_lm.make_mesh(jax.devices())
    trainer = train_lm.Trainer(len(corpus.alphabet), mesh, train_lm.STEPS)

    def work(count: int) -> tuple[float, list[float]]:
        batches = islice(corpus.batches(0), count)
        seconds, _, losses = train(trainer.step, trainer.init(0), batches, trainer.batch_sharding)
        return seconds, losses

    return work


@cache
def distilgpt2() -> Work:
    config = gpt2_model.Config.load(gpt2.model_file(gpt2.MODEL, "config.json"))
    mesh = gpt2_model.make_mesh(config, jax.devices())
    loaded = gpt2_model.load_params(gpt2.model_file(gpt2.MODEL, "model.safetensors"), mesh)
    optimizer, replicated = optax.adam(gpt2.LEARNING_RATE), NamedSharding(mesh, P())
    placed = jax.tree.map(lambda leaf: leaf.sharding, loaded)
    shardings = placed, (optax.ScaleByAdamState(replicated, placed, placed), optax.EmptyState())
    init = jax.jit(lambda params: (params, optimizer.init(params)), out_shardings=shardings)

    @partial(jax.jit, donate_argnums=0, out_shardings=(shardings, replicated))
    def step(state: Any, batch: jax.Array) -> tuple[Any, jax.Array]:
        params, moments = state
        loss, grads = jax.value_and_grad(gpt2_model.loss, argnums=1)(config, params, batch)
        updates, moments = optimizer.update(grads, moments)
        return (optax.apply_updates(params, updates), moments), loss

    def work(count: int) -> tuple[float, list[float]]:
        batches = islice(token_batches(), count)
        seconds, _, losses = train(step, init(loaded), batches, NamedSharding(mesh, P("data")))
        return seconds, losses

    return work


@cache
def token_batches() -> Any:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(gpt2.model_file(gpt2.MODEL, "tokenizer.json"))).compile()
    ids = np.array(tokenizer.encode(train_lm.read_text(None)).ids, np.int32)
    shape = gpt2.ROWS, gpt2.CONTEXT + 1
    return ids[: len(ids) - len(ids) % math.prod(shape)].reshape(-1, *shape)


if __name__ == "__main__":
    serve(demo=lambda count: demo()(count), distilgpt2=lambda count: distilgpt2()(count))
