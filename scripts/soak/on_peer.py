"""The faults under multi-controller JAX: `on_peer SEED SECONDS`, in a namespace of its own.

A watchdog does what a job's launcher would. It starts all processes again at once if one has ended,
or if no step has finished within the timeout.

They do without JAX's compilation cache. On CPUs only the first process finds its programs there,
and its collectives then never meet those of the others.
"""

import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from benchmarks import isolation
from scripts.chaos.cluster import HANG_SECONDS, WORKERS, ChaosError

from . import faults
from .faults import TIMED_STEPS, TIMEOUT_SECONDS, WARM_UP_STEPS

# The namespace is new, so any port is free.
FIRST_PORT = 20000
POLL_SECONDS = 0.02


class Job:
    def __init__(self, folder: Path, arguments: Sequence[str]) -> None:
        self.loss_times: list[float] = []
        self.restarts = 0
        self.is_wanted = True
        self._folder, self._arguments = folder, arguments
        self._processes: list[subprocess.Popen[str]] = []
        # When the present processes have last finished a step, which may be an old one.
        self._stepped: float | None = None

    def pid_when_training(self, worker: int) -> int:
        self.wait_for_step(len(self.loss_times) + 1)
        return self._processes[worker].pid

    def wait_for_step(self, number: int) -> None:
        deadline = time.monotonic() + HANG_SECONDS
        while len(self.loss_times) < number:
            if time.monotonic() > deadline:
                raise ChaosError(f"multi-controller JAX did not reach step {number}")
            time.sleep(POLL_SECONDS)

    def keep_running(self) -> None:
        for self.restarts in itertools.count():
            self._stepped, began = None, time.monotonic()
            self._processes = [self._start(rank) for rank in range(WORKERS)]
            reader = threading.Thread(target=self._read, args=[self._processes[0].stdout])
            reader.start()
            while self.is_wanted and all(process.poll() is None for process in self._processes):
                deadline = (self._stepped or began + HANG_SECONDS) + TIMEOUT_SECONDS
                if time.monotonic() > deadline:
                    break
                time.sleep(POLL_SECONDS)
            for process in self._processes:
                process.kill()
                process.wait()
            reader.join()
            if not self.is_wanted:
                return

    def _start(self, rank: int) -> "subprocess.Popen[str]":
        command = [sys.executable, "-m", "scripts.soak.peer_training", str(rank)]
        command += [str(FIRST_PORT + self.restarts), *self._arguments]
        env = {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}
        with (self._folder / "peer.log").open("a") as log:
            stdout = subprocess.PIPE if rank == 0 else log
            return subprocess.Popen(
                command, stdout=stdout, stderr=log, text=True, env=os.environ | env
            )

    def _read(self, output: IO[str]) -> None:
        with output:
            # Gloo prints there too.
            for line in (line for line in output if line.startswith("loss ")):
                self._stepped = time.monotonic()
                # A step may have been saved and never printed.
                self.loss_times += [self._stepped] * (int(line.split()[1]) - len(self.loss_times))


@contextmanager
def running(folder: Path, *arguments: str) -> Iterator[Job]:
    job = Job(folder, arguments)
    watchdog = threading.Thread(target=job.keep_running)
    watchdog.start()
    try:
        yield job
    finally:
        job.is_wanted = False
        watchdog.join()


def main() -> None:
    isolation.require()
    folder, seconds = Path(os.environ["SOAK_FOLDER"]), float(sys.argv[2])
    with running(folder) as timed:
        timed.wait_for_step(WARM_UP_STEPS + TIMED_STEPS)
    step_seconds = faults.median_step(timed.loss_times)
    with running(folder, str(folder / "checkpoints")) as job:
        job.wait_for_step(WARM_UP_STEPS)
        goodput = faults.disturb(
            job, faults.schedule(int(sys.argv[1]), seconds), seconds, step_seconds
        )
    print(f"goodput of multi-controller JAX, which had {job.restarts} restarts: {goodput:.1%}")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        main()
    except ChaosError as error:
        sys.exit(f"error: {error}")
