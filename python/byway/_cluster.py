"""Starting a cluster from Python, pointing this process's JAX at one, and asking for its status."""

import json
import os
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Mapping
from contextlib import closing, suppress
from typing import IO, Any, Self

from byway import _native

_current: "Cluster | None" = None


class Cluster:
    """The cluster that this process's JAX uses, until `close` or the end of a `with` block.

    Attributes:
        address: The controller, as `HOST:PORT`.
    """

    def __init__(self, address: str, process: "subprocess.Popen[str] | None" = None) -> None:
        global _current
        from byway._mends import backend

        self.address = address
        self._process = process
        self._owner = os.getpid()
        try:
            self._restore = backend.switch_to(address)
        except BaseException:
            self._stop()
            raise
        _current = self

    def status(self) -> dict[str, Any]:
        """The same as `byway status --json`."""
        return status(self.address)

    def close(self) -> None:
        """Gives JAX its earlier devices back, and stops the cluster if `start` made it.

        Arrays that live on the cluster cannot be used afterwards.
        """
        global _current
        if _current is self:
            _current = None
            try:
                self._restore()
            finally:
                self._stop()

    def _stop(self) -> None:
        from byway._mends import backend

        if self._process is not None and os.getpid() == self._owner:
            backend.silence_client()
            _stop(self._process)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<byway.Cluster at {self.address}>"


def start(
    workers: int = 1,
    devices_per_worker: int | None = None,
    *,
    slices: int = 1,
    platform: str = "cpu",
    worker_env: Mapping[str, str] | None = None,
    **options: object,
) -> Cluster:
    """Starts a private cluster on this machine and makes its devices JAX's.

    It takes the place of a cluster from an earlier `start` or `connect`, and ends with this process
    at the latest. `options` are the other cluster flags of `byway run`, with underscores, such as
    `memory_per_worker="8GiB"`.

    Raises:
        ClusterError: The cluster did not come up. The message says why.
    """
    named = dict(
        options,
        workers=workers,
        devices_per_worker=devices_per_worker,
        slices=slices,
        platform=platform,
    )
    flags = [f"--{k.replace('_', '-')}={v}" for k, v in named.items() if v is not None]
    flags += [f"--worker-env={name}={value}" for name, value in (worker_env or {}).items()]
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "byway", "up", "--attached", "--port=0", *flags],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
        start_new_session=True,
    )
    assert process.stdout is not None and process.stderr is not None
    last_lines: deque[str] = deque(maxlen=20)
    relay = threading.Thread(target=_relay, args=(process.stderr, last_lines), daemon=True)
    relay.start()
    try:
        with process.stdout as lines:
            ready = next((line for line in lines if line.startswith("ready ")), None)
        if ready is None:
            relay.join(timeout=1)
            raise _native.ClusterError("the cluster did not start:\n" + "".join(last_lines).strip())
        if _current is not None:
            _current.close()
    except BaseException:
        _stop(process)
        raise
    return Cluster(_normalize(ready.split()[1]), process)


def connect(address: str = "127.0.0.1") -> Cluster:
    """Makes the devices of a cluster that is up JAX's.

    It takes the place of a cluster from an earlier `start` or `connect`.

    Raises:
        ValueError: `address` is not `HOST`, `HOST:PORT` or `grpc://HOST:PORT`.
        ClusterError: No cluster answers there.
    """
    address = _normalize(address)
    # The JAX client would retry in silence for minutes.
    _native.Connection(address).close()
    inherited = None
    if _current is not None:
        if _current.address == address:
            inherited, _current._process = _current._process, None
        _current.close()
    return Cluster(address, inherited)


def status(address: str | None = None) -> dict[str, Any]:
    """The same as `byway status --json`, by default for the cluster that JAX uses.

    Raises:
        ClusterError: No cluster answers there.
    """
    if address is None:
        jax = sys.modules.get("jax")
        target = jax.config.read("jax_backend_target") if jax else None
        address = target or os.environ.get("JAX_BACKEND_TARGET") or "127.0.0.1"
    with closing(_native.Connection(address)) as connection:
        result: dict[str, Any] = json.loads(connection.call("status"))
    return result


def _normalize(address: str) -> str:
    host, port = _native.parse_address(address)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _relay(stream: IO[str], last_lines: deque[str]) -> None:
    """Passes the cluster's output through `sys.stderr`, which in a notebook is the cell."""
    with stream:
        for line in stream:
            last_lines.append(line)
            with suppress(OSError, ValueError):
                print(line, end="", file=sys.stderr, flush=True)


def _stop(process: "subprocess.Popen[str]") -> None:
    assert process.stdin is not None
    if not process.stdin.closed:
        # A line does what closing the pipe would do, also while a forked child holds it open.
        with suppress(OSError), process.stdin:
            process.stdin.write("stop\n")
    try:
        process.wait(timeout=10)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
