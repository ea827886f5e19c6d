"""Vercel's AI SDK, whose default provider sends references in place of earlier replies."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.server.test_tool_calling import SCHEMA
from tests.support.granite import granite_gguf
from tests.support.models import TEST_CACHE, filling_cache
from tests.support.server import serving

VERSION = "7.1.5"
PACKAGES = (f"ai@{VERSION}", "@ai-sdk/openai@4.0.133", "zod@4.6.7")


@pytest.fixture
def npm_folder():
    if not (shutil.which("node") and shutil.which("npm")):
        pytest.skip("node and npm are not on PATH, so the AI SDK cannot run")
    folder = TEST_CACHE / f"npm-ai-{VERSION}"
    with filling_cache(folder.name):
        if not (folder / "node_modules/ai").exists():
            options = ["--no-package-lock", "--no-audit", "--no-fund", "--ignore-scripts"]
            command = ["npm", "install", "--prefix", folder, *options, *PACKAGES]
            subprocess.run(command, check=True, capture_output=True)
    return folder


@pytest.mark.full
def test_two_turns_with_a_tool(npm_folder):
    with serving("-m", granite_gguf(), "-c", 1024, "--temp", 0) as server:
        result = subprocess.run(
            ["node", "--input-type=module", "-", f"{server.url}/v1", json.dumps(SCHEMA)],
            input=Path(__file__).with_name("ai_sdk.mjs").read_text(),
            cwd=npm_folder,
            capture_output=True,
            text=True,
            timeout=300,
        )
    assert result.returncode == 0, result.stderr
    seen = json.loads(result.stdout)
    assert seen["asked"] == ["Oslo", "Rome"]
    assert ("17" in seen["texts"][0], "29" in seen["texts"][1]) == (True, True)
    assert "item_reference" in seen["sent"]
