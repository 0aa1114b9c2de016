"""Real TensorFlow reads a file of ours. `make test-calibration-tensorflow` runs this."""

import json

import jax
import numpy as np
from byway import calibration
from harness import ROOT, code, run
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks import tensorflow

READER = """
    import json, sys
    from tensorflow.compiler.mlir.quantization.stablehlo import quantization_config_pb2 as config
    from tensorflow.compiler.mlir.quantization.tensorflow.calibrator import (
        calibration_algorithm, calibration_statistics_pb2)

    with open(sys.argv[1], "rb") as file:
        stored = calibration_statistics_pb2.CalibrationStatisticsMap.FromString(file.read())

    def derive(statistics, method):
        options = config.CalibrationOptions(
            calibration_method=f"CALIBRATION_METHOD_{method.upper()}",
            calibration_parameters={"min_percentile": 0.001, "max_percentile": 99.999})
        return calibration_algorithm.get_min_max_value(statistics, options)

    print(json.dumps({
        name: {method: derive(statistics, method) for method in sys.argv[2:]}
        for name, statistics in stored.statistics.items()}))
"""


def test_tensorflow_derives_the_same_ranges(mesh, tmp_path):
    random, path, methods = np.random.default_rng(0), tmp_path / "stats.pb", calibration.METHODS[:6]

    @jax.jit
    def model(x):
        tensors = {"tails": x, "relu": jax.nn.relu(x), "gelu": jax.nn.gelu(x), "far": x + 1000}
        tensors |= {"steps": x.round(), "mirrored": abs(x) * np.resize([1, -1], x.shape[1])}
        for name, tensor in tensors.items():
            calibration.observe(tensor, name, axis=-1)

    with calibration.Calibration(path, num_bins=256):
        for scale in (1, 3, 0.5):
            batch = np.float32(random.standard_t(4, (256, 512)) * scale)
            model(jax.device_put(batch, NamedSharding(mesh, P("w", "d"))))

    command = tensorflow.command([*code(READER), str(path), *methods])
    theirs, ours = json.loads(run(command, cwd=ROOT).stdout), calibration.load(path)
    assert len(theirs) == 6
    for name in ours:
        for method in methods:
            expected = theirs[name][method]
            np.testing.assert_allclose(ours.range(name, method), expected, 1e-6, 0, False, name)
