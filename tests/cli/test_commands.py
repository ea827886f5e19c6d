"""What the commands import, and what `ps` makes of a model on a GPU."""

import subprocess
import sys

import pytest
from click.testing import CliRunner

from stoker.cli import main
from stoker.engine.info import RAM
from stoker.telemetry.reports import ModelStatus


def test_the_help_imports_no_library_but_click():
    code = (
        "import sys; before = set(sys.modules); from stoker.cli import main;"
        "main(['--help'], standalone_mode=False);"
        "added = {name.partition('.')[0] for name in set(sys.modules) - before};"
        "print(*sorted(added - sys.stdlib_module_names | added & {'asyncio'}), file=sys.stderr)"
    )
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, timeout=60
    )
    assert result.stderr.split() == ["click", "stoker"]


@pytest.mark.parametrize(
    ("gpu_layers", "is_fully_offloaded", "processor"),
    [(31, True, "100% GPU"), (31, False, "17%/83% CPU/GPU"), (0, False, "100% CPU")],
    ids=["input embeddings in RAM", "experts in RAM", "no layers"],
)
def test_ps_says_where_the_weights_are(monkeypatch, gpu_layers, is_fully_offloaded, processor):
    sizes = {RAM: 17, "CUDA0": 83}
    placement = {"gpu_layers": gpu_layers, "layers": 31, "is_fully_offloaded": is_fully_offloaded}
    status = ModelStatus("chat", "0" * 64, "loaded", memory=sizes, weights=sizes, **placement)
    monkeypatch.setattr("stoker.client.management.RemoteModels.statuses", lambda *_: [status])
    assert f"    {processor} " in CliRunner().invoke(main, ["ps"]).stdout
