"""`jax.experimental.colocated_python` on the workers."""

import logging
import os
import sys

import cloudpickle
import jax
import numpy as np
import pytest
from byway._patches import output
from jax.experimental import colocated_python
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

cloudpickle.register_pickle_by_value(sys.modules[__name__])


@pytest.fixture
def x(mesh):
    cpus = colocated_python.colocated_cpu_devices(mesh)
    return jax.device_put(np.arange(4, dtype=np.int32), NamedSharding(cpus, P(("w", "d"))))


def test_a_function_runs_in_the_worker_that_holds_each_shard(cluster, x):
    @colocated_python.colocated_python
    def where(x):
        pids = [jax.device_put(np.int32([os.getpid()]), s.device) for s in x.addressable_shards]
        return {"pid": jax.make_array_from_single_device_arrays(x.shape, x.sharding, pids)}, x + 1

    pids = [worker["pid"] for worker in cluster.status()["workers"]]
    for _ in range(2):
        found, more = where(x)
        assert found["pid"].tolist() == [pids[0], pids[0], pids[1], pids[1]]
        assert more.tolist() == [1, 2, 3, 4]


def test_an_instance_keeps_its_state_and_its_calls_their_order(x):
    @colocated_python.colocated_python_class
    class Counter:
        def __init__(self, start):
            self.count = start

        def add(self, x):
            self.count += 1
            return x + self.count

    first, second = Counter(0), Counter(100)
    results = [counter.add(x) for _ in range(10) for counter in (first, second)]
    assert [int(result[0]) for result in results] == [n + k for n in range(1, 11) for k in (0, 100)]


def test_an_exception_names_the_worker_and_the_session_goes_on(x):
    @colocated_python.colocated_python
    def fail_on_the_second(x):
        if x.addressable_shards[0].data[0] > 0:
            raise KeyError("no such shard")
        return x

    with pytest.raises(jax.errors.JaxRuntimeError, match="(?s)worker 1.*no such shard.*Traceback"):
        fail_on_the_second.specialize(out_specs_fn=lambda x: x)(x).block_until_ready()
    assert x.sum() == 6


def test_a_result_that_is_not_what_was_declared_is_an_error(x):
    cast = colocated_python.colocated_python(lambda x: x.astype(np.float32))
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"float32\[4\], not int32\[4\]"):
        cast.specialize(out_specs_fn=lambda x: x)(x).block_until_ready()


def test_the_scripts_logging_holds_in_a_function(x, capsys, monkeypatch):
    @colocated_python.colocated_python
    def report(x):
        for name in ("loader", "other"):
            logging.getLogger(name).info("reading")
        return x

    handler = logging.NullHandler()
    handler.setFormatter(logging.Formatter("<%(name)s %(message)s>"))
    monkeypatch.setattr(logging.root, "handlers", [handler, logging.Handler()])
    for level, count in ((logging.INFO, 2), (logging.NOTSET, 0)):
        logging.getLogger("loader").setLevel(level)
        report(x).block_until_ready()
        output.drain()
        said = capsys.readouterr().err
        assert said.count("<loader reading>") == count and "other" not in said
