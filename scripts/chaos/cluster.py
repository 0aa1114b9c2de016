"""A cluster, and the training script as it runs there."""

import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import byway

BYWAY = str(Path(sys.executable).with_name("byway"))
TRAINING = Path(__file__).with_name("training.py")
WORKERS = 3
HANG_SECONDS = 180

type Status = dict[str, Any]


class ChaosError(Exception):
    """The script has failed or hangs."""


class Run:
    """The training script on a cluster of its own. Both write their messages to `log`."""

    def __init__(self, address: str, script: "subprocess.Popen[str]", folder: Path) -> None:
        self.checkpoints, self.log = folder / "checkpoints", folder / "log"
        # The step and value of each line that the script has printed, by the line's first word.
        self.lines: dict[str, list[tuple[int, str]]] = defaultdict(list)
        self.loss_times: list[float] = []
        self._address, self._script, self._stop_file = address, script, folder / "stop"
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @property
    def steps(self) -> int:
        return len(self.loss_times)

    def status(self) -> Status:
        return byway.status(self._address)

    def wait_for(self, what: str, is_so: Callable[[Status], bool], poll: float = 0.02) -> Status:
        """The first status that passes the test, while the script runs."""
        deadline = time.monotonic() + HANG_SECONDS
        while not ((status := self.status())["clients"] and is_so(status)):
            if self._script.poll() is not None:
                raise ChaosError(f"the script ended with status {self._script.returncode}")
            if time.monotonic() > deadline:
                raise ChaosError(f"waited {HANG_SECONDS} s for {what}: {status}")
            time.sleep(poll)
        return status

    def wait_for_steps(self, count: int) -> Status:
        goal = self.steps + count
        return self.wait_for(f"step {goal}", lambda _: self.steps >= goal)

    def stop(self) -> None:
        """Has the script end after its present step."""
        self._stop_file.touch()

    def finish(self) -> None:
        """Waits for the script's end, for as long as it takes steps."""
        steps = -1
        while self._reader.is_alive():
            if self.steps == steps:
                raise ChaosError(f"the script hangs after step {steps}: {self.status()}")
            steps = self.steps
            self._reader.join(HANG_SECONDS)
        if code := self._script.wait(HANG_SECONDS):
            raise ChaosError(f"the script ended with status {code}")

    def _read(self) -> None:
        assert self._script.stdout
        for line in self._script.stdout:
            kind, step, value = line.split()
            self.lines[kind].append((int(step), value))
            if kind == "loss":
                self.loss_times.append(time.monotonic())


@contextmanager
def train(
    folder: Path, flags: Sequence[str], steps: int | None = None, script: Sequence[str] = ()
) -> Iterator[Run]:
    """Starts a cluster with these flags, and trains there for so many steps or until stopped.

    `script` is the command of another script that takes the same flags and prints the same lines.
    """
    folder.mkdir()
    up = [BYWAY, "up", "--port=0", f"--workers={WORKERS}", *flags]
    with _process(up, folder / "log") as cluster:
        assert cluster.stdout
        if not (ready := cluster.stdout.readline().split()):
            raise ChaosError("the cluster did not start")
        end = f"--steps={steps}" if steps else f"--stop-file={folder / 'stop'}"
        script = script or [sys.executable, str(TRAINING), str(folder / "checkpoints")]
        command = [BYWAY, "run", "--connect", ready[-1], "--", *script, end]
        with _process(command, folder / "log") as process:
            yield Run(ready[-1], process, folder)


@contextmanager
def _process(command: Sequence[str], log: Path) -> Iterator["subprocess.Popen[str]"]:
    with (
        log.open("a") as messages,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=messages, text=True) as process,
    ):
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()
