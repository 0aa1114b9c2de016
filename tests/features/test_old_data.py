"""What an earlier release wrote still opens, whole."""

import numpy as np
import old_data
import pytest
from byway import calibration, safetensors
from checkpoint_trees import assert_same, restore
from harness import ROOT

OLD = ROOT / "tests/data/0.2.0"


@pytest.mark.parametrize("name", old_data.CHECKPOINTS)
def test_a_checkpoint(cluster, name):
    state = old_data.state()
    assert_same(restore(OLD / name, state), state)
    with pytest.warns(UserWarning, match="Sharding info"):
        assert_same(restore(OLD / name), state)


def test_a_safetensors_model(cluster):
    assert_same(safetensors.load(OLD / "safetensors"), old_data.tensors(), shardings=False)


def test_calibration_statistics():
    statistics, batch = calibration.load(OLD / "calibration.pb"), old_data.BATCH
    summary = statistics["x"]
    assert (summary.count, summary.batches) == (batch.size, 1)
    for method in ("min_max", "average_min_max"):
        assert statistics.range("x", method) == (batch.min(), batch.max())
    np.testing.assert_array_equal(summary.channels, [batch.min(0), batch.max(0)])
    counts, _ = np.histogram(batch, summary.histogram.edges)
    np.testing.assert_array_equal(summary.histogram.counts, counts)
