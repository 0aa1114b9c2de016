"""A message that takes longer than the heartbeat timeout to cross a worker's link."""

import contextlib
import socket
import subprocess
import sys
import threading
import time

import pytest
from harness import BYWAY, background, code, run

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


def carry(source, sink, is_slow):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
            time.sleep(is_slow * len(data) / BYTES_PER_SECOND)


@contextlib.contextmanager
def relay(port, slow_direction):
    """Gives a port that leads to this one, slowly in one direction."""

    def serve():
        with contextlib.suppress(OSError):
            while True:
                worker = stack.enter_context(listener.accept()[0])
                controller = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
                ways = {"up": (worker, controller), "down": (controller, worker)}
                for direction, (source, sink) in ways.items():
                    # What the relay has taken is beyond byway's reach.
                    source.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 17)
                    args = source, sink, direction == slow_direction
                    threading.Thread(target=carry, args=args, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener, contextlib.ExitStack() as stack:
        threading.Thread(target=serve, daemon=True).start()
        yield listener.getsockname()[1]


@pytest.mark.parametrize(
    ("direction", "script"), [("down", PROGRAM), ("up", CALLBACK)], ids=["program", "callback"]
)
def test_a_large_message_does_not_get_a_healthy_worker_declared_lost(direction, script):
    control = [BYWAY, "controller", "--listen=127.0.0.1:0", "--workers=1", "--heartbeat-timeout=3"]
    with background(control, stderr=subprocess.PIPE) as controller:
        port = int(controller.stderr.readline().split("127.0.0.1:")[1].split()[0].rstrip(",;"))
        with (
            relay(port, direction) as detour,
            background([BYWAY, "worker", f"--join=127.0.0.1:{detour}", "--no-rejoin"]),
        ):
            source = f"    import byway, jax{script}    print(byway.status()['failures'])"
            done = run([BYWAY, "run", f"--connect=:{port}", sys.executable, *code(source)])
    assert done.stdout == "4\n[]\n"
