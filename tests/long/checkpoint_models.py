"""distilgpt2 from Hugging Face's cache: as it is published, and cut into files with an index."""

from pathlib import Path

import numpy as np
import pytest
from byway import safetensors
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from test_safetensors import INDEX, write_to_cache


@pytest.mark.parametrize("way", ["link", "blob", "snapshot", "blob of the index"])
def test_a_real_model(cluster, tmp_path, way):
    path = Path(hf_hub_download("distilbert/distilgpt2", "model.safetensors"))
    tensors = load_file(path)
    if way in ("snapshot", "blob of the index"):
        path = write_to_cache(tmp_path, tensors, "100MB") / ("" if way == "snapshot" else INDEX)
    loaded = safetensors.load(path.resolve() if "blob" in way else path)
    assert loaded.keys() == tensors.keys()
    assert all(np.array_equal(loaded[name], array) for name, array in tensors.items())
