"""Runs seeded random programs, and prints what each has observed as a line of JSON.

It imports nothing of byway, so that it runs natively too: `random_programs.py FOLDER FIRST LAST`.
A program moves a value in, works on it and moves it out, by routes that are drawn at random.
"""

import contextlib
import functools
import json
import os
import pickle
import random
import signal
import socket
import sys
import threading
import time
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import config
from jax.experimental import colocated_python, io_callback
from jax.experimental.multihost_utils import reached_preemption_sync_point
from jax.sharding import Mesh, NamedSharding, make_single_device_sharding
from jax.sharding import PartitionSpec as P

DTYPES = [
    "bool",
    "int8",
    "uint16",
    "int32",
    "int64",
    "uint64",
    "bfloat16",
    "float32",
    "float64",
    "complex64",
    "complex128",
]
SHAPES = [(), (4,), (4, 4)]
SCOPES = [
    functools.partial(jax.default_matmul_precision, "highest"),
    functools.partial(jax.numpy_rank_promotion, "warn"),
    functools.partial(jax.debug_infs, True),
]
# Each value is overwritten this often, and moved in again by the same route.
REPEATS = 6

same = jax.jit(lambda x: x)
donating = jax.jit(lambda x: x + x, donate_argnums=0)


def describe(value):
    value = np.asarray(value)
    return [value.dtype.name, value.shape, value.tobytes().hex()]


def settings():
    names = ["enable_x64", "default_matmul_precision", "numpy_rank_promotion"]
    return [getattr(jax.config, f"jax_{name}") for name in names]


def like(x):
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


class Program:
    def __init__(self, seed):
        self.rng, self.seen = random.Random(seed), []
        self.dtype, self.shape = jnp.dtype(self.rng.choice(DTYPES)), self.rng.choice(SHAPES)
        # Each way in comes up equally often, also among few seeds.
        ways_in = sorted(name for name in dir(self) if name.startswith("in_"))
        self.way_in = ways_in[seed % len(ways_in)]

    def run(self):
        with contextlib.ExitStack() as scopes:
            for scope in self.rng.sample(SCOPES, self.rng.randrange(3)):
                scopes.enter_context(scope())
            scopes.enter_context(jax.enable_x64(self.rng.random() < 0.6))
            # With this on, native JAX itself repeats the first value of an array without axes.
            is_in_cpp = self.rng.random() < 0.5 and self.shape != ()
            scopes.enter_context(config.use_cpp_shard_args(is_in_cpp))
            source, arrays = self.source(), []
            self.seen.append(self.way_in)
            move_in = getattr(self, self.way_in)(source)
            # Native JAX keeps an array object's 32-bit copy while a result aliases that, and
            # would use it again. So such a source comes as a new view of the same memory.
            is_narrowed = jax.dtypes.canonicalize_dtype(self.dtype) != self.dtype
            for _ in range(REPEATS):
                self.fill(source)
                arrays.append(move_in(source[...] if is_narrowed else source))
            self.fill(source)
            for _ in range(self.rng.randrange(3)):
                arrays.append(self.draw("then_")(arrays.pop()))
            if self.rng.random() < 0.6:
                scopes.close()
            way_out = self.draw("out_")
            self.seen += [[str(x.dtype), x.committed, way_out(x)] for x in arrays]
            jax.effects_barrier()

    def draw(self, prefix):
        name = self.rng.choice(sorted(name for name in dir(self) if name.startswith(prefix)))
        self.seen.append(name)
        return getattr(self, name)

    def source(self):
        """Natively JAX keeps using memory that is aligned to 64 bytes, so this is not."""
        size = int(np.prod(self.shape))
        raw = np.zeros(2 * size * self.dtype.itemsize + 128, np.uint8)
        start = (16 - raw.ctypes.data) % 64
        # An unpickled dtype, as from a loader's process, is not NumPy's own object.
        dtype = pickle.loads(pickle.dumps(self.dtype)) if self.rng.random() < 0.5 else self.dtype
        flat = raw[start : start + 2 * size * dtype.itemsize].view(dtype)
        is_strided = self.shape and self.way_in != "in_dlpack" and self.rng.random() < 0.3
        return (flat[::-2] if is_strided else flat[:size]).reshape(self.shape)

    def fill(self, source):
        """Wide types get values that do not fit 32 bits."""
        values = np.reshape([self.rng.randrange(100) for _ in range(source.size)], source.shape)
        extra = {"int64": 2**40, "uint64": 2**40, "float64": 2**-40, "complex128": 2**-40}
        source[...] = values + extra.get(self.dtype.name, 0)

    def sharding(self):
        devices = jax.devices(self.rng.choice([None, "cpu", jax.default_backend()]))
        if self.rng.random() < 0.5:
            return make_single_device_sharding(self.rng.choice(devices))
        axes = self.rng.choice([(), ("a",), (("a", "b"),), ("b", "a")])[: len(self.shape)]
        return NamedSharding(Mesh(np.reshape(devices, (2, 2)), ("a", "b")), P(*axes))

    def in_asarray(self, example):
        return jnp.asarray

    def in_device_put(self, example):
        sharding = self.sharding()
        return lambda x: jax.device_put({"x": x}, sharding)["x"]

    def in_shard_by_shard(self, example):
        sharding = self.sharding()
        return lambda x: jax.make_array_from_callback(self.shape, sharding, lambda i: x[*i, ...])

    def in_jit(self, example):
        # jaxlib takes a NumPy scalar and an array without axes for the same kind of argument.
        same(example[()])
        return same

    def in_jit_by_keyword(self, example):
        function = jax.jit(lambda n, *, b, a: b)
        return lambda x: function(1, b=x, a=jnp.zeros(()))

    def in_jit_with_shardings(self, example):
        return jax.jit(lambda x: x, in_shardings=self.sharding())

    def in_compiled(self, example):
        return functools.partial(jax.jit(lambda unused, x: x).lower(0, example).compile(), 0)

    def in_eager(self, example):
        return jnp.invert if self.dtype == bool else lambda x: jax.lax.add(x, x)

    def in_dlpack(self, example):
        return jnp.asarray if self.dtype == jnp.bfloat16 else jnp.from_dlpack

    def then_donate(self, x):
        return donating(x)

    def then_move(self, x):
        return jax.device_put(x, self.sharding())

    def then_debug_callback(self, x):
        function = jax.jit(lambda x: (jax.debug.callback(self.note, x, ordered=True), x)[1])
        return self.finished(function(self.on_one_device(x)))

    def then_pure_callback(self, x):
        function = jax.jit(lambda x: jax.pure_callback(self.note, like(x), x))
        return self.finished(function(self.on_one_device(x)))

    def then_io_callback(self, x):
        x = self.on_one_device(x)
        compiled = jax.jit(lambda x: io_callback(self.note, like(x), x)).lower(x).compile()
        with jax.numpy_rank_promotion("raise"):
            return self.finished(compiled(compiled(x)))

    def then_eager_callback(self, x):
        jax.debug.callback(self.note, x)
        return x

    def then_colocated(self, x):
        @colocated_python.colocated_python
        def work(x):
            flags = [jax.config.jax_enable_x64, jax.config.jax_numpy_rank_promotion == "warn"]
            return x, jax.device_put(np.int32(flags), x.sharding)

        x, flags = work(self.on_one_device(x))
        self.seen.append(describe(flags))
        return x

    def on_one_device(self, x):
        return jax.device_put(x, self.rng.choice(jax.devices()))

    def finished(self, x):
        jax.effects_barrier()
        return x.block_until_ready()

    def note(self, value):
        self.seen.append([describe(value), settings(), describe(jnp.zeros(()))])
        return value

    def out_asarray(self, x):
        return describe(np.asarray(x))

    def out_device_get(self, x):
        return describe(jax.device_get([x])[0])

    def out_shards(self, x):
        return [[shard.device.id, describe(shard.data)] for shard in x.addressable_shards]

    def out_buffer(self, x):
        shard = x.addressable_data(0)
        return describe(shard if x.dtype == jnp.bfloat16 else memoryview(shard))

    def out_dlpack(self, x):
        shard = x.addressable_data(0)
        return describe(shard if x.dtype == jnp.bfloat16 else np.from_dlpack(shard))

    def out_pickle(self, x):
        return describe(pickle.loads(pickle.dumps(x)))


def observe(seed):
    program = Program(seed)
    if program.rng.random() < 0.3:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(program.run).result()
    else:
        program.run()
    return program.seen


def move_tree(seed):
    """Moves many small arrays in and out together, some of them with equal shardings."""
    rng, leaves, shardings = random.Random(seed), [], []
    places = [Program(rng.getrandbits(32)) for _ in range(2)]
    places = [(place.shape, rng.choice([None, *[place.sharding()] * 4])) for place in places]
    with jax.enable_x64(rng.random() < 0.6):
        for _ in range(40):
            leaf, (shape, sharding) = Program(rng.getrandbits(32)), rng.choice(places)
            leaf.shape = shape + rng.choice([(), (), (), (3,), (0,), (2, 700)])
            leaf.fill(source := leaf.source())
            leaves.append(source if leaf.shape else rng.choice([source, source[()], 1.5, 7]))
            shardings.append(sharding)
        tree = jax.device_put(leaves, shardings)
        seen = [[repr(jax.typeof(x)), x.committed] for x in tree]
        seen += [
            [shard.device.id, digest(shard.data)] for x in tree for shard in x.addressable_shards
        ]
        fresh = [jax.device_put(leaves, shardings), []]
        for place in dict.fromkeys(shardings):
            fresh[1] += same([x for x, own in zip(tree, shardings, strict=True) if own is place])
    return seen + [[digest(x), x.flags.writeable] for x in jax.tree.leaves(jax.device_get(fresh))]


def move_large(seed):
    """Moves an array that is large enough for the direct ways in and out."""
    program = Program(seed)
    rng, program.shape = program.rng, (4, 4)
    sharding, dtype = program.sharding(), np.dtype(rng.choice(DTYPES))
    shape = 4, 4, (rng.choice([5, 64, 128]) << 16) // dtype.itemsize
    source = np.resize(np.arange(101).astype(dtype), shape)
    with jax.enable_x64(rng.random() < 0.6):
        x = jax.device_put(source, sharding)
        rng.choice([jax.copy_to_host_async, type(x).copy_to_host_async, id])(x)
        value = rng.choice([np.asarray, jax.device_get, lambda x: jax.device_get([x, 1])[0]])(x)
    seen = repr(jax.typeof(x)), x.committed, str(value.dtype), value.shape, value.flags.writeable
    return [*seen, zlib.crc32(value.tobytes())]


def digest(value):
    return zlib.crc32(json.dumps(describe(value)).encode())


def preempt():
    """The steps at which JAX and Orbax report a notice that has come before the first."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    jax.distributed.initialize(address, 1, 0, cluster_detection_method="deactivate")
    os.kill(os.getpid(), signal.SIGTERM)
    from orbax.checkpoint import multihost

    time.sleep(1.5)
    return [
        [reached_preemption_sync_point(n), multihost.reached_preemption(n)] for n in range(1, 5)
    ]


def fork():
    """A forked child calls a function that its parent has compiled."""
    value = np.arange(3, dtype=np.int32)
    same(value), same(value)
    if (child := os.fork()) == 0:
        signal.alarm(30)
        os._exit(int(np.asarray(same(value))[2]))
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), describe(same(value))


def leave_work(folder):
    """Starts work whose only result is files, from two threads, and does not wait for it."""

    def write(name, x):
        time.sleep(0.2)
        Path(folder, f"{name}-{int(x)}").touch()
        return x

    def start(name):
        call = colocated_python.colocated_python(functools.partial(write, f"colocated-{name}"))
        report = functools.partial(write, f"callback-{name}")
        step = jax.jit(lambda x: (jax.debug.callback(report, x), x + 1)[1])
        x = jax.device_put(0, jax.devices()[-1])
        for _ in range(3):
            x = step(call(x))

    start("main")
    threading.Thread(target=start, args=("thread",)).start()


def main(folder, first, last):
    warnings.simplefilter("ignore")
    print(json.dumps(["preemption", preempt()]))
    print(json.dumps(["fork", fork()]), flush=True)
    for seed in range(int(first), int(last)):
        print(json.dumps([seed, observe(seed)]), flush=True)
    for seed in range(int(first), int(last), 12):
        print(json.dumps([f"tree {seed}", move_tree(seed)]), flush=True)
    for seed in range(int(first), int(last), 9):
        print(json.dumps([f"large {seed}", move_large(seed)]), flush=True)
    leave_work(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
