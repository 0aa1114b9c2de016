"""`jax.debug.print`, `pure_callback` and `io_callback`, which the stock client cannot compile.

The callables stay here, and the compile options name them. Workers run stand-ins that send each
call to a mailbox on the controller, from which threads of this process take and answer it.
"""

import itertools
import os
import pickle
import struct
import threading
import traceback
import weakref
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from typing import Any

import numpy as np
from jax._src import compiler
from jaxlib import _jax

from byway import _buffer_callbacks, _native
from byway._mends import backend

_NUMBER = struct.Struct("<Q")

_mailboxes: "weakref.WeakKeyDictionary[Any, _Mailbox]" = weakref.WeakKeyDictionary()
_opening = threading.Lock()


def install() -> None:
    stock = compiler.backend_compile_and_load

    def compile_and_load(
        backend: Any,
        module: Any,
        executable_devices: Any,
        options: Any,
        host_callbacks: Sequence[Any],
    ) -> Any:
        mailbox = _mailbox_of(backend) if host_callbacks else None
        if mailbox is None:
            return stock(backend, module, executable_devices, options, host_callbacks)
        group = mailbox.add(host_callbacks)
        try:
            named = _jax.CompileOptions.ParseFromString(options.SerializeAsString())
            name = f"{mailbox.id}:{group}:{len(host_callbacks)}"
            named.env_option_overrides = [*options.env_option_overrides, ("byway_callbacks", name)]
            return stock(backend, module, executable_devices, named, ())
        except BaseException:
            mailbox.forget(group)
            raise

    compiler.backend_compile_and_load = compile_and_load


def is_in_callback() -> bool:
    """Whether this thread is running a callback of a program on the cluster."""
    return bool(_jax.get_execution_stream_id() == _native.CALLBACK_STREAM)


def _mailbox_of(client: Any) -> "_Mailbox | None":
    address = backend.address_of(client)
    if address is None:
        return None
    with _opening:
        if client not in _mailboxes:
            _mailboxes[client] = mailbox = _Mailbox(address)
            weakref.finalize(client, mailbox.close).atexit = False
        return _mailboxes[client]


class _Mailbox:
    """One backend's callbacks. A thread always waits for the next call, since one callback may
    wait for another."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._owner = _native.Connection(address)
        self._pid = os.getpid()
        self._name = self._owner.call("mailbox.open")
        self.id: int = _NUMBER.unpack(self._name)[0]
        self._groups: dict[int, Sequence[Callable[..., Any]]] = {}
        self._numbers = itertools.count()
        self._idle = threading.Semaphore(0)
        self._start_thread()

    def add(self, callbacks: Sequence[Callable[..., Any]]) -> int:
        group = next(self._numbers)
        self._groups[group] = tuple(callbacks)
        return group

    def forget(self, group: int) -> None:
        self._groups.pop(group, None)

    def close(self) -> None:
        if os.getpid() == self._pid:
            self._owner.close()

    def _start_thread(self) -> None:
        threading.Thread(target=self._serve, name="byway-callbacks", daemon=True).start()

    def _serve(self) -> None:
        # By this the controller knows, and refuses, a launch that would wait for its own callback.
        _jax.set_execution_stream_id(_native.CALLBACK_STREAM)
        with suppress(_native.ClusterError), closing(_native.Connection(self._address)) as link:
            while True:
                letter = link.call("mailbox.take", self._name)
                number, body = letter[: _NUMBER.size], memoryview(letter)[_NUMBER.size :]
                if not any(number):
                    # The group's executable is gone, and its last launch has ended.
                    self.forget(*_NUMBER.unpack(body))
                    continue
                if not self._idle.acquire(blocking=False):
                    self._start_thread()
                answer = self._run(body)
                self._idle.release()
                link.call("mailbox.answer", self._name + number + answer)

    def _run(self, call: memoryview) -> bytes:
        try:
            group, index, args = pickle.loads(call)
            results = self._groups[group][index](*args)
            results = _buffer_callbacks.outputs(args) or results
            return pickle.dumps((None, [x if x is None else np.asarray(x) for x in results]))
        except BaseException:  # noqa: BLE001
            return pickle.dumps((traceback.format_exc(), None))
