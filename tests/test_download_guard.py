"""No test can download pretrained weights, or read them from the user's cache."""

import subprocess
import sys
from pathlib import Path

from huggingface_hub import constants, is_offline_mode


def test_hub_is_offline_with_an_empty_cache():
    assert is_offline_mode()
    assert list(Path(constants.HF_HUB_CACHE).iterdir()) == []


def test_subprocess_inherits_offline_mode_and_the_cache():
    script = "import huggingface_hub.constants as c; print(c.HF_HUB_OFFLINE, c.HF_HUB_CACHE)"
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output == f"True {constants.HF_HUB_CACHE}\n"
