"""A detour to a controller on loopback, which counts what it carries and can be slow."""

import contextlib
import socket
import threading
import time
from collections import Counter


class Relay(contextlib.ExitStack):
    """`rates` gives the bytes a second for `up`, towards the controller, and for `down`."""

    def __init__(self, controller, **rates):
        super().__init__()
        self._port, self._rates = int(controller.rpartition(":")[2]), rates
        self._listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        # How often it has passed something on, in each direction.
        self.writes = Counter()
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self):
        with contextlib.suppress(OSError):
            while True:
                near = self.enter_context(self._listener.accept()[0])
                far = self.enter_context(socket.create_connection(("127.0.0.1", self._port)))
                for args in ("up", near, far), ("down", far, near):
                    threading.Thread(target=self._carry, args=args, daemon=True).start()

    def _carry(self, direction, source, sink):
        with contextlib.suppress(OSError):
            # What the relay has taken is beyond byway's reach.
            source.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 17)
            while data := source.recv(1 << 16):
                self.writes[direction] += 1
                sink.sendall(data)
                time.sleep(len(data) / self._rates.get(direction, float("inf")))
