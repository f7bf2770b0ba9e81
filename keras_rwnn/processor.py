"""The processor's instruction sets, and enabling TensorFlow's oneDNN kernels for them.

This module imports no Keras, because oneDNN must be enabled before TensorFlow is imported.
"""

import os
import re
import sys
from functools import cache
from pathlib import Path

_ONEDNN_VARIABLE = "TF_ENABLE_ONEDNN_OPTS"


@cache
def get_processor_flags() -> frozenset[str]:
    """Return the processor's feature flags as Linux names them. Other systems return none."""
    path = Path("/proc/cpuinfo")
    text = path.read_text() if path.exists() else ""
    match = re.search(r"^(?:flags|Features)\s*:(.*)", text, re.MULTILINE)
    return frozenset(match[1].split() if match else ())


def is_avx2_only() -> bool:
    """Return whether the processor has AVX2, but not AVX-512."""
    flags = get_processor_flags()
    return "avx2" in flags and "avx512f" not in flags


def has_bfloat16_products() -> bool:
    """Return whether the processor multiplies bfloat16, which libraries otherwise emulate."""
    return not get_processor_flags().isdisjoint({"avx512_bf16", "amx_bf16", "bf16"})


def has_bfloat16_matrix_unit() -> bool:
    """Return whether the processor has AMX, a dedicated unit for bfloat16 matrix products."""
    return "amx_bf16" in get_processor_flags()


def enable_onednn() -> None:
    """Make TensorFlow use oneDNN with AVX2, here and in workers, unless the user has decided.

    It trains faster, but convolves a batch of one image up to 250 times more slowly. So only
    commands that own their process call this. After TensorFlow's import it does nothing.
    """
    if "tensorflow" not in sys.modules and "avx2" in get_processor_flags():
        os.environ.setdefault(_ONEDNN_VARIABLE, "1")


def get_min_tensorflow_batch_size() -> int:
    """Return 2 if oneDNN may be on, since it convolves one image with a slow reference kernel."""
    is_off_by_default = is_avx2_only() and "avx_vnni" not in get_processor_flags()
    return 1 if os.environ.get(_ONEDNN_VARIABLE, "0" if is_off_by_default else "1") == "0" else 2
