"""A script's modules, kernels and output, on workers that have joined and cannot see its files."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import textwrap

import byway
import jax
import pytest
from harness import BYWAY, background, byway_run, code, eventually, run

KERNEL = """
    #include "xla/ffi/api/ffi.h"
    namespace ffi = xla::ffi;
    static ffi::Error Triple(ffi::Buffer<ffi::F32> x, ffi::ResultBuffer<ffi::F32> y) {
      for (size_t i = 0; i < x.element_count(); ++i) y->typed_data()[i] = 3 * x.typed_data()[i];
      return ffi::Error::Success();
    }
    XLA_FFI_DEFINE_HANDLER_SYMBOL(
        triple, Triple, ffi::Ffi::Bind().Arg<ffi::Buffer<ffi::F32>>().Ret<ffi::Buffer<ffi::F32>>());
"""

KERNELS = """
    import ctypes, pathlib, jax
    library = ctypes.cdll.LoadLibrary(pathlib.Path(__file__).parent / "build" / "triple.so")
    jax.ffi.register_ffi_target("triple", jax.ffi.pycapsule(library.triple))
"""

PRELUDE = """
import os, sys, byway, jax, numpy as np
from jax.experimental.colocated_python import colocated_python
mesh = jax.sharding.Mesh(np.array(jax.devices()), "x")
x = jax.device_put(np.arange(4, dtype=np.float32), jax.NamedSharding(mesh, jax.P("x")))

def remotely(function):
    return colocated_python(function).specialize(out_specs_fn=lambda x: x)(x).tolist()

def triple():
    call = lambda x: jax.ffi.ffi_call("triple", jax.ShapeDtypeStruct(x.shape, x.dtype))(x)
    rows = jax.P("x")
    return jax.jit(jax.shard_map(call, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False))

def error(function, *args):
    try:
        jax.block_until_ready(function(*args))
    except Exception as error:
        return " ".join(str(error).split())
"""


def build_kernel(project):
    (project / "build").mkdir()
    (project / "build/triple.cc").write_text(textwrap.dedent(KERNEL))
    (project / "kernels.py").write_text(textwrap.dedent(KERNELS))
    flags = ["-std=c++17", "-shared", "-fPIC", "-w", f"-I{jax.ffi.include_dir()}"]
    run(["c++", *flags, "triple.cc", "-o", "triple.so"], cwd=project / "build")


class Joined:
    """`byway controller` and two workers, each with a mount namespace if the machine allows it."""

    def __init__(self, stack, project, logs):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.address = f"127.0.0.1:{probe.getsockname()[1]}"
        self.project, self.logs, self._stack = project, logs, stack
        hide = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', project]
        self.is_apart = run([*hide, "true"], check=False).returncode == 0
        self._prefix = hide if self.is_apart else []
        command = [BYWAY, "controller", f"--listen={self.address}", "--workers=2"]
        controller = stack.enter_context(background(command, env={"BYWAY_LOG_DIR": str(logs)}))
        self.join(), self.join()
        assert controller.stdout.readline().startswith("ready")

    def join(self):
        command = [*self._prefix, BYWAY, "worker", f"--join={self.address}", "--no-rejoin"]
        self._stack.enter_context(background(command, env={"TMPDIR": str(self.logs)}))

    def replace(self, worker):
        def state():
            return byway.status(self.address)["workers"][worker]["state"]

        eventually(lambda: state() == "lost")
        self.join()
        eventually(lambda: state() == "up", seconds=120)

    def write(self, name, text):
        (self.project / name).parent.mkdir(exist_ok=True)
        (self.project / name).write_text(textwrap.dedent(text))

    def command(self, script, *flags):
        self.write("train.py", PRELUDE + textwrap.dedent(script))
        python = [sys.executable, "-B", "-u", self.project / "train.py"]
        return [BYWAY, "run", f"--connect={self.address}", *flags, "--", *python]


@pytest.fixture(scope="module")
def joined(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Joined(stack, tmp_path_factory.mktemp("project"), tmp_path_factory.mktemp("logs"))


def test_a_file_is_imported_whatever_its_name(joined):
    joined.write("set-up 2.py", "import os\nos.environ['SET_UP'] = '7'")
    script = "print(remotely(lambda x: x + int(os.environ['SET_UP'])))"
    done = run(joined.command(script, f"--worker-import={joined.project}/set-up 2.py"))
    assert done.stdout == "[7.0, 8.0, 9.0, 10.0]\n"


def test_a_scripts_modules_are_imported_as_they_are_in_each_run(joined):
    joined.write("model/__init__.py", "from .layers import scale")
    joined.write("model/layers.py", "FACTOR = 2\ndef scale(x):\n    return x * FACTOR")
    joined.write("extras/offset.txt", "10")
    joined.write(
        "extras/lazy.py",
        "import pathlib\nOFFSET = int((pathlib.Path(__file__).parent / 'offset.txt').read_text())",
    )
    joined.write("broken.py", "import no_such_package")
    script = """
        import importlib, pathlib, threading, model
        def shift(x):
            from extras.lazy import OFFSET
            return x + OFFSET
        print(remotely(model.scale), remotely(shift))
        print(remotely(lambda x, path=__file__: x * 0 + os.path.exists(path)))
        print(error(remotely, lambda x: importlib.import_module("broken")))
        print(error(byway.import_on_workers, "broken"))
        lock = threading.Lock()
        def locked(x):
            return lock and x
        print(error(colocated_python(locked), x))
        layers = pathlib.Path(model.layers.__file__)
        layers.write_text(layers.read_text().replace("2", "33"))
        importlib.reload(model.layers)
        print(remotely(model.layers.scale))
        layers.write_text(layers.read_text().replace("33", "5"))
    """
    first, visible, *errors, reloaded = run(joined.command(script)).stdout.splitlines()
    assert first == "[0.0, 2.0, 4.0, 6.0] [10.0, 11.0, 12.0, 13.0]"
    assert visible == str([float(not joined.is_apart)] * 4)
    missing = "ModuleNotFoundError: No module named 'no_such_package'"
    assert "failed on worker" in errors[0] and missing in errors[0] and "broken.py" in errors[0]
    assert errors[1].startswith(f"worker 0 cannot import broken: {missing}")
    assert errors[2] == "cannot send locked to workers 0, 1: cannot pickle '_thread.lock' object"
    assert reloaded == "[0.0, 33.0, 66.0, 99.0]"
    again = run(joined.command("import model; print(remotely(model.scale))"))
    assert again.stdout == "[0.0, 5.0, 10.0, 15.0]\n"


def test_a_kernel_runs_sharded_before_and_after_a_worker_is_replaced(joined):
    build_kernel(joined.project)
    script = """
        import kernels
        compiled = triple()
        print(error(compiled, x))
        byway.import_on_workers(kernels)
        print(compiled(x))
        input()
        x = jax.device_put(np.ones(4, np.float32), x.sharding)
        print(compiled(x), triple()(jax.numpy.tile(x, 2)))
    """
    with background(joined.command(script)) as client:
        missing = client.stdout.readline()
        assert "triple" in missing and "--worker-import" in missing
        assert client.stdout.readline() == "[0. 3. 6. 9.]\n"
        os.kill(byway.status(joined.address)["workers"][1]["pid"], signal.SIGKILL)
        joined.replace(1)
        assert client.communicate("\n")[0] == "[3. 3. 3. 3.] [3. 3. 3. 3. 3. 3. 3. 3.]\n"
    again = run(joined.command("print(triple()(x))", "--worker-import=kernels"))
    assert again.stdout == "[0. 3. 6. 9.]\n"


def test_output_reaches_its_own_client_the_lost_workers_error_and_the_logs(joined):
    script = """
        def speak(x):
            print("first\\nsecond", end="")
            return x
        def crash(x):
            if x.addressable_shards[0].data[0] > 0:
                os.write(2, b"out of luck\\n")
                os.abort()
            return x
        remotely(speak)
        input()
        print(error(remotely, crash))
    """
    logs = [BYWAY, "logs", joined.address, "--worker=1"]
    bystander = [BYWAY, "run", f"--connect={joined.address}", sys.executable]
    bystander += code("import jax; print(jax.device_count(), flush=True); input()")
    with (
        background(bystander, stderr=subprocess.PIPE) as other,
        contextlib.ExitStack() as stack,
    ):
        other.stdout.readline()
        client = stack.enter_context(background(joined.command(script), stderr=subprocess.PIPE))
        spoken = sorted(client.stderr.readline() for _ in range(4))
        assert spoken == [f"[worker {n}] {word}\n" for n in (0, 1) for word in ("first", "second")]
        assert other.communicate("\n") == ("", "")
        follower = stack.enter_context(background([*logs, "--follow", "-n1"]))
        assert follower.stdout.readline() == "[worker 1] second\n"
        print(file=client.stdin, flush=True)
        joined.replace(1)
        lost, printed = client.communicate()
        assert "DATA_LOSS: worker 1" in lost and "first second out of luck byway could not" in lost
        assert printed == "[worker 1] out of luck\n"
        assert follower.stdout.readline() == printed
        assert "was lost" in follower.stdout.readline()
    kept = run(logs).stdout
    assert "[worker 1] first\n[worker 1] second\n[worker 1] out of luck\n" in kept
    assert run([BYWAY, "logs", joined.logs, "--worker=1"]).stdout == kept
    assert "no worker 2" in run([*logs[:-1], "--worker=2"], check=False).stderr


def test_a_private_cluster_shows_each_line_once_and_its_log_outlives_it(tmp_path):
    script = PRELUDE + "remotely(lambda x: (print('python'), os.write(1, b'native\\n'), x)[-1])"
    variables = {"BYWAY_LOG_DIR": str(tmp_path)}
    nothing = run([BYWAY, "logs"], env=variables, check=False)
    assert nothing.returncode == 1 and f"no cluster has left logs in {tmp_path}" in nothing.stderr
    shown = byway_run(["-c", script], workers=1, devices=1, env=variables).stderr
    assert sorted(shown.splitlines()) == ["[worker 0] native", "[worker 0] python"]
    kept = run([BYWAY, "logs", "--follow"], env=variables).stdout
    assert sorted(kept.splitlines()) == sorted(shown.splitlines())
