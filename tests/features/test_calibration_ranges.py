"""Files of statistics, the ranges that follow from them, and `byway calibration show`."""

import json
import os
import pickle
import shutil

import jax
import numpy as np
import pytest
import qwix
from byway import calibration
from byway.calibration import Calibration, observe
from flax import linen as nn
from harness import BYWAY, ROOT, run

DATA = ROOT / "tests/data/calibration"
CASES = json.loads((DATA / "calibration.json").read_text())["cases"]
RANDOM = np.random.default_rng(0)
TENSORS = {
    "normal": RANDOM.normal(size=(20_000, 2)) * [1, 0.5],
    "outlier": np.append(RANDOM.laplace(size=200_000), 60).reshape(-1, 1),
    "relu": np.maximum(RANDOM.normal(size=(40_000, 1)), 0),
}


def calibrate(path, tensors, num_bins=512):
    with Calibration(path, num_bins=num_bins) as done:
        for name, values in tensors.items():
            observe(np.float32(values), name, axis=-1)
    return done.statistics()


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("calibration") / "my stats.pb"
    calibrate(path, TENSORS, num_bins=2048)
    return path


@pytest.mark.parametrize("name", CASES)
def test_the_files_of_tensorflow_give_its_ranges(name):
    case = CASES[name]
    statistics = calibration.load(DATA / case["file"])
    percentiles = {key: case[key] for key in ("min_percentile", "max_percentile")}
    assert len(case["ranges"]) == 6
    for method, expected in case["ranges"].items():
        key = "histogram" if "HISTOGRAM" in method else method.lower()
        for spelling in (method, method.lower(), f"CALIBRATION_METHOD_{method}"):
            found = statistics.range(key, spelling, **percentiles)
            assert found == pytest.approx(expected, rel=1e-6, abs=0), method


def test_a_folder_merges_repeated_names(tmp_path):
    first, second = np.float32([[1], [2]]), np.float32([[-300], [5]])
    calibrate(tmp_path / "first.pb", {"x": first, "y": first})
    calibrate(tmp_path / "second.PB", {"x": second})
    for name in ("normal_default.pb", "relu_spike.pb"):
        shutil.copy(DATA / name, tmp_path)
    (tmp_path / "never_ran_0.pb").touch()
    (tmp_path / "notes.txt").write_text("notes")
    (tmp_path / "._first.pb").write_text("left by macOS")
    merged = calibration.load(tmp_path)

    pooled = calibrate(None, {"x": [*first, *second]})["x"].histogram
    np.testing.assert_array_equal(merged["x"].histogram.counts, pooled.counts)
    np.testing.assert_array_equal(merged["x"].histogram.edges, pooled.edges)
    assert merged.range("x", "average_min_max") == (-149.5, 3.5)
    assert merged.range("y") == (1, 2)
    sizes = [CASES[name]["num_elements"] for name in ("normal_default", "relu_spike")]
    assert merged["histogram"].histogram.counts.sum() == sum(sizes)
    assert pickle.loads(pickle.dumps(merged)) == merged
    calibrate(tmp_path / "third.pb", {"x": [[1, 2]]})
    with pytest.raises(ValueError, match='"x" has 1 channels in one place and 2 in another'):
        calibration.load(tmp_path / "first.pb", tmp_path / "third.pb")


def test_flush_replaces_the_file_and_an_exception_leaves_it(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "link.pb").symlink_to("stats.pb")
    with pytest.raises(ZeroDivisionError), Calibration("~/link.pb") as done:
        assert not (tmp_path / "stats.pb").exists()
        assert len(done.flush()) == len(calibration.load("~/stats.pb")) == 0
        with open(tmp_path / "stats.pb", "rb") as old:
            before = old.read()
            observe(np.float32(1), "x")
            done.flush()
            assert os.pread(old.fileno(), 1000, 0) == before
        observe(np.float32(2), "x")
        raise ZeroDivisionError
    assert calibration.load("~/stats.pb").range("x") == (1, 1)
    assert sorted(os.listdir(tmp_path)) == ["link.pb", "stats.pb"]
    assert (tmp_path / "link.pb").is_symlink()


def test_statistics_outlive_a_write_that_fails(tmp_path):
    (tmp_path / "gone").mkdir()
    with pytest.raises(FileNotFoundError), Calibration(tmp_path / "gone" / "stats.pb") as done:
        observe(np.float32(1), "x")
        (tmp_path / "gone").rmdir()
    done.statistics().save(tmp_path / "stats.pb")
    assert calibration.load(tmp_path / "stats.pb").range("x") == (1, 1)


@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("missing/stats.pb", FileNotFoundError),
        ("missing/", FileNotFoundError),
        (".", IsADirectoryError),
        ("file/stats.pb", NotADirectoryError),
        ("n" * 300, OSError),
    ],
)
def test_an_unwritable_path_fails_on_entry(tmp_path, name, error):
    (tmp_path / "file").touch()
    with pytest.raises(error, match=f"cannot write {tmp_path}"):
        Calibration(f"{tmp_path}/{name}").__enter__()


def test_truncated_and_foreign_files_are_refused(tmp_path):
    bad = tmp_path / "bad.pb"
    calibrate(bad, {"a": [1, 2], "b": [3]}, num_bins=4)
    whole = bad.read_bytes()
    foreign = [b"some text\n", b"\x08\x01", b"\x0a\x03\x0a\x01x", b"\x10\x01", pickle.dumps({})]
    foreign += [(DATA / "calibration_inputs.npz").read_bytes(), bytes(64)]
    foreign += [(DATA / "heavy_tail.pb").read_bytes()[:-5]]
    for content in [whole[:length] for length in range(len(whole))] + foreign:
        bad.write_bytes(content)
        with pytest.raises(ValueError, match=r"cannot read .*bad\.pb: it is (cut short|empty)"):
            calibration.load(bad)
    bad.unlink()
    with pytest.raises(FileNotFoundError, match=r"bad\.pb"):
        calibration.load(bad)
    with pytest.raises(ValueError, match=r"has no \.pb file"):
        calibration.load(tmp_path)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"name": "rel"}, KeyError, '^no value .* "rel"; the names are "relu", "normal"'),
        ({"method": "best"}, ValueError, 'no method "best"; choose from min_max, '),
        ({"min_percentile": 60, "max_percentile": 40}, ValueError, "these are 60 and 40"),
        ({"min_percentile": 100}, ValueError, "percentiles must have"),
        ({"min_percentile": -1}, ValueError, "percentiles must have"),
        ({"max_percentile": 101}, ValueError, "percentiles must have"),
        ({"max_percentile": np.nan}, ValueError, "percentiles must have"),
        ({"num_bits": 1}, ValueError, "num_bits must be from 2 to 16"),
    ],
)
def test_bad_arguments(path, arguments, error, message):
    with pytest.raises(error, match=message):
        calibration.load(path).range(**{"name": "relu"} | arguments)


def test_a_method_whose_statistics_tensorflow_did_not_save():
    with pytest.raises(ValueError, match="lacks the statistics that this method needs"):
        calibration.load(DATA / "heavy_tail.pb").range("min_max", "histogram_percentile")


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("name", TENSORS)
def test_the_mse_range_quantizes_better_than_the_extremes(path, name, symmetric):
    def error(method):
        options = {"num_bits": 4, "symmetric": symmetric}
        low, high = calibration.load(path).range(name, method, **options)
        assert (low == -high) == symmetric
        quantizer = calibration.quantizer((low, high), **options)
        return np.mean((quantizer.dequantize(quantizer.quantize(values)) - values) ** 2)

    values = np.float32(TENSORS[name])
    assert error("histogram_mse_bruteforce") < 0.8 * error("min_max")


@pytest.mark.parametrize("symmetric", [False, True])
def test_entropy_clips_an_outlier_and_is_not_drawn_to_a_spike_at_zero(path, symmetric):
    statistics = calibration.load(path)
    low, high = statistics.range("outlier", "entropy", symmetric=symmetric)
    assert -15 < low < -6 and 6 < high < 15
    assert statistics.range("relu", "entropy", symmetric=symmetric).max > 3


def test_a_quantizer_keeps_zero_and_the_ends_of_its_range():
    for ends, bits in [((-1, 3), 8), ((2, 5), 4), ((-7, -1), 12), ((0, 0), 8)]:
        quantizer = calibration.quantizer(ends, num_bits=bits)
        levels = quantizer.quantize(np.float32([0, *ends, -1e9, 1e9]))
        assert levels[3:].tolist() == [-(2 ** (bits - 1)), 2 ** (bits - 1) - 1]
        restored = quantizer.dequantize(levels[:3])
        assert restored[0] == 0
        np.testing.assert_allclose(
            restored[1:], ends, atol=0.5 * max(ends[1], 0, -ends[0]) / 2 ** (bits - 1)
        )
    with pytest.raises(ValueError, match="min <= max"):
        calibration.quantizer((1, 0))


def test_each_channel_gets_a_scale(path):
    ranges = calibration.load(path).channel_ranges("normal", symmetric=True)
    quantizer = calibration.quantizer(ranges, symmetric=True)
    assert np.abs(quantizer.quantize(TENSORS["normal"])).max(0).tolist() == [127, 127]
    assert quantizer.zero_point.tolist() == [0, 0]


def test_a_qwix_rule_quantizes_to_the_range():
    model, x = nn.Dense(1, use_bias=False), np.float32([[-5], [0.5], [1], [9]])
    rule = calibration.qwix_rule((0.25, 2.0))
    quantized = qwix.quantize_model(model, qwix.QtProvider([rule]))
    found = jax.jit(quantized.apply)({"params": {"kernel": np.ones((1, 1), np.float32)}}, x)
    np.testing.assert_allclose(found[:, 0], [0, 0.5, 1, 2], atol=0.02)


def test_show_prints_every_range_and_a_plot(path):
    def show(*arguments, **options):
        return run([BYWAY, "calibration", "show", *arguments], **options)

    blocks = show(path, "--num-bits=4").stdout.strip().split("\n\n")
    assert [block.split()[0] for block in blocks] == list(TENSORS)
    assert "values: 40000" in blocks[0] and "█" in blocks[0]
    for method, line in zip(calibration.METHODS, blocks[0].splitlines()[-7:], strict=True):
        label, low, high, span = line.split()
        expected = calibration.load(path).range("normal", method, num_bits=4)
        assert (label, span[0], span[-1]) == (method, "├", "┤")
        assert (float(low), float(high)) == pytest.approx(expected, rel=1e-4)

    table = show(DATA / "tiny_by_hand.pb", "--name=min_max", "--no-plots").stdout
    assert table.split() == ["min_max", "method", "min", "max", "min_max", "-1.0000", "2.5000"]
    refused = show(DATA / "calibration.json", check=False)
    assert refused.returncode == 1
    assert "is not a file of calibration statistics" in refused.stderr
