"""`jax.debug.print`, `pure_callback` and `io_callback`, which the stock client cannot compile.

The callables stay here, and the compile options name them. Workers run stand-ins that send each
call to a queue on the controller, from which threads of this process take and answer it.

Natively the callbacks of a program on one device run in the thread that has launched it, and so
under that thread's settings, such as `enable_x64`. Those of a program on several devices run in
threads of XLA's, under the global settings. Both are the same here.
"""

import contextvars
import dataclasses
import itertools
import os
import pickle
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

import jax
import numpy as np
from jax._src import config, dispatch
from jaxlib import _jax

from byway import _buffer_callbacks, _native, _threads
from byway._patches import backend, platforms

_queues: "weakref.WeakKeyDictionary[Any, _CallbackQueue]" = weakref.WeakKeyDictionary()
_opening = threading.Lock()


@dataclasses.dataclass(eq=False)
class _Group:
    """The callbacks of one executable, and what they see of the thread that launched it last."""

    callbacks: Sequence[Callable[..., Any]]
    settings: dict[Any, Any] = dataclasses.field(default_factory=dict)
    context: contextvars.Context = dataclasses.field(default_factory=contextvars.Context)
    last_launch: Any = None


@dataclasses.dataclass
class _PureToken:
    """The token of a launch whose callbacks are all pure. Natively their error is raised once, by
    the call. Here `jax.effects_barrier` raises it, unless reading a result has done so."""

    token: Any
    session: _native.Session

    def block_until_ready(self) -> None:
        try:
            self.token.block_until_ready()
        except jax.errors.JaxRuntimeError as error:
            with suppress(_native.ClusterError):
                if self.session.was_shown(str(error)):
                    return
            raise


# By the executable's `id`, since it takes no weak reference.
_groups: "weakref.WeakValueDictionary[int, _Group]" = weakref.WeakValueDictionary()


def pure_callback_impl(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """JAX calls this for a callback outside `jit` too, which also computes on the local CPU."""
    with platforms.on_local_cpu():
        return stock(*args, **kwargs)


io_callback_impl = debug_callback_impl = pure_callback_impl


def compile_with(
    client: Any, callbacks: Sequence[Callable[..., Any]], load: Callable[[Any], Any], options: Any
) -> Any:
    """Calls `load` with options that name these callbacks."""
    queue, group = _queue_of(client), _Group(tuple(callbacks))
    number = queue.add(group)
    try:
        named = _jax.CompileOptions.ParseFromString(options.SerializeAsString())
        name = f"{queue.id}:{number}:{len(callbacks)}"
        named.env_option_overrides = [*options.env_option_overrides, ("byway_callbacks", name)]
        executable = load(named)
    except BaseException:
        queue.forget(number)
        raise
    _groups[id(executable)] = group
    return executable


@contextmanager
def launching(launcher: Any) -> Iterator[None]:
    """Has the callbacks of the launch in this block run under this thread's settings."""
    executable = launcher.xla_executable
    group, devices = _groups.get(id(executable)), executable.local_devices()
    if group is None or len(devices) > 1:
        yield
        return
    settings = {state: state.value for state in config.config_states.values()}
    # It would name a device of the cluster, on which a callback cannot compute.
    del settings[config.default_device]
    context = contextvars.copy_context()
    if not (_is_same(settings, group.settings) and _is_same(context, group.context)):
        if group.last_launch is not None:
            with suppress(jax.errors.JaxRuntimeError):
                _threads.interruptibly(group.last_launch.block_until_ready)
        group.settings, group.context = settings, context
    tokens: dict[Any, Any] = dispatch.runtime_tokens.output_runtime_tokens
    earlier = tokens.get(devices[0])
    yield
    group.last_launch = tokens[devices[0]]
    if not (launcher.has_unordered_effects or launcher.ordered_effects):
        # It has a place of its own, so that it does not hide the error of an earlier effect.
        session = backend.session_of(executable.client)
        tokens[devices[0], "pure"] = _PureToken(tokens.pop(devices[0]), session)
        if earlier is not None:
            tokens[devices[0]] = earlier


def is_in_callback() -> bool:
    """Whether this thread is running a callback of a program on the cluster."""
    return bool(_jax.get_execution_stream_id() == _native.CALLBACK_STREAM)


def _is_same(one: Any, other: Any) -> bool:
    return len(one) == len(other) and all(key in other and other[key] is one[key] for key in one)


def _queue_of(client: Any) -> "_CallbackQueue":
    with _opening:
        if client not in _queues:
            _queues[client] = queue = _CallbackQueue(backend.session_of(client).address)
            weakref.finalize(client, queue.close).atexit = False
        return _queues[client]


class _CallbackQueue:
    """One backend's callbacks. A thread always waits for the next call, since one callback may
    wait for another."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._owner = _native.Connection(address)
        self._pid = os.getpid()
        self.id = self._owner.open_callback_queue()
        self._groups: dict[int, _Group] = {}
        self._numbers = itertools.count()
        self._idle = threading.Semaphore(0)
        self._start_thread()

    def add(self, group: _Group) -> int:
        number = next(self._numbers)
        self._groups[number] = group
        return number

    def forget(self, number: int) -> None:
        self._groups.pop(number, None)

    def close(self) -> None:
        if os.getpid() == self._pid:
            self._owner.close()

    def _start_thread(self) -> None:
        _threads.start("callbacks", self._serve)

    def _serve(self) -> None:
        # By this the controller knows, and refuses, a launch that would wait for its own callback.
        _jax.set_execution_stream_id(_native.CALLBACK_STREAM)
        with suppress(_native.ClusterError), closing(_native.Connection(self._address)) as link:
            while True:
                number, body = link.take_callback(self.id)
                if body is None:
                    # The group's executable is gone, and its last launch has ended.
                    self.forget(number)
                    continue
                if not self._idle.acquire(blocking=False):
                    self._start_thread()
                answer, is_void = self._run(body)
                self._idle.release()
                link.answer_callback(self.id, number, answer, is_void)

    def _run(self, call: bytes) -> tuple[bytes, bool]:
        """The answer, and whether the callback has succeeded and returned no arrays."""
        try:
            number, index, args = pickle.loads(call)
            group = self._groups[number]
            with ExitStack() as scopes:
                scopes.enter_context(platforms.on_local_cpu())
                scopes.enter_context(jax.default_device(platforms.local_cpu()))
                for state, value in group.settings.items():
                    if state.value is not value:
                        scopes.enter_context(state(value))
                results = group.context.copy().run(group.callbacks[index], *args)
            results = _buffer_callbacks.outputs(args) or results
            arrays = [x if x is None else np.asarray(x) for x in results]
            return pickle.dumps((None, arrays)), all(x is None for x in arrays)
        except BaseException:  # noqa: BLE001
            return pickle.dumps((traceback.format_exc(), None)), False
