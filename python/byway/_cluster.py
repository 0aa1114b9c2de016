"""Starting a cluster from Python, pointing this process's JAX at one, and asking for its status."""

import json
import os
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from typing import IO, Any, Self

from byway import _native

type _Path = str | os.PathLike[str]

_current: "Cluster | None" = None


class Cluster:
    """The cluster that this process's JAX uses, until `close` or the end of a `with` block.

    Attributes:
        address: The controller, as `HOST:PORT`.
    """

    def __init__(
        self,
        address: str,
        process: "subprocess.Popen[str] | None" = None,
        tunnel: str | None = None,
    ) -> None:
        global _current
        # Under `byway run` this installs the patches, which must not find `backend` half imported.
        import jax  # noqa: F401

        from byway._patches import backend

        self.address = address
        self._target = tunnel or address
        self._process = process
        self._owner = os.getpid()
        try:
            self._restore = backend.switch_to(self._target)
        except BaseException:
            self._stop()
            raise
        _current = self

    def status(self) -> dict[str, Any]:
        """The same as `byway status --json`."""
        return _status(self._target, None)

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
        from byway._patches import backend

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
    slices: int | None = None,
    platform: str = "cpu",
    worker_env: Mapping[str, str] | None = None,
    worker_import: str | Iterable[str] = (),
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
    modules = [worker_import] if isinstance(worker_import, str) else worker_import
    flags += [f"--worker-import={module}" for module in modules]
    return Cluster(*_attach("up", flags, "the cluster did not start"))


def _attach(command: str, flags: list[str], failure: str) -> tuple[str, "subprocess.Popen[str]"]:
    """Starts a `byway` command that ends with this process, in place of the current cluster."""
    process = subprocess.Popen(
        [sys.executable, *_native.attached_arguments(command), *flags],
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
            ready = next(filter(None, map(_native.ready_address, lines)), None)
        if ready is None:
            relay.join(timeout=1)
            raise _native.ClusterError(f"{failure}:\n" + "".join(last_lines).strip())
        if _current is not None:
            _current.close()
    except BaseException:
        _stop(process)
        raise
    return ready, process


def connect(address: str = "127.0.0.1", *, credentials: _Path | None = None) -> Cluster:
    """Makes the devices of a cluster that is up JAX's.

    It takes the place of a cluster from an earlier `start` or `connect`. An address beyond
    loopback takes `credentials`: the file from `byway credentials create`, by default the one that
    `BYWAY_CREDENTIALS` names.

    Raises:
        ValueError: `address` is not `HOST`, `HOST:PORT` or `grpc://HOST:PORT`.
        ClusterError: No cluster answers there, or it does not let this process in.
    """
    address, file = _normalize(address), _file(credentials)
    # The JAX client would retry in silence for minutes.
    with closing(_native.Connection(address, file)) as connection:
        needs_tunnel = connection.is_encrypted()
    if needs_tunnel:
        flags = [f"--credentials={file}", address]
        tunnel, process = _attach("tunnel", flags, "the tunnel did not open")
        return Cluster(address, process, tunnel)
    inherited = None
    if _current is not None:
        if _current._target == address:
            inherited, _current._process = _current._process, None
        _current.close()
    return Cluster(address, inherited)


def status(address: str | None = None, *, credentials: _Path | None = None) -> dict[str, Any]:
    """The same as `byway status --json`, by default for the cluster that JAX uses.

    `credentials` are as for `connect`.

    Raises:
        ClusterError: No cluster answers there, or it does not let this process in.
    """
    if address is None:
        jax = sys.modules.get("jax")
        target = jax.config.read("jax_backend_target") if jax else None
        if target := target or os.environ.get("JAX_BACKEND_TARGET"):
            # What JAX can reach takes no credentials.
            return _status(target, _file(credentials) if credentials else None)
    elif _current is not None and credentials is None and _current.address == _normalize(address):
        return _current.status()
    return _status("127.0.0.1" if address is None else address, _file(credentials))


def _status(address: str, credentials: str | None) -> dict[str, Any]:
    with closing(_native.Connection(address, credentials)) as connection:
        result: dict[str, Any] = json.loads(connection.status())
    return result


def _file(credentials: _Path | None) -> str | None:
    path = credentials or os.environ.get("BYWAY_CREDENTIALS")
    return os.path.expanduser(path) if path else None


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
        with suppress(OSError), process.stdin:
            print(_native.STOP_LINE, file=process.stdin)
    try:
        process.wait(timeout=10)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
