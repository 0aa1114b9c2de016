"""The training that both runtimes do: a small sharded network, with a fresh batch at each step."""

import hashlib
from collections import deque
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

WIDTH, BATCH = 192, 48

# A loss is read this many steps late, so that the devices always have a step queued.
LOSS_LAG = 1

type Layers = dict[str, jax.Array]
type State = dict[str, Layers]


class Training:
    """Prints `loss STEP VALUE` for each step that has finished, if it `is_printing`."""

    def __init__(self, is_printing: bool = True) -> None:
        self._rows = NamedSharding(Mesh(np.array(jax.devices()), "x"), P("x"))
        self._is_printing = is_printing
        self._pending: deque[tuple[int, jax.Array]] = deque()
        rng = np.random.default_rng(0)
        weights = {n: rng.standard_normal((WIDTH, WIDTH), np.float32) / 14 for n in ("in", "out")}
        start = {"weights": weights, "momentum": jax.tree.map(np.zeros_like, weights)}
        self.state: State = jax.tree.map(self._place, start)
        step = jax.jit(self._update, donate_argnums=0, out_shardings=(self._rows, None))
        self._step: Callable[[State, jax.Array], tuple[State, jax.Array]]
        self._step = step.lower(self.state, self._batch(0)).compile()

    def step(self, number: int) -> None:
        self.state, loss = self._step(self.state, self._batch(number))
        self._pending.append((number, loss))
        self.read_losses(leave=LOSS_LAG)

    def read_losses(self, leave: int = 0) -> None:
        while len(self._pending) > leave:
            number, loss = self._pending.popleft()
            value = float(loss)
            if self._is_printing:
                print("loss", number, value.hex(), flush=True)

    def digest(self) -> str:
        leaves = jax.tree.leaves(jax.device_get(self.state))
        return hashlib.sha256(np.stack(leaves).tobytes()).hexdigest()

    def _update(self, state: State, x: jax.Array) -> tuple[State, jax.Array]:
        @jax.shard_map(mesh=self._rows.mesh, in_specs=P("x"), out_specs=P("x"), check_vma=False)
        def take_time(x: jax.Array) -> jax.Array:
            return jax.ffi.ffi_call("device_time", jax.ShapeDtypeStruct(x.shape, x.dtype))(x)

        def mean_square(layers: Layers, x: jax.Array) -> jax.Array:
            return jnp.square(jnp.tanh(x @ layers["in"]) @ layers["out"] - jnp.sin(x)).mean()

        loss, grads = jax.value_and_grad(mean_square)(state["weights"], take_time(x))
        momentum = jax.tree.map(lambda m, g: 0.9 * m + g, state["momentum"], grads)
        weights = jax.tree.map(lambda w, m: w - 0.1 * m, state["weights"], momentum)
        return {"weights": weights, "momentum": momentum}, loss

    def _batch(self, number: int) -> jax.Array:
        rng = np.random.default_rng(number)
        return self._place(rng.standard_normal((BATCH, WIDTH), np.float32))

    def _place(self, value: np.ndarray) -> jax.Array:
        return jax.make_array_from_callback(value.shape, self._rows, lambda index: value[index])
