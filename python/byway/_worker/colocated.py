"""Runs the functions of `jax.experimental.colocated_python` on a worker.

They see an ordinary JAX whose CPU backend has all the cluster's devices, of which this worker's are
addressable. That backend is not the engine's, so their arrays and caches last through epochs.
"""

import contextlib
import contextvars
import ctypes
import dataclasses
import gc
import importlib
import os
import pickle
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental.colocated_python import func_backend, obj_backend, serialization
from jax.extend import backend

from byway import _logging, _native
from byway._envelope import Envelope, Settings, applied
from byway._worker import engine, resource_tracker, shards
from byway._worker.modules import Importer
from byway._worker.output import Output
from byway._worker.shards import Lease, Spec

# A shard's type, the cluster's id of its device, and its bytes or its strings.
type Shard = tuple[Spec, int, _native.SharedBytes | list[bytes]]


@dataclasses.dataclass
class _Session:
    number: int
    functions: dict[int, tuple[Settings, Any]] = dataclasses.field(default_factory=dict)
    # Its keys in JAX's process-wide stores of instances and of results.
    objects: set[int] = dataclasses.field(default_factory=set)
    results: set[int] = dataclasses.field(default_factory=set)
    # The threads that run its functions, each with the number of interrupts before its call.
    threads: dict[int, int] = dataclasses.field(default_factory=dict)


_caller: contextvars.ContextVar[_Session | None] = contextvars.ContextVar("caller", default=None)


class Host:
    """All sessions' functions and objects on this worker. There is one in a process."""

    def __init__(self, place: _native.Place, send: Callable[[int, list[str]], None]) -> None:
        self._place = place
        self._sessions: dict[int, _Session] = {}
        self._importing = threading.RLock()
        self._interrupting = threading.Lock()
        self._importer = Importer(place, _calling_session)
        self._output = Output(send, _calling_session)
        resource_tracker.keep_out_of_process_group()
        # A worker may have been started under `byway run`, and is no client of that cluster.
        os.environ.pop("BYWAY_ADDRESS", None)
        client = engine.make_client(place)
        self._devices = sorted(client.devices(), key=lambda device: device.id)
        backend.register_backend_factory("cpu", lambda: client)
        jax.config.update("jax_platforms", "cpu")
        self._translate_device_ids()
        self._track_state()

    def call(
        self,
        session_number: int,
        interrupts: int,
        code: tuple[int, bytes | None],
        logging: bytes,
        inputs: list[list[Shard]],
        output_devices: list[list[int]],
    ) -> list[list[Lease | list[bytes]]]:
        """`code` is the function's number, and its pickle unless this worker has had that."""
        function, pickled = code
        with _explained(""), self._serving(session_number) as session:
            with self._importing:
                if logging:
                    _logging.apply(pickle.loads(logging))
                if function not in session.functions:
                    if pickled is None:
                        raise _native.ClusterError("DATA_LOSS: it was meant for an earlier worker")
                    settings, contents = self._open(session, pickled)
                    with applied(settings):
                        session.functions[function] = settings, serialization._deserialize(contents)
                self._importer.give_turn(session.number)
            settings, (fun, in_tree, in_specs, _, out_specs, _) = session.functions[function]
            is_wide = any(_needs_x64(spec.dtype) for spec in (*in_specs, *out_specs))
            with applied(settings), jax.enable_x64(is_wide or jax.config.jax_enable_x64):
                args, kwargs = in_tree.unflatten(map(self._to_array, in_specs, inputs))
                with self._interruptible(session, interrupts):
                    results = jax.tree.leaves(fun(*args, **kwargs))
            if len(results) != len(out_specs):
                raise ValueError(f"it returned {len(results)} arrays, not {len(out_specs)}")
            return list(map(self._to_shards, results, out_specs, output_devices))

    def import_local(self, name: str) -> None:
        """Imports a module that is installed here or is in the current folder, or a `.py` file."""
        is_path = name.endswith(".py") or os.sep in name
        path = Path(name).expanduser().absolute()
        folder = str(path.parent if is_path else Path.cwd())
        with _explained(f"cannot import {name} for --worker-import: "), self._importing:
            sys.path.insert(0, folder)
            try:
                importlib.import_module(path.stem if is_path else name)
            finally:
                sys.path.remove(folder)

    def import_shipped(self, session_number: int, request: bytes) -> None:
        name = Envelope.decode(request).contents.decode()
        failure = f"worker {self._place.worker} cannot import {name}: "
        with _explained(failure), self._serving(session_number) as session, self._importing:
            settings, _ = self._open(session, request)
            with applied(settings):
                importlib.import_module(name)

    def drop(self, session: int, function: int) -> None:
        if known := self._sessions.get(session):
            known.functions.pop(function, None)
            gc.collect()

    def interrupt(self, session: int, count: int) -> None:
        """Raises `KeyboardInterrupt` in the calls from before the session's `count`th interrupt."""
        if known := self._sessions.get(session):
            with self._interrupting:
                for thread in [thread for thread, own in known.threads.items() if own < count]:
                    del known.threads[thread]
                    _raise_in(thread, ctypes.py_object(KeyboardInterrupt))

    def end_session(self, number: int) -> None:
        self.interrupt(number, sys.maxsize)
        if session := self._sessions.pop(number, None):
            session.functions.clear()
            gc.collect()
            for key in session.objects:
                obj_backend.SINGLETON_OBJECT_STORE._storage.pop(key, None)
            for key in session.results:
                func_backend.SINGLETON_RESULT_STORE._storage.pop(key, None)
            with self._importing:
                self._importer.end_session(number)
            gc.collect()

    def _open(self, session: _Session, encoded: bytes) -> tuple[Settings, bytes]:
        settings, manifest, contents = Envelope.decode(encoded)
        if manifest is not None:
            self._importer.learn(session.number, manifest)
            self._importer.give_turn(session.number)
        return settings, contents

    @contextlib.contextmanager
    def _serving(self, number: int) -> Iterator[_Session]:
        session = self._sessions.setdefault(number, _Session(number))
        token = _caller.set(session)
        try:
            yield session
        finally:
            self._output.end_line()
            _caller.reset(token)

    @contextlib.contextmanager
    def _interruptible(self, session: _Session, interrupts: int) -> Iterator[None]:
        thread = threading.get_ident()
        with self._interrupting:
            session.threads[thread] = interrupts
        try:
            yield
        finally:
            with self._interrupting:
                session.threads.pop(thread, None)
                _raise_in(thread, None)

    def _to_array(self, spec: jax.ShapeDtypeStruct, parts: list[Shard]) -> jax.Array:
        arrays = []
        for shard_spec, device, data in parts:
            if isinstance(data, list):
                strings = np.array([text.decode() for text in data], np.dtypes.StringDType())
                value = strings.reshape(shard_spec[1])
            else:
                value = shards.view(shard_spec, data)
            memory = spec.sharding.memory_kind
            place = jax.sharding.SingleDeviceSharding(self._devices[device], memory_kind=memory)
            arrays.append(jax.device_put(value, place))
        return jax.make_array_from_single_device_arrays(
            spec.shape, spec.sharding, arrays, dtype=spec.dtype
        )

    def _to_shards(
        self, result: Any, spec: jax.ShapeDtypeStruct, devices: list[int]
    ) -> list[Lease | list[bytes]]:
        if not isinstance(result, jax.Array):
            raise TypeError(f"it returned a {type(result).__name__}, not a jax.Array")
        if (result.shape, result.dtype) != (spec.shape, spec.dtype):
            got, wanted = (f"{x.dtype}{list(x.shape)}" for x in (result, spec))
            raise ValueError(f"it returned {got}, not {wanted}")
        held = {shard.device: shard for shard in result.addressable_shards}
        indices = spec.sharding.devices_indices_map(spec.shape)
        leases: list[Lease | list[bytes]] = []
        for device in (self._devices[number] for number in devices):
            if device not in held or held[device].index != indices[device]:
                raise ValueError(f"it returned an array on {result.sharding}, not {spec.sharding}")
            value = np.asarray(held[device].data)
            is_text = isinstance(value.dtype, np.dtypes.StringDType)
            leases.append([s.encode() for s in value.flat] if is_text else shards.lend_copy(value))
        return leases

    def _translate_device_ids(self) -> None:
        """Pickles name devices by the client's ids, which are not XLA's ids here."""
        module: Any = serialization
        by_id = dict(enumerate(self._devices))
        id_of = {device: number for number, device in by_id.items()}.__getitem__
        ids_of = np.vectorize(id_of, otypes=[int])
        module._get_cpu_device_map = lambda: by_id
        module._reduce_mesh = lambda mesh: (
            module._unreduce_mesh,
            (ids_of(mesh.devices), mesh.axis_names, mesh.axis_types),
        )
        module._reduce_device_list = lambda devices: (
            module._unreduce_device_list,
            ([id_of(device) for device in devices],),
        )
        module._reduce_single_device_sharding = lambda sharding: (
            module._unreduce_single_device_sharding,
            (id_of(*sharding.device_set), sharding.memory_kind),
        )

    def _track_state(self) -> None:
        """Notes whose each stored instance and result is, and makes no lost instance afresh."""
        objects: Any = obj_backend.SINGLETON_OBJECT_STORE
        results: Any = func_backend.SINGLETON_RESULT_STORE
        get_or_create, push = objects.get_or_create, results.push

        def claim_and_create(key: int, initializer: Callable[[], Any]) -> Any:
            session = _caller.get()
            if session is not None and key not in session.objects:
                self._place.claim(session.number, key)
                session.objects.add(key)
            return get_or_create(key, initializer)

        def note_and_push(key: int, arrays: Any) -> None:
            if session := _caller.get():
                session.results.add(key)
            # That of a call which was interrupted, and is now made again.
            results._storage.pop(key, None)
            push(key, arrays)

        objects.get_or_create, results.push = claim_and_create, note_and_push


def _calling_session() -> int | None:
    session = _caller.get()
    return None if session is None else session.number


@contextlib.contextmanager
def _explained(prefix: str) -> Iterator[None]:
    """Only an exception's text reaches the user, so its traceback is put there."""
    try:
        yield
    except _native.ClusterError:
        raise
    except BaseException as error:  # noqa: BLE001
        report = traceback.TracebackException.from_exception(error)
        summary = next(line for line in report.format_exception_only() if line[0] != " ").strip()
        is_own = (frame.filename in (__file__, contextlib.__file__) for frame in report.stack)
        report.stack[:] = [
            frame for frame, own in zip(report.stack, is_own, strict=True) if not own
        ]
        raise RuntimeError(f"{prefix}{summary}\n\n{''.join(report.format())}") from None


def _raise_in(thread: int, exception: object) -> None:
    """It is raised when the thread next runs Python. `None` takes it back."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), exception)


def _needs_x64(dtype: np.dtype[Any]) -> bool:
    return dtype.name in ("float64", "int64", "uint64", "complex128")
