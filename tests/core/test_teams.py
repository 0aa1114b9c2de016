"""Commands that go through a team's leader, with real workers."""

import os
import signal

import byway
import harness
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

VALUE = np.arange(64, dtype=np.int32)

increment = jax.jit(lambda x: x + 1)
center = jax.jit(lambda x: x - x.min() + 1)


@pytest.fixture(scope="module")
def rows():
    # A heartbeat would bring whatever a leader had dropped, so there is none.
    flags = ["--team-size=3", "--heartbeat-timeout=30000"]
    with harness.byway_up(3, 1, flags) as up, byway.connect(up.target):
        yield NamedSharding(Mesh(np.array(jax.devices()), "x"), P("x"))


@pytest.fixture
def x(rows):
    harness.eventually(lambda: [w["leader"] for w in workers()] == [None, 0, 0])
    x = jax.device_put(np.tile(VALUE, (3, 1)), rows)
    return center(center(increment(x))).block_until_ready()


def workers():
    return byway.status()["workers"]


def large_increment(x, name):
    """A program of several chunks, which is compiled and has not been sent to the workers."""

    def function(x):
        with set_xla_metadata(padding=name * (1_000_000 // len(name))):
            return x + 1

    lowered = jax.jit(function).lower(x)
    assert len(lowered.as_text()) > 900_000
    return lowered.compile()


def test_a_large_program_keeps_its_place_among_other_commands(x, rows):
    program = large_increment(x, "order")
    ones = jax.device_put(np.ones(x.shape, np.int32), rows)
    y = program(program(x + ones) * 2) + jax.device_put(np.ones(x.shape, np.int32), rows)
    np.testing.assert_array_equal(y, [(VALUE + 3) * 2 + 2] * 3)


def test_a_large_program_reaches_the_members_if_their_leader_dies(x):
    program, leader = large_increment(x, "death"), workers()[0]["pid"]
    on_member = jax.device_put(VALUE, jax.devices()[2])
    increment(on_member).block_until_ready()
    os.kill(leader, signal.SIGSTOP)
    try:
        y = program(x)
        # This launch is behind the one whose code only the leader has been sent.
        later = increment(on_member)
        assert not later.is_ready()
    finally:
        os.kill(leader, signal.SIGKILL)
    np.testing.assert_array_equal(later, VALUE + 1)
    np.testing.assert_array_equal(y, [VALUE + 2] * 3)


def test_launches_keep_their_place_among_commands_for_single_workers(x, rows):
    rng, expected = np.random.default_rng(0), np.asarray(x)
    add = jax.jit(jnp.add, donate_argnums=0)
    for choice in rng.integers(6, size=300):
        if choice == 0:
            other = rng.integers(9, size=x.shape, dtype=np.int32)
            x, expected = add(x, jax.device_put(other, rows)), expected + other
        elif choice == 1:
            shard = x.addressable_shards[rng.integers(3)]
            np.testing.assert_array_equal(increment(shard.data), expected[shard.index] + 1)
        elif choice == 2:
            x, expected = center(x).block_until_ready(), expected - expected.min() + 1
        else:
            x, expected = increment(x), expected + 1
    np.testing.assert_array_equal(x, expected)


def test_a_frozen_leader_holds_up_only_what_needs_it(x):
    leader = workers()[0]["pid"]
    os.kill(leader, signal.SIGSTOP)
    try:
        y = increment(increment(x))
        np.testing.assert_array_equal(y.addressable_shards[2].data, [VALUE + 3])
    finally:
        os.kill(leader, signal.SIGCONT)
    np.testing.assert_array_equal(y, [VALUE + 3] * 3)


def test_an_error_on_one_member_fails_that_launch_alone(x, rows):
    def check(index):
        if index == 2:
            raise ValueError("not on this one")

    @jax.jit
    @jax.shard_map(mesh=rows.mesh, in_specs=P("x"), out_specs=P("x"))
    def checked(x):
        jax.debug.callback(check, x[0, 0])
        return x

    for _ in range(2):
        checked(x).block_until_ready()
    with pytest.raises(jax.errors.JaxRuntimeError, match="not on this one"):
        checked(increment(x)).block_until_ready()
    jax._src.dispatch.runtime_tokens.clear()
    np.testing.assert_array_equal(center(x), [VALUE + 1] * 3)
    harness.eventually(lambda: not any(w["queued"] for w in workers()))


@pytest.mark.parametrize("victim", [0, 2], ids=["leader", "member"])
def test_a_team_outlives_the_loss_of(victim, x, rows):
    pid = workers()[victim]["pid"]
    results = []
    for is_disturbed in (False, True):
        y = x + 0
        for step in range(200):
            y = center(y)
            if is_disturbed and step == 100:
                os.kill(pid, signal.SIGKILL)
        results.append(np.asarray(y))
    np.testing.assert_array_equal(*results)
    assert workers()[victim]["pid"] != pid
    harness.eventually(lambda: [w["leader"] for w in workers()] == [None, 0, 0])
    harness.eventually(lambda: not any(w["queued"] for w in workers()))
    x = jax.device_put(np.tile(VALUE, (3, 1)), rows)
    np.testing.assert_array_equal(center(center(center(x))), [VALUE + 1] * 3)
