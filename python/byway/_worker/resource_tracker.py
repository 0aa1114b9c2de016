"""Lets `multiprocessing` clean up after a worker.

Its resource tracker removes shared memory and semaphores once the processes that used them have
ended. A worker is ended with its whole process group, so the tracker must not be in that.
"""

import subprocess
from collections.abc import Sequence
from multiprocessing import util
from typing import Any

_trackers: list["subprocess.Popen[bytes]"] = []


def keep_out_of_process_group() -> None:
    module: Any = util
    stock = module.spawnv_passfds

    def spawn(path: bytes, args: Sequence[Any], descriptors: Sequence[int]) -> Any:
        if "multiprocessing.resource_tracker" not in str(args[-1]):
            return stock(path, args, descriptors)
        _trackers.append(subprocess.Popen(args, pass_fds=descriptors, process_group=0))
        return _trackers[-1].pid

    module.spawnv_passfds = spawn
