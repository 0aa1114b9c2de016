"""Keeps a worker process in one slot, on the machine where a scheduler has put this one."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from contextlib import suppress

import byway
from byway._schedulers.plan import Plan, SchedulerError

# A worker that has lived so many seconds was not a failed replacement.
_SETTLED = 60
_LONGEST_PAUSE = 30
_LAST_LINES = 8

_CLIENT_VARIABLES = ("JAX_PLATFORMS", "JAX_BACKEND_TARGET", "BYWAY_ADDRESS")


class Supervisor:
    def __init__(self, plan: Plan, slot: int) -> None:
        self._plan, self._slot = plan, slot
        self._process: subprocess.Popen[str] | None = None
        self._leaving = threading.Event()
        # A file without a name, which nothing is left of however this process ends.
        self._secret = os.memfd_create("byway-credentials")
        os.fchmod(self._secret, 0o600)
        os.write(self._secret, plan.credentials.encode())
        self._credentials = f"/proc/self/fd/{self._secret}"

    def keep(self, share: tuple[int, int] = (0, 1)) -> None:
        """Returns when the cluster has ended. `share` is the worker's `--share`.

        Raises:
            SchedulerError: The slot is given up.
        """
        failures, is_first = 0, True
        while self._await_vacancy(is_first):
            began, is_first = time.monotonic(), False
            cause = self._run(share)
            if self._leaving.is_set() or (state := self._state()) is None:
                return
            if state == "missing":
                raise SchedulerError(f"worker {self._slot} did not start: {cause}")
            failures = 0 if time.monotonic() - began > _SETTLED else failures + 1
            if failures > self._plan.max_restarts or self._plan.max_restarts == 0:
                raise SchedulerError(f"worker {self._slot} is not replaced again: {cause}")
            self._leaving.wait(min(0.25 * 2**failures, _LONGEST_PAUSE))

    def end(self, pid: int) -> None:
        """Kills the worker and what it has started, if it is still this process."""
        if self._process is not None and self._process.pid == pid:
            with suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)

    def leave(self, number: signal.Signals) -> None:
        """Passes a signal to the worker, and starts no other."""
        self._leaving.set()
        if process := self._process:
            with suppress(ProcessLookupError):
                os.kill(process.pid, number)

    def _await_vacancy(self, must_answer: bool) -> bool:
        """The controller may not have noticed yet that the last worker is gone."""
        while not self._leaving.is_set():
            state = self._state(must_answer)
            if state not in ("up", "starting"):
                return state is not None
            self._leaving.wait(0.5)
        return False

    def _state(self, must_answer: bool = False) -> str | None:
        """That of the slot, or None if the controller is gone. A silent one may come back."""
        while not self._leaving.is_set():
            try:
                status = byway.status(self._plan.address, credentials=self._credentials)
            except byway.ClusterError as error:
                if must_answer:
                    raise SchedulerError(
                        f"worker {self._slot} on {os.uname().nodename} {error}; "
                        "--controller-host sets the address"
                    ) from None
                if "refused" in str(error):
                    break
                self._leaving.wait(1)
            else:
                return str(status["workers"][self._slot]["state"])
        return None

    def _run(self, share: tuple[int, int]) -> str:
        """Runs one process, and says how it ended."""
        flags = [f"--join={self._plan.address}", f"--slot={self._slot}", *self._plan.flags]
        flags += [f"--share={share[0]}/{share[1]}", f"--credentials={self._credentials}"]
        flags += ["--no-rejoin", "--join-timeout=10", f"--parent={os.getpid()}"]
        variables = {k: v for k, v in os.environ.items() if k not in _CLIENT_VARIABLES}
        process = self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "byway", "worker", *flags],
            env=variables | {"PYTHONUNBUFFERED": "1"} | dict(self._plan.variables),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            pass_fds=[self._secret],
            process_group=0,
        )
        lines: deque[str] = deque(maxlen=_LAST_LINES)
        # The worker sends its output to the controller by itself, but only once it has a slot.
        reader = threading.Thread(target=lines.extend, args=[process.stdout], daemon=True)
        reader.start()
        # Until it is reaped, its id is not given to another process.
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        reader.join(timeout=1)
        self.end(process.pid)
        self._process = None
        code = process.wait()
        how = f"exited with code {code}" if code >= 0 else f"was killed by signal {-code}"
        output = "".join(f"\n  {line.rstrip()}" for line in lines.copy())
        return f"its process on {os.uname().nodename} {how}" + (output and f"; it said:{output}")
