"""A message that takes longer than the heartbeat timeout to cross a worker's link."""

import subprocess
import sys

import pytest
from harness import BYWAY, background, code, run
from relay import Relay

BYTES_PER_SECOND = 2 << 20

# Each moves one message of 12 MiB, which takes six seconds.
PROGRAM = """
    import os
    from jax.experimental.xla_metadata import set_xla_metadata
    @jax.jit
    def large(x):
        with set_xla_metadata(padding=os.urandom(6 << 20).hex()):
            return x + 1
    print(large(3))
"""
CALLBACK = """
    @jax.jit
    def large(x):
        ones = jax.numpy.ones(12 << 20, "int8")
        return x + jax.pure_callback(lambda ones: ones.max().astype("int32"), x, ones)
    print(large(3))
"""


@pytest.mark.parametrize(
    ("direction", "script"),
    [
        pytest.param("down", PROGRAM, id="program", marks=pytest.mark.slow),
        pytest.param("up", CALLBACK, id="callback"),
    ],
)
def test_a_large_message_does_not_get_a_healthy_worker_declared_lost(direction, script):
    control = [BYWAY, "controller", "--listen=127.0.0.1:0", "--workers=1", "--heartbeat-timeout=3"]
    with background(control, stderr=subprocess.PIPE) as controller:
        address = controller.stderr.readline().split()[3]
        with (
            Relay(address, **{direction: BYTES_PER_SECOND}) as relay,
            background([BYWAY, "worker", f"--join={relay.address}", "--no-rejoin"]),
        ):
            source = f"    import byway, jax{script}    print(byway.status()['failures'])"
            done = run([BYWAY, "run", f"--connect={address}", sys.executable, *code(source)])
    assert done.stdout == "4\n[]\n"
