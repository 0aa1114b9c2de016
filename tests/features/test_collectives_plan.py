"""Packs are TensorFlow's, applied to each dtype."""

import json

import numpy as np
import pytest
from byway.collectives import Hints, plan
from harness import ROOT
from jax import ShapeDtypeStruct, export

# The packs that TensorFlow's all-reduce was seen to make of tensors of one dtype.
CASES = json.loads((ROOT / "tests/data/tensorflow_packs.json").read_text())["cases"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_packs_are_those_of_tensorflow(case):
    (unknown,) = export.symbolic_shape("n")
    leaves = [
        ShapeDtypeStruct([unknown if n is None else n for n in shape], dtype)
        for dtype, shape in case["tensors"]
    ]
    assert plan(leaves, Hints(case["bytes_per_pack"])) == case["packs"]


def test_each_dtype_has_its_own_packs():
    leaves = [np.zeros(16 // np.dtype(t).itemsize, t) for t in ["f4", "i2", "f4", "f4", "i2"]]
    assert plan(leaves, Hints(16)) == [[4, 1], [3, 2], [0]]
    assert plan(leaves) == [[4, 1], [3, 2, 0]]


def test_indices_are_those_of_the_flattened_tree():
    assert plan({"b": np.zeros(9), "a": [np.zeros(()), None, 1.0]}, Hints(1)) == [[2], [1], [0]]
    assert plan({}) == []


def test_leaf_without_a_shape_is_named():
    with pytest.raises(TypeError, match=r"leaves\['name'\] is a str"):
        plan({"name": "adam"})


def test_hints_take_whole_floats_and_read_zero_as_no_timeout():
    assert Hints(4e6, 0) == Hints(np.int64(4_000_000), float("inf")) == Hints(4_000_000)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        *(("bytes_per_pack", v, ValueError) for v in (-1, 1.5, float("nan"), float("inf"))),
        *(("bytes_per_pack", v, TypeError) for v in (None, "4096", True)),
        *(("timeout_seconds", v, ValueError) for v in (-1, float("nan"))),
        ("timeout_seconds", "1", TypeError),
    ],
)
def test_bad_hint_is_named(name, value, error):
    with pytest.raises(error, match=name):
        Hints(**{name: value})
