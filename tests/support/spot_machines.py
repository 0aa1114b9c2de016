"""A controller whose workers are started and preempted by hand, and a script to run on it."""

import contextlib
import sys
import threading

import byway
import numpy as np
from harness import BYWAY, background, code, eventually

SIZE = 1 << 16

# It knows nothing of byway, and trains until its stdin closes or it is told of a preemption.
TRAINING = f"""
    import itertools, select, sys
    import jax, numpy as np
    from jax.experimental.multihost_utils import reached_preemption_sync_point
    rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "x"), jax.P("x"))
    frozen = jax.device_put(np.arange({SIZE}, dtype=np.uint32), rows)
    state = frozen * np.uint32(sys.argv[1])

    @jax.jit(donate_argnums=0, out_shardings=(rows, None))
    def step(state, frozen, batch):
        state = state * 31 + frozen + (state >> 7).sum() + batch
        return state, (state ^ frozen).sum()

    for number in itertools.count():
        state, total = step(state, frozen, np.uint32(number))
        print(int(total), flush=True)
        if reached_preemption_sync_point(number):
            sys.exit("told of a preemption")
        if select.select([sys.stdin], [], [], 0.02)[0]:
            break
"""


class Script:
    """A running `TRAINING`."""

    def __init__(self, process, seed, errors):
        self.process, self.totals, self._seed, self._errors = process, [], seed, errors
        self._reader = threading.Thread(target=lambda: self.totals.extend(map(int, process.stdout)))
        self._reader.start()

    def advance(self, steps=5):
        goal = len(self.totals) + steps
        eventually(lambda: len(self.totals) >= goal or self.process.poll() is not None, 180)
        assert len(self.totals) >= goal, self._errors.read_text()

    def ending(self):
        """Its exit code and stderr. All that it has printed must be right, however it has ended."""
        status = self.process.wait(180)
        self._reader.join()
        frozen = np.arange(SIZE, dtype=np.uint32)
        state = frozen * np.uint32(self._seed)
        for number, total in enumerate(self.totals):
            state = state * 31 + frozen + (state >> 7).sum(dtype=np.uint32) + np.uint32(number)
            assert total == (state ^ frozen).sum(dtype=np.uint32), f"step {number}"
        return status, self._errors.read_text()

    def finish(self):
        self.advance()
        self.process.stdin.close()
        status, errors = self.ending()
        assert status == 0, errors


class Machines:
    def __init__(self, stack, folder, workers, flags, env):
        self._stack, self._folder, self._env, self._log = stack, folder, env, folder / "controller"
        command = [BYWAY, "controller", "--listen=127.0.0.1:0", f"--workers={workers}", *flags]
        self.controller = self._start(command, self._log)
        self.address = eventually(lambda: self.log().split()[3:4], 120)[0]
        self._count = 0

    def log(self):
        return self._log.read_text()

    def status(self):
        return byway.status(self.address)

    def worker(self, *flags, wrapper=(), **options):
        """Each is in a failure domain of its own, as on a new machine."""
        self._count += 1
        name = f"machine-{self._count}"
        command = [BYWAY, "worker", f"--join={self.address}", f"--failure-domain={name}", *flags]
        return self._start([*wrapper, *command], self._folder / name, **options)

    def run(self, args, name):
        command = [BYWAY, "run", "--connect", self.address, "--", sys.executable, *args]
        return self._start(command, self._folder / name)

    def script(self, seed):
        name = f"script-{seed}"
        return Script(self.run([*code(TRAINING), seed], name), seed, self._folder / name)

    def wait_until_up(self, count):
        def is_so():
            return sum(worker["state"] == "up" for worker in self.status()["workers"]) == count

        eventually(is_so, 180)

    def wait_for_all_clients(self, field):
        """Until this field of each client's recovery is true."""
        eventually(lambda: all(c["recovery"][field] for c in self.status()["clients"]), 120)

    def _start(self, command, log, **options):
        errors = self._stack.enter_context(log.open("w"))
        return self._stack.enter_context(background(command, self._env, stderr=errors, **options))


@contextlib.contextmanager
def machines(folder, workers, flags, env=None):
    with contextlib.ExitStack() as stack:
        yield Machines(stack, folder, workers, flags, env)


def preempt(*workers):
    """Returns once they have exited by themselves."""
    for worker in workers:
        worker.terminate()
    assert [worker.wait(120) for worker in workers] == [0] * len(workers)


def shares(folder):
    """The files of shares in a `--snapshot-dir`."""
    return sorted(folder.glob("byway-*/[0-9]*"))
