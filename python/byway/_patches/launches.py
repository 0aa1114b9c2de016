"""The launches that go through Python: the first of each program, and all that have effects."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from byway._patches import backend, callbacks, pacing, scalars


def call(stock: Callable[..., Any], self: Any, *args: Any) -> Any:
    client = self.xla_executable.client
    if backend.address_of(client) is None:
        return stock(self, *args)
    pacing.before_launch(client)
    with callbacks.launching(self) if self.has_host_callbacks else nullcontext():
        results = stock(self, *args)
    scalars.after_launch(results)
    return results
