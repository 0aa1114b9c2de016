"""The small arrays of a tree travel together. The differential test compares their values."""

import byway
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import eventually
from jax.experimental import io_callback
from losses import await_snapshot, kill, on, settle, workers

VALUES = [np.arange(8, dtype=np.float32) + number for number in range(100)]


def count_ops(work):
    """What `work` gives, and how many operations it has cost the first worker."""
    jax.device_put(0).block_until_ready()
    before = finished_ops()
    result = jax.block_until_ready(work())
    return result, finished_ops() - before


def finished_ops():
    eventually(lambda: not byway.status()["clients"][0]["queued"])
    return workers()[0]["finished_ops"]


@pytest.mark.parametrize("spec", ["x", None])
def test_a_tree_takes_a_few_operations_each_way(cluster, spec):
    tree, ops = count_ops(lambda: jax.device_put(VALUES, on(0, 1, 2, 3, spec=spec)))
    assert ops == 2
    values, ops = count_ops(lambda: jax.device_get(tree))
    assert np.array_equal(values, VALUES) and ops == (3 if spec else 2)
    assert count_ops(lambda: jax.device_get(tree))[1] == 0


def test_arrays_on_explicit_axes_keep_their_types(cluster):
    values = [np.arange(24, dtype=np.int16).reshape(4, 6) + number for number in range(10)]
    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"))):
        for spec in jax.P("b", "a"), jax.P(None, "a"), jax.P(("b", "a"), None):
            tree, ops = count_ops(lambda spec=spec: jax.device_put(values, spec))
            assert ops == 2 and jax.typeof(tree[0]) == jax.typeof(jax.device_put(values[0], spec))
            assert np.array_equal(jax.device_get([x + 1 for x in tree]), np.add(values, 1))


def test_unpacked_arrays_can_be_donated_resharded_and_deleted_one_by_one(cluster):
    sources = [value.copy() for value in VALUES]
    tree = jax.device_put(sources, on(3, 1, 2, 0))
    for source in sources:
        source[:] = -1
    doubled = jax.jit(lambda x: x * 2, donate_argnums=0)(tree[0])
    tree[1].delete()
    moved = jax.device_put(tree[2], on(0, 2))
    values = jax.device_get([doubled, moved, *tree[3:]])
    assert np.array_equal(values, [2 * VALUES[0], *VALUES[2:]])
    with pytest.raises(RuntimeError, match="Array has been deleted"):
        jax.device_get(tree)


def test_a_failed_array_raises_its_own_error_and_spares_the_others(cluster):
    def fail(_):
        raise ValueError("no such batch")

    tree = jax.device_put(VALUES, jax.devices()[0])
    failed = jax.jit(lambda x: io_callback(fail, jax.typeof(x), x))(tree[0])
    with pytest.raises(jax.errors.JaxRuntimeError, match="no such batch"):
        jax.device_get([*tree, failed])
    assert np.array_equal(jax.device_get(tree), VALUES)
    with pytest.raises(jax.errors.JaxRuntimeError, match="no such batch"):
        jax.effects_barrier()


def test_a_shape_that_does_not_fit_and_a_transfer_guard_raise_as_for_one_array(cluster):
    with pytest.raises(ValueError, match="partitioned 4 times"):
        jax.device_put([*VALUES, np.zeros(3)], on(0, 1, 2, 3))
    tree = jax.device_put(VALUES, on(0, 1))
    with jax.transfer_guard("disallow_explicit"):
        for move in (lambda: jax.device_put(VALUES, on(0, 1))), (lambda: jax.device_get(tree)):
            with pytest.raises(jax.errors.JaxRuntimeError, match=r"Disallowed.*(?i:f(loat)?32)"):
                move()


def test_the_scalars_of_a_launch_are_read_together_once_the_script_has_read_many(cluster):
    @jax.jit(donate_argnums=0)
    def step(count):
        return count + 1, [jnp.float32(count + number) for number in range(50)]

    count, metrics = step(jax.device_put(0, on(0, 1, 2, 3).update(spec=jax.P())))
    assert list(map(float, metrics)) == list(range(50))
    count, late = step(count)
    count, _ = step(count)
    assert count_ops(lambda: list(map(float, late))) == (list(range(1, 51)), 2)
    assert count == 3


def test_packs_are_made_again_after_a_loss(cluster):
    kept = jax.device_put(VALUES, on(0, 1, 2, 3))
    await_snapshot()
    logged = jax.device_put(VALUES, on(0, 1, 2, 3))
    sums = jax.jit(lambda xs, ys: jax.tree.map(jnp.add, xs, ys))(kept, logged)
    assert np.array_equal(jax.device_get(sums[:50]), np.multiply(VALUES[:50], 2))
    kill(1)
    assert np.array_equal(jax.device_get(sums[50:]), np.multiply(VALUES[50:], 2))
    assert np.array_equal(jax.device_get(kept + logged), VALUES * 2)
    settle()
