"""The launches that go through Python: the first of each program, and all that have effects."""

from collections.abc import Callable
from typing import Any

from byway._patches import backend, callbacks, pacing


def call(stock: Callable[..., Any], self: Any, *args: Any) -> Any:
    client = self.xla_executable.client
    if backend.address_of(client) is None:
        return stock(self, *args)
    pacing.before_launch(client)
    if not self.has_host_callbacks:
        return stock(self, *args)
    with callbacks.launching(self):
        return stock(self, *args)
