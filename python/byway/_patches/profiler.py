"""`jax.profiler` traces only its own process. This makes it trace the cluster with it.

The patch sits below JAX's functions, where they call jaxlib, since pathwaysutils replaces those.
"""

import json
import logging
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from jax._src import xla_bridge
from jax._src.profiler import ProfileData, ProfileOptions
from jaxlib import _profiler  # type: ignore[attr-defined]

from byway import _native
from byway._patches import backend

_log = logging.getLogger("byway")

_FORWARDED = (
    "host_tracer_level",
    "python_tracer_level",
    "enable_hlo_proto",
    "include_dataset_ops",
    "duration_ms",
    "advanced_configuration",
)
_CLOCK_SAMPLES = 16


def profiler(_: object) -> "_Jaxlib":
    return _Jaxlib()


class _Jaxlib:
    """`jaxlib._profiler` as `jax.profiler` sees it."""

    def __getattr__(self, name: str) -> Any:
        return getattr(_profiler, name)

    def ProfilerSession(self, options: Any) -> Any:
        address = backend.address_of(xla_bridge.get_backend())
        # JAX's own sessions, for profile-guided compilation, come with jaxlib's class of options.
        if address is None or not isinstance(options, ProfileOptions):
            return _profiler.ProfilerSession(options)
        return _Session(address, options)

    def export_to_xprof(self, data: Any, log_dir: str, session_id: str = "") -> None:
        if isinstance(data, _Data):
            data.session.save(log_dir, session_id)
        else:
            _profiler.export_to_xprof(data, log_dir, session_id=session_id)


class _Clock(NamedTuple):
    """A reading of the controller's clock. Of several, the least is the most exact."""

    error_ns: int
    offset_ns: int
    origin_ns: int
    run: str


class _Session:
    """A trace of this process and the cluster. The cluster's ends if the connection closes."""

    def __init__(self, address: str, options: Any) -> None:
        self._session_id = options.session_id
        self._xspace: bytes | None = None
        self._files: list[tuple[str, bytes]] = []
        self._connection = _native.Connection(address)
        self._owns_cluster = not is_pathwaysutils_tracing()
        try:
            if self._owns_cluster:
                settings = {name: getattr(options, name) for name in _FORWARDED}
                self._connection.start_profile(json.dumps(settings))
            self._clock = min(self._read_clock() for _ in range(_CLOCK_SAMPLES))
            self._own = _profiler.ProfilerSession(options)
        except BaseException:
            self._connection.close()
            raise

    def stop(self) -> bytes:
        """Gives this process's trace. JAX cannot start another until this has returned."""
        with closing(self._connection):
            if self._xspace is None:
                error, offset, origin, _ = self._clock
                self._xspace = _native.align_profile(self._own.stop(), origin, offset, error)
                if self._owns_cluster:
                    self._collect()
        return self._xspace

    def stop_and_get_profile_data(self) -> Any:
        data = _Data(self.stop())
        data.session = self
        return data

    def stop_and_export(self, log_dir: str) -> None:
        self.stop()
        self.save(log_dir, self._session_id)

    def save(self, log_dir: str, session_id: str) -> None:
        # jaxlib converts this process's trace for Perfetto, but does not say where it put it.
        with tempfile.TemporaryDirectory() as staging:
            self._own.export(self.stop(), staging)
            own = [(path.name, path.read_bytes()) for path in Path(staging).glob("*/*/*/*")]
        run = session_id or self._clock.run or None
        _native.save_profile(log_dir, run, own + self._files)

    def _collect(self) -> None:
        try:
            self._files, warnings = self._connection.stop_profile()
        except _native.ClusterError as error:
            warnings = [f"the profile has only this process's file: {error}"]
        for warning in warnings:
            _log.warning("%s", warning)

    def _read_clock(self) -> _Clock:
        asked, asked_at = time.monotonic_ns(), time.time_ns()
        now, origin, run = self._connection.profile_clock()
        error = (time.monotonic_ns() - asked) // 2
        return _Clock(error, asked_at + error - now, origin, run or "")


class _Data(ProfileData):  # type: ignore[misc]
    """This process's planes, with the session that has the files of the others."""

    session: _Session


def is_pathwaysutils_tracing() -> bool:
    """It starts the cluster's trace itself, and then calls JAX for that of this process."""
    state = getattr(sys.modules.get("pathwaysutils.profiling"), "_profile_state", None)
    return getattr(state, "executable", None) is not None
