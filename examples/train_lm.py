"""Train a small character-level transformer, sharded by data and by tensor, then sample from it.

This is ordinary single-process JAX. It runs on whatever `jax.devices()` returns:

    byway run --workers 2 --devices-per-worker 2 -- python examples/train_lm.py
    XLA_FLAGS=--xla_force_host_platform_device_count=4 python examples/train_lm.py

With `--checkpoint DIR` it saves as it goes, and a later run resumes there, on any devices. Under
byway it also saves when a scheduler preempts it.

It has no code to recover from a lost worker, since byway does that. `--kill-worker` shows it.
"""

# Parts of JAX's interface have no annotations.

import argparse
import codecs
import json
import math
import os
import signal
import socket
import sys
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.typing import NDArray
from tqdm import tqdm

BATCH = 32
CONTEXT = 32
WIDTH = 96
HEADS = 4
LAYERS = 2
STEPS = 800
LEARNING_RATE = 3e-3
SAMPLE_LENGTH = 400
MIN_CHARACTERS = 200

# A loss is read this many steps after its launch, so the devices never wait for the host.
LOSS_LAG = 4

# Each pair of kernels splits first its outputs and then its inputs, which costs one all-reduce.
KERNEL_SPECS = {
    "qkv": P(None, None, "tensor", None),
    "merge": P("tensor", None, None),
    "up": P(None, "tensor"),
    "down": P("tensor", None),
}

# UTF-32 comes first because its little-endian mark starts with that of UTF-16.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}

type Tokens = NDArray[np.int32]


class InputError(Exception):
    """A problem that the user can fix, reported without a traceback."""


@dataclass(frozen=True)
class Corpus:
    """A text as indices into its own alphabet."""

    alphabet: str
    tokens: Tokens

    @classmethod
    def from_text(cls, text: str) -> "Corpus":
        if len(text) < MIN_CHARACTERS:
            raise InputError(
                f"the text is too short: {len(text)} characters, and training needs "
                f"{MIN_CHARACTERS} or more"
            )
        code_points = np.frombuffer(text.encode("utf-32-le"), "<u4")
        alphabet, tokens = np.unique(code_points, return_inverse=True)
        return cls("".join(map(chr, alphabet)), tokens.astype(np.int32))

    def batches(self, seed: int) -> Iterator[Tokens]:
        """Yield random windows, one token longer than the context so that each has its targets."""
        rng = np.random.default_rng(seed)
        while True:
            starts = rng.integers(len(self.tokens) - CONTEXT, size=(BATCH, 1))
            yield self.tokens[starts + np.arange(CONTEXT + 1)]

    def decode(self, tokens: Tokens) -> str:
        return "".join(self.alphabet[token] for token in tokens)


class Transformer(nn.Module):
    """A decoder that maps tokens to the logits of the tokens after them."""

    vocabulary: int

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(self.vocabulary, WIDTH, embedding_init=nn.initializers.normal(1.0))(tokens)
        for _ in range(LAYERS):
            x = Block()(x)
        return nn.Dense(self.vocabulary, kernel_init=nn.initializers.normal(0.02))(nn.RMSNorm()(x))


class Block(nn.Module):
    """Causal self-attention and a feed-forward layer, each on a residual branch."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        dense = partial(nn.DenseGeneral, use_bias=False)
        qkv = dense((3, HEADS, WIDTH // HEADS), name="qkv")(nn.RMSNorm()(x))
        query, key, value = jnp.unstack(qkv, axis=2)
        # Unbounded attention logits would make training amplify rounding differences.
        query, key = (rotate(nn.RMSNorm(use_scale=False)(part)) for part in (query, key))
        heads = jax.nn.dot_product_attention(query, key, value, is_causal=True)
        x += dense(WIDTH, axis=(-2, -1), name="merge")(heads)
        hidden = nn.gelu(dense(4 * WIDTH, name="up")(nn.RMSNorm()(x)))
        return x + dense(WIDTH, name="down")(hidden)


def rotate(x: jax.Array) -> jax.Array:
    """Apply rotary position embeddings to an array of (batch, time, head, feature)."""
    half = x.shape[-1] // 2
    angles = np.arange(x.shape[1])[:, None, None] * 100.0 ** (-np.arange(half) / half)
    cos, sin = np.cos(angles), np.sin(angles)
    left, right = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([left * cos - right * sin, left * sin + right * cos], axis=-1)


class State(NamedTuple):
    """Everything that a training step changes."""

    params: Any
    optimizer: Any


class Trainer:
    """The compiled, sharded programs that train one model on one mesh."""

    def __init__(self, vocabulary: int, mesh: Mesh, steps: int) -> None:
        self.model = Transformer(vocabulary)
        # Warm-up and clipping keep the loss smooth, so that rounding differences do not grow.
        schedule = optax.warmup_cosine_decay_schedule(
            0.0, LEARNING_RATE, steps // 10, steps, LEARNING_RATE / 20
        )
        self.optimizer = optax.chain(
            optax.clip_by_global_norm(1.0), optax.adamw(schedule, b2=0.99, eps=1e-5)
        )
        self.batch_sharding = NamedSharding(mesh, P("data"))
        self.state_sharding = jax.tree.map_with_path(
            lambda path, _: NamedSharding(mesh, partition_spec(path)), jax.eval_shape(self._init, 0)
        )
        replicated = NamedSharding(mesh, P())
        self.init = jax.jit(self._init, out_shardings=self.state_sharding)
        self.step = jax.jit(
            self._step, out_shardings=(self.state_sharding, replicated), donate_argnums=0
        )
        self.sample = jax.jit(self._sample, out_shardings=replicated)

    def train(self, state: State, batches: Iterator[Tokens], log: Callable[[float], None]) -> State:
        """Take a step for each batch, passing the losses to `log` in order."""
        pending: deque[jax.Array] = deque()
        for batch in batches:
            state, loss = self.step(state, jax.device_put(batch, self.batch_sharding))
            pending.append(loss)
            if len(pending) > LOSS_LAG:
                log(float(pending.popleft()))
        for loss in pending:
            log(float(loss))
        return state

    def _init(self, seed: jax.Array) -> State:
        params = self.model.init(jax.random.key(seed), jnp.zeros((1, CONTEXT), jnp.int32))
        return State(params, self.optimizer.init(params))

    def _logits(self, params: Any, tokens: jax.Array) -> jax.Array:
        return jnp.asarray(self.model.apply(params, tokens))

    def _loss(self, params: Any, batch: jax.Array) -> jax.Array:
        logits = self._logits(params, batch[:, :-1])
        return jnp.mean(optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]))

    def _step(self, state: State, batch: jax.Array) -> tuple[State, jax.Array]:
        loss, grads = jax.value_and_grad(self._loss)(state.params, batch)
        updates, optimizer = self.optimizer.update(grads, state.optimizer, state.params)
        return State(optax.apply_updates(state.params, updates), optimizer), loss

    def _sample(self, params: Any, prompt: jax.Array, seed: jax.Array) -> jax.Array:
        def extend(window: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
            token = jax.random.categorical(key, self._logits(params, window[None])[0, -1] / 0.6)
            return jnp.append(window[1:], token), token

        keys = jax.random.split(jax.random.key(seed), SAMPLE_LENGTH)
        return jax.lax.scan(extend, prompt, keys)[1]


class Checkpoints:
    """The latest states of one run, which Orbax saves while training goes on."""

    def __init__(self, folder: Path, run: dict[str, Any]) -> None:
        # Importing Orbax takes seconds, which a run without checkpoints should not wait for.
        import orbax.checkpoint as ocp

        self._args, self._folder, self._run = ocp.args, folder, run
        options = ocp.CheckpointManagerOptions(max_to_keep=2)
        try:
            self._manager = ocp.CheckpointManager(folder.expanduser().resolve(), options=options)
        except OSError as error:
            raise InputError(f"cannot use {folder}: {error.strerror}") from None

    def resume(self, state: State) -> tuple[int, State]:
        """The number of steps taken and the state after them, or else 0 and the given state."""
        if (step := self._manager.latest_step()) is None:
            return 0, state
        if self._manager.metadata(step).custom_metadata != self._run:
            raise InputError(f"{self._folder} is from a run with another text or seed")
        return step, self._manager.restore(step, args=self._args.StandardRestore(state))

    def save(self, step: int, state: State) -> None:
        self._manager.save(step, args=self._args.StandardSave(state), custom_metadata=self._run)

    def until_preempted(self, batches: Iterator[Tokens], done: int) -> Iterator[Tokens]:
        for step, batch in enumerate(batches, done + 1):
            yield batch
            if self._manager.reached_preemption(step):
                return

    def exit_if_preempted(self, step: int) -> None:
        if self._manager.reached_preemption(step):
            self.close()
            print(f"preempted, and saved after step {step}", flush=True)
            sys.exit(128 + signal.SIGTERM)

    def close(self) -> None:
        self._manager.close()


def partition_spec(path: Sequence[Any]) -> P:
    """Choose how to split the parameter, or the optimizer's copy of it, at `path`."""
    names = jax.tree_util.keystr(tuple(path), simple=True, separator="/").split("/")
    return next((KERNEL_SPECS[name] for name in names if name in KERNEL_SPECS), P())


def make_mesh(devices: Sequence[Any]) -> Mesh:
    """Arrange the devices as (data, tensor): 2 x 1 for two, 2 x 2 for four, 4 x 2 for eight."""
    tensor = math.gcd(len(devices), 2) if len(devices) > 2 else 1
    if BATCH % (len(devices) // tensor):
        raise InputError(
            f"cannot split a batch of {BATCH} over {len(devices)} devices: "
            f"use a power of two, up to {2 * BATCH}"
        )
    return Mesh(np.array(devices).reshape(-1, tensor), ("data", "tensor"))


def read_text(path: Path | None) -> str:
    """Read a text file in any common encoding, or Python's own help topics if there is no path."""
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics.values())
    try:
        text = decode_text(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not valid {error.encoding}: {error.reason}") from None
    if "\0" in text or text.startswith("%PDF-"):
        raise InputError(f"{path} is not a plain text file")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def decode_text(data: bytes) -> str:
    """Decode by the byte order mark, or else by the likeliest encoding."""
    for mark, encoding in BYTE_ORDER_MARKS.items():
        if data.startswith(mark):
            return data.decode(encoding)
    # In UTF-16 without a mark, spaces and Latin letters put zeros on one side of each byte pair.
    even, odd = data[0::2].count(0), data[1::2].count(0)
    if max(even, odd) > max(10 * min(even, odd), len(data) // 100):
        return data.decode("utf-16-be" if even > odd else "utf-16-le")
    try:
        return data.decode("utf-8")
    except UnicodeDecodeError:
        pass
    # A few damaged bytes, as in a file that was cut short, should not garble all the others.
    text = data.decode("utf-8", errors="replace")
    if 2 * text.count("\ufffd") < sum(not character.isascii() for character in text):
        return text
    # Windows-1252 has all the printable characters of Latin-1, at the same codes.
    return data.decode("cp1252", errors="replace")


def write_json(path: Path | None, value: object) -> None:
    """Write `value` to `path`, if there is one."""
    try:
        if path is not None:
            path.write_text(json.dumps(value) + "\n")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def local_worker(device: Any, flag: str) -> int:
    """The process id of a device's worker, which `flag` needs to be on this machine."""
    if hasattr(device, "byway_worker"):
        import byway

        worker = byway.status()["workers"][device.byway_worker]
        if worker["host"] == socket.gethostname():
            return int(worker["pid"])
    raise InputError(f"{flag} needs a byway cluster on this machine")


def kill_last_worker(step: int) -> None:
    device = jax.devices()[-1]
    pid = local_worker(device, "--kill-worker")
    tqdm.write(f"killing worker {device.byway_worker} (process {pid}) after step {step}")
    sys.stdout.flush()
    os.kill(pid, signal.SIGKILL)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--text", type=Path, metavar="FILE", help="text to learn (default: Python's help topics)")
    add("--steps", type=int, default=STEPS, help="training steps (default: %(default)s)")
    add("--seed", type=int, default=0, help="seed of weights, batches and sample (default: 0)")
    add("--losses", type=Path, metavar="FILE", help="write each step's loss as a JSON list")
    add("--checkpoint", type=Path, metavar="DIR", help="save to this folder, and resume from it")
    add("--save-every", type=int, default=200, metavar="N", help="steps between saves (200)")
    add("--kill-worker", action="store_true", help="kill one of byway's workers half way through")
    args = parser.parse_args()
    if args.save_every < 1:
        parser.error("--save-every must be 1 or more")
    if args.steps < 1:
        parser.error("--steps must be 1 or more")
    if not 0 <= args.seed < 2**31:
        parser.error(f"--seed must be from 0 to {2**31 - 1}")
    if args.losses and not args.losses.parent.is_dir():
        parser.error(f"--losses: there is no folder {args.losses.parent}")
    return args


def fit(
    args: argparse.Namespace, corpus: Corpus, trainer: Trainer, state: State
) -> tuple[State, list[float]]:
    """Train from the latest checkpoint, or else from `state`. Also returns each step's loss."""
    losses: list[float] = []
    with ExitStack() as stack:
        done, checkpoints = 0, None
        if args.checkpoint:
            run = {"text": zlib.crc32(corpus.decode(corpus.tokens).encode()), "seed": args.seed}
            checkpoints = stack.enter_context(closing(Checkpoints(args.checkpoint, run)))
            done, state = checkpoints.resume(state)
            if done:
                print(f"resuming after step {done}", flush=True)

        batches = islice(corpus.batches(args.seed), done, None)
        # A log file keeps every redraw of the bar, so it gets few of them.
        interval = 0.1 if sys.stderr.isatty() else 5.0
        total = max(args.steps, done)
        bar = tqdm(total=total, initial=done, desc="training", unit="step", mininterval=interval)
        stack.enter_context(bar)
        half_way = (done + args.steps + 1) // 2

        def log(loss: float) -> None:
            nonlocal done
            losses.append(loss)
            done += 1
            bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)
            bar.update()
            if args.kill_worker and done == half_way:
                kill_last_worker(done)

        while done < args.steps:
            some: Iterator[Tokens] = islice(batches, min(args.save_every, args.steps - done))
            if checkpoints:
                some = checkpoints.until_preempted(some, done)
            state = trainer.train(state, some, log)
            if checkpoints:
                checkpoints.save(done, state)
                checkpoints.exit_if_preempted(done)
    return state, losses


def main() -> None:
    args = parse_arguments()
    corpus = Corpus.from_text(read_text(args.text))
    mesh = make_mesh(jax.devices())
    if args.kill_worker:
        local_worker(jax.devices()[-1], "--kill-worker")
    trainer = Trainer(len(corpus.alphabet), mesh, args.steps)
    state = trainer.init(args.seed)
    size = sum(leaf.size for leaf in jax.tree.leaves(state.params))
    print(f"text:  {len(corpus.tokens):,} characters, {len(corpus.alphabet)} distinct")
    print(f"model: {size:,} parameters")
    print(f"mesh:  {mesh.shape['data']} (data) x {mesh.shape['tensor']} (tensor)", flush=True)

    state, losses = fit(args, corpus, trainer, state)
    write_json(args.losses, losses)
    if losses:
        print(f"loss:  {losses[0]:.3f} at the first step, {losses[-1]:.3f} at the last")

    prompt = corpus.tokens[:CONTEXT]
    sample = np.asarray(trainer.sample(state.params, prompt, args.seed))
    print(f"\nsample, following {corpus.decode(prompt)!r}:\n\n{corpus.decode(sample)}")


def run_script(main: Callable[[], None]) -> None:
    """Ends on bad input with its message, and on Ctrl-C as a shell expects, without a traceback."""
    try:
        main()
    except InputError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    run_script(main)
