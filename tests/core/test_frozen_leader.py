"""A large program whose leader freezes before it has passed the code on."""

import os
import signal

import byway
import harness
import jax
import numpy as np
import pytest
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P


@jax.jit
def large_increment(x):
    with set_xla_metadata(padding="x" * 1_000_000):
        return x + 1


@pytest.mark.slow
def test_the_members_get_the_code_before_their_leader_is_lost():
    flags = ["--team-size=3", "--heartbeat-timeout=15"]
    with harness.byway_up(3, 1, flags) as up, byway.connect(up.target):
        harness.eventually(lambda: [w["leader"] for w in byway.status()["workers"]] == [None, 0, 0])
        leader = byway.status()["workers"][0]["pid"]
        x = jax.device_put(np.arange(3), NamedSharding(Mesh(np.array(jax.devices()), "x"), P("x")))
        program = large_increment.lower(x).compile()
        os.kill(leader, signal.SIGSTOP)
        try:
            y = program(x)
            np.testing.assert_array_equal(y.addressable_shards[2].data, [3])
        finally:
            os.kill(leader, signal.SIGCONT)
        np.testing.assert_array_equal(y, [1, 2, 3])
        assert byway.status()["workers"][0]["pid"] == leader
