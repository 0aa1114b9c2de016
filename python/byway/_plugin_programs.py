"""Plugin programs: JSON with one key, which names a planner in `crates/server/src/plugins`."""

import base64
import json
from typing import Any

from jax.extend.ifrt_programs import ifrt_programs


def load(client: Any, plugin: str, request: dict[str, Any]) -> Any:
    return client.compile_ifrt_program(
        ifrt_programs.make_plugin_program(json.dumps({plugin: request})),
        ifrt_programs.make_plugin_compile_options(),
    )


def place(sharding: Any, ndim: int) -> dict[str, Any]:
    """A sharding as the planners read it."""
    hlo = sharding._to_xla_hlo_sharding(ndim).to_proto().SerializeToString()
    return {
        "devices": {"device_ids": [device.id for device in sharding._device_assignment]},
        "xla_hlo_sharding": base64.b64encode(hlo).decode(),
        "memory_kind": sharding.memory_kind,
    }
