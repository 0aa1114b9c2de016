"""The examples' training steps, each on a new batch from the host, under one controller or several.

Several controllers each upload only their own part of a batch, as their users do.
"""

# Parts of JAX's interface have no annotations.

import math
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.programs.serve import Stopwatch, serve

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))

import gpt2
import gpt2_model
import train_lm

type Step = Callable[[Any, jax.Array], tuple[Any, jax.Array]]


class Model(NamedTuple):
    """A training step, and how to make its first state and its endless batches."""

    step: Step
    init: Callable[[], Any]
    batches: Callable[[], Iterator[Any]]
    sharding: NamedSharding

    def train(self, batches: Iterable[Any]) -> tuple[float, list[float]]:
        """Reads each loss a few steps late, as the demo does."""
        pending: deque[jax.Array] = deque()
        losses = []
        state = jax.block_until_ready(self.init())
        with Stopwatch() as watch:
            for batch in batches:
                placed = jax.make_array_from_callback(batch.shape, self.sharding, batch.__getitem__)
                state, loss = self.step(state, placed)
                pending.append(loss)
                if len(pending) > train_lm.LOSS_LAG:
                    losses.append(float(pending.popleft()))
            losses += map(float, pending)
        return watch.seconds, losses

    def steps(self, count: int) -> tuple[float, list[float]]:
        return self.train(islice(self.batches(), count))


@cache
def demo() -> Model:
    corpus = train_lm.Corpus.from_text(train_lm.read_text(None))
    mesh = train_lm.make_mesh(jax.devices())
    trainer = train_lm.Trainer(len(corpus.alphabet), mesh, train_lm.STEPS)
    init, batches = partial(trainer.init, 0), partial(corpus.batches, 0)
    return Model(trainer.step, init, batches, trainer.batch_sharding)


@cache
def distilgpt2() -> Model:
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

    batches = partial(cycle, token_batches())
    return Model(step, partial(init, loaded), batches, NamedSharding(mesh, P("data")))


def token_batches() -> Any:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(gpt2.model_file(gpt2.MODEL, "tokenizer.json"))).compile()
    ids = np.array(tokenizer.encode(train_lm.read_text(None)).ids, np.int32)
    shape = gpt2.ROWS, gpt2.CONTEXT + 1
    return ids[: len(ids) - len(ids) % math.prod(shape)].reshape(-1, *shape)


if __name__ == "__main__":
    serve(
        demo=lambda count: demo().steps(count), distilgpt2=lambda count: distilgpt2().steps(count)
    )
