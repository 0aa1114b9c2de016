"""Keeps a worker's or a spare's process running where a scheduler has put this one.

Without spares, the supervisor's number is the slot of all its processes. With spares, only the
first process asks for a slot, and the later ones take whichever falls free.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from contextlib import suppress

import byway
from byway._schedulers.plan import Order, Plan, SchedulerError

# A worker that has lived so many seconds was not a failed replacement.
_SETTLED = 60
_LONGEST_PAUSE = 30
_LAST_LINES = 8

# How many seconds a worker that has been let go gets to exit.
_EXIT_TIMEOUT = 10

_CLIENT_VARIABLES = ("JAX_PLATFORMS", "JAX_BACKEND_TARGET", "BYWAY_ADDRESS")


class Supervisor:
    def __init__(self, plan: Plan, number: int) -> None:
        self._plan, self._number = plan, number
        self._name = f"worker {number}" if number < plan.workers else "a spare"
        self._share = (0, 1)
        # The process that runs, and then its successor, if that has been started early.
        self._processes: list[_Process] = []
        # A signal handler may interrupt the thread that holds it.
        self._lock = threading.RLock()
        self._leaving = threading.Event()
        # A file without a name, which nothing is left of however this process ends.
        self._secret = os.memfd_create("byway-credentials")
        os.fchmod(self._secret, 0o600)
        os.write(self._secret, plan.credentials.encode())
        self._credentials = f"/proc/self/fd/{self._secret}"

    def keep(self, share: tuple[int, int] = (0, 1)) -> None:
        """Returns when the cluster has ended. `share` is the worker's `--share`.

        Raises:
            SchedulerError: No further process is started.
        """
        self._share, failures, state = share, 0, self._state(must_answer=True)
        while state is not None and (process := self._next_process(state)):
            cause = process.wait()
            with self._lock:
                self._processes.remove(process)
            if self._leaving.is_set() or (state := self._state()) is None:
                break
            if state == "missing":
                raise SchedulerError(f"{self._name} did not start: {cause}")
            is_well = process.code == 0 or time.monotonic() - process.began > _SETTLED
            failures = 0 if is_well else failures + 1
            if failures > self._plan.max_restarts or self._plan.max_restarts == 0:
                who = "a worker" if self._plan.spares else self._name
                raise SchedulerError(f"{who} is not replaced again: {cause}")
            if not self._processes:
                self._leaving.wait(min(0.25 * 2**failures, _LONGEST_PAUSE))
        for process in self._processes.copy():
            process.wait()

    def obey(self, order: Order) -> None:
        """Carries out an order about one of its processes, which may take long.

        Raises:
            SchedulerError: The successor that was asked for will not come.
        """
        verb, _, pid = order
        process = next((own for own in self._processes.copy() if own.pid == pid), None)
        if verb == "succeed":
            self._succeed(process)
        elif process is not None:
            process.has_ended.wait(_EXIT_TIMEOUT if verb == "release" else 0)
            process.kill()

    def leave(self, number: signal.Signals) -> None:
        """Passes a signal to its processes, and starts no other."""
        with self._lock:
            self._leaving.set()
            for process in self._processes:
                process.send(number)

    def is_leaving(self) -> bool:
        return self._leaving.is_set()

    def _succeed(self, old: "_Process | None") -> None:
        host = os.uname().nodename
        with self._lock:
            if self._leaving.is_set() or self._processes != [old]:
                raise SchedulerError(f"no successor can be started on {host}")
            successor = self._start(is_first=False)
        # The kernel kills a worker when the thread that has started it ends.
        cause = successor.wait()
        with self._lock:
            if self._processes == [old, successor]:
                self._processes.pop()
                raise SchedulerError(f"a successor did not start: {cause}")

    def _next_process(self, state: str) -> "_Process | None":
        with self._lock:
            if self._leaving.is_set():
                return None
            is_first = state in ("missing", "forming")
            return self._processes[0] if self._processes else self._start(is_first)

    def _state(self, must_answer: bool = False) -> str | None:
        """That of its first slot, or None if the controller is gone. A silent one may come back."""
        while not self._leaving.is_set():
            try:
                status = byway.status(self._plan.address, credentials=self._credentials)
            except byway.ClusterError as error:
                if must_answer:
                    raise SchedulerError(
                        f"{self._name} on {os.uname().nodename} {error}; "
                        "--controller-host sets the address"
                    ) from None
                if "refused" in str(error):
                    break
                self._leaving.wait(1)
            else:
                if self._number >= self._plan.workers:
                    return "spare"
                slot = status["workers"][self._number]
                is_forming = slot["state"] != "missing" and not slot["device_ids"]
                return "forming" if is_forming else str(slot["state"])
        return None

    def _start(self, is_first: bool) -> "_Process":
        plan, (index, count) = self._plan, self._share
        place = f"--slot={self._number}" if is_first or not plan.spares else "--spare"
        flags = [f"--join={plan.address}", place, f"--supervisor={self._number}", *plan.flags]
        flags += [f"--share={index}/{count}", f"--credentials={self._credentials}"]
        flags += ["--no-rejoin", "--join-timeout=10", f"--parent={os.getpid()}"]
        variables = {k: v for k, v in os.environ.items() if k not in _CLIENT_VARIABLES}
        variables |= {"PYTHONUNBUFFERED": "1"} | dict(plan.variables)
        self._processes.append(process := _Process(flags, variables, self._secret))
        return process


class _Process:
    """A `byway worker`, with all that it starts."""

    def __init__(self, flags: list[str], variables: dict[str, str], secret: int) -> None:
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", "byway", "worker", *flags],
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            pass_fds=[secret],
            process_group=0,
        )
        self.pid, self.began, self.code = self._child.pid, time.monotonic(), 0
        self.has_ended = threading.Event()
        self._lines: deque[str] = deque(maxlen=_LAST_LINES)
        threading.Thread(target=self._follow, daemon=True).start()

    def wait(self) -> str:
        """Says how it ended."""
        self.has_ended.wait()
        code = self.code
        how = f"exited with code {code}" if code >= 0 else f"was killed by signal {-code}"
        output = "".join(f"\n  {line.rstrip()}" for line in self._lines.copy())
        return f"its process on {os.uname().nodename} {how}" + (output and f"; it said:{output}")

    def send(self, number: signal.Signals) -> None:
        if not self.has_ended.is_set():
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self) -> None:
        if not self.has_ended.is_set():
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)

    def _follow(self) -> None:
        # The worker sends its output to the controller by itself, but only once it has a slot.
        reader = threading.Thread(target=self._lines.extend, args=[self._child.stdout], daemon=True)
        reader.start()
        # Until it is reaped, its id is not given to another process.
        os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
        reader.join(timeout=1)
        self.kill()
        self.code = self._child.wait()
        self.has_ended.set()
