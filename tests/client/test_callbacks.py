"""Python callbacks, and what follows when one makes a program fail."""

import contextvars
import gc
import threading
import weakref
from contextlib import suppress

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import eventually
from jax.experimental import buffer_callback, io_callback
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

pytestmark = pytest.mark.usefixtures("cluster")

ALL = P(("w", "d"))


def on_each_device(mesh, body):
    return jax.jit(jax.shard_map(body, mesh=mesh, in_specs=ALL, out_specs=ALL, check_vma=False))


def like(x):
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def test_ordered_prints_in_a_scan_keep_their_order(capsys):
    def body(total, x):
        jax.debug.print("{}", x, ordered=True)
        return total + x, None

    run = jax.jit(lambda xs: jax.lax.scan(body, 0, xs)[0])
    for start in (0, 5):
        run(jax.device_put(np.arange(start, start + 5), jax.devices()[3]))
    jax.effects_barrier()
    assert capsys.readouterr().out.split() == [str(n) for n in range(10)]


def test_callbacks_of_all_devices_run_at_once_and_return_their_values(mesh):
    together = threading.Barrier(4, timeout=60)

    def double(x):
        together.wait()
        return np.asarray(x) * 2

    run = on_each_device(mesh, lambda x: jax.pure_callback(double, like(x), x))
    np.testing.assert_array_equal(run(np.arange(4.0)), [0, 2, 4, 6])


def test_equal_programs_keep_their_own_callbacks():
    def adder(n):
        return jax.jit(lambda x: io_callback(lambda x: np.asarray(x) + n, like(x), x))

    assert [int(adder(n)(np.int32(1))) for n in (10, 20)] == [11, 21]


def test_a_long_loop_that_prints_does_not_deadlock():
    seen = []

    @jax.jit
    def step(x):
        jax.debug.callback(lambda x: seen.append(int(x)), x)
        return x + 1

    x = jnp.int32(0)
    for _ in range(1500):
        x = step(x) + 0
    jax.effects_barrier()
    assert seen == list(range(1500))


def test_a_callback_outlives_its_function_until_it_has_run():
    class Callback:
        def __call__(self, x):
            return x

    callback = Callback()
    alive = weakref.ref(callback)
    result = jax.jit(lambda x, call=callback: jax.pure_callback(call, like(x), x))(1.0)
    del callback
    jax.clear_caches()
    assert result == 1
    eventually(lambda: gc.collect() is not None and alive() is None)


@pytest.mark.parametrize("culprit", [0, 1, 3])
def test_a_failure_on_one_device_frees_the_others_and_the_session_goes_on(mesh, culprit):
    def check(x):
        if x[0] < 0:
            raise ValueError("a negative input")
        return x

    run = on_each_device(
        mesh, lambda x: jax.lax.psum(jax.pure_callback(check, like(x), x), ("w", "d"))
    )
    good = run(jax.device_put(np.ones(4, np.float32), NamedSharding(mesh, ALL)))
    bad = np.ones(4, np.float32)
    bad[culprit] = -1
    dependant = run(run(bad))
    bystander = run(good)
    with pytest.raises(jax.errors.JaxRuntimeError, match="a negative input") as raised:
        dependant.block_until_ready()
    assert f"worker {culprit // 2}" in str(raised.value)
    np.testing.assert_array_equal(bystander, [16] * 4)
    np.testing.assert_array_equal(run(good), [16] * 4)


def test_a_callback_that_asks_for_cluster_work_is_refused():
    weights = jax.device_put(np.ones(3), jax.devices()[0])
    run = jax.jit(lambda x: jax.pure_callback(lambda _: jnp.cos(weights), like(x), x))
    with pytest.raises(jax.errors.JaxRuntimeError, match="callback cannot run jit_cos"):
        run(weights).block_until_ready()


def test_programs_on_different_workers_run_at_the_same_time():
    both = threading.Barrier(2, timeout=60)

    def meet(x):
        both.wait()
        return x

    run = jax.jit(lambda x: jax.pure_callback(meet, like(x), x))
    results = [run(jax.device_put(1.0, jax.devices()[n])) for n in (0, 2)]
    assert [float(result) for result in results] == [1, 1]


def test_a_buffer_callback_fills_its_outputs_on_every_worker(mesh):
    def double(context, out, x):
        assert context.stage == buffer_callback.ExecutionStage.EXECUTE and not x.writeable
        np.asarray(out)[...] = 2 * np.from_dlpack(x)

    def on_shard(x):
        return buffer_callback.buffer_callback(double, jax.ShapeDtypeStruct(x.shape, x.dtype))(x)

    spec = jax.P(("w", "d"))
    mapped = jax.shard_map(on_shard, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    np.testing.assert_array_equal(jax.jit(mapped)(np.arange(8.0)), 2 * np.arange(8.0))


def test_each_launch_of_a_pure_callback_has_its_callers_context():
    number = contextvars.ContextVar("number")
    read = jax.jit(lambda x: jax.pure_callback(lambda _: np.int32(number.get()), like(x), x))
    results = [(number.set(n), read(jnp.int32(0)))[1] for n in range(4)]
    assert list(map(int, results)) == [0, 1, 2, 3]


def test_the_error_of_a_pure_callback_is_raised_once():
    fail = jax.jit(lambda x: jax.pure_callback(lambda _: 1 / 0, like(x), x))
    with suppress(jax.errors.JaxRuntimeError, ExceptionGroup):
        jax.effects_barrier()
    with pytest.raises(jax.errors.JaxRuntimeError, match="ZeroDivisionError"):
        fail(1.0).block_until_ready()
    jax.effects_barrier()


def test_the_barrier_raises_the_error_of_a_pure_callback_whose_result_is_not_read():
    jax.jit(lambda x: jax.pure_callback(lambda _: {}["unread"], like(x), x))(1.0)
    with pytest.raises(jax.errors.JaxRuntimeError, match="KeyError: 'unread'"):
        jax.effects_barrier()
    jax.effects_barrier()
