"""`byway run --worker-import`, which only the script can carry out: it has the modules."""

import os
from typing import Any

from byway import _modules
from byway._patches import backend


def adopt(client: Any) -> None:
    if backend.is_from_byway_run():
        for module in os.environ.get("BYWAY_WORKER_IMPORT", "").splitlines():
            _modules.of(client).import_on_workers(module)
