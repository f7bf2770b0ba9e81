import os
import subprocess
import sys

import pytest
from rwnn_cli import main
from typer.testing import CliRunner

from keras_rwnn import processor

VARIABLE = "TF_ENABLE_ONEDNN_OPTS"


@pytest.mark.parametrize(
    ("flags", "setting", "is_imported", "expected"),
    [
        ({"avx2"}, None, False, "1"),
        ({"avx2"}, "0", False, "0"),
        ({"avx2"}, None, True, None),
        ({"sse2"}, None, False, None),
    ],
)
def test_onednn_is_enabled_with_avx2_unless_that_is_decided(
    monkeypatch, flags, setting, is_imported, expected
):
    environment = {VARIABLE: setting} if setting else {}
    with monkeypatch.context() as patch:
        patch.setattr(processor, "get_processor_flags", lambda: flags)
        patch.setattr(os, "environ", environment)
        patch.delitem(sys.modules, "tensorflow", raising=False)
        if is_imported:
            patch.setitem(sys.modules, "tensorflow", None)
        processor.enable_onednn()
    assert environment.get(VARIABLE) == expected


@pytest.mark.parametrize(
    ("flags", "setting", "expected"),
    [
        ({"avx2"}, None, 1),
        ({"avx2"}, "1", 2),
        ({"avx2", "avx_vnni"}, None, 2),
        ({"avx2", "avx512f"}, None, 2),
        ({"avx2", "avx512f"}, "0", 1),
        (set(), None, 2),
    ],
)
def test_min_batch_size_is_1_only_if_onednn_is_disabled(monkeypatch, flags, setting, expected):
    with monkeypatch.context() as patch:
        patch.setattr(processor, "get_processor_flags", lambda: flags)
        patch.setattr(os, "environ", {VARIABLE: setting} if setting else {})
        assert processor.get_min_tensorflow_batch_size() == expected


@pytest.mark.parametrize("command", [("predict", "image.png"), ("evaluate",), ("report",)])
@pytest.mark.parametrize(
    ("manifest", "expected"),
    [('{"task": "segment"}', True), ('{"task": "classify"}', False), ("[]", False), ("{", False)],
)
def test_commands_enable_onednn_only_for_masks(monkeypatch, tmp_path, command, manifest, expected):
    (tmp_path / "run.json").write_text(manifest)
    calls = []
    monkeypatch.setattr(main, "import_keras_silently", calls.append)
    CliRunner().invoke(main.app, [command[0], str(tmp_path), *command[1:]])
    assert calls == [expected]


def test_importing_the_package_does_not_enable_onednn():
    environment = {name: value for name, value in os.environ.items() if name != VARIABLE}
    program = f"import os, keras_rwnn; print({VARIABLE!r} in os.environ)"
    output = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert output.strip() == "False"
