"""The instruction set for which XLA compiles on this machine.

One worker compiles a program for all. XLA loads code that is too new for a processor, and the
process then dies of it, so the workers must agree on this before they form a cluster.
"""

import os
import platform
import re
from pathlib import Path

# The values of `--xla_cpu_max_isa`, oldest first, each with the kernel's name for its feature.
_GENERATIONS = {
    "SSE4_2": "sse4_2",
    "AVX": "avx",
    "AVX2": "avx2",
    "AVX512": "avx512f",
    "AVX512_VNNI": "avx512_vnni",
    "AVX512_BF16": "avx512_bf16",
    "AMX": "amx_bf16",
    "AMX_FP16": "amx_fp16",
    "NEON": "asimd",
    "SVE": "sve",
    "SVE2": "sve2",
}


def instruction_set() -> str:
    """As the flag that would hold a newer processor to it."""
    listed = re.search(r"(?m)^(?:flags|Features)\s*:(.*)$", Path("/proc/cpuinfo").read_text())
    features = listed[1].split() if listed else []
    limits = re.findall(r"--xla_cpu_max_isa=(\w*)", os.environ.get("XLA_FLAGS", ""))
    newest = None
    for name, feature in _GENERATIONS.items():
        newest = name if feature in features else newest
        if limits and name == limits[-1].upper():
            break
    return f"--xla_cpu_max_isa={newest}" if newest else platform.machine()
