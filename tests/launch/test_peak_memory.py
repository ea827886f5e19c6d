"""The plan's total against the engine's peak resident memory. `-s` prints the figures."""

import base64
import io
import json
import re
import sys
from pathlib import Path

import pytest
from PIL import Image

from stoker.units import MIB
from tests.support.commands import stoker
from tests.support.engines import NO_GPUS
from tests.support.models import TEST_CACHE
from tests.support.server import serving

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")

LARGER = {
    "360M": ("hf.co/HuggingFaceTB/SmolLM2-360M-Instruct", "Q8_0"),
    "1.7B": ("hf.co/HuggingFaceTB/SmolLM2-1.7B-Instruct", "Q4_K_M"),
    "vision-tiled": ("hf.co/HuggingFaceTB/SmolVLM-256M-Instruct", "Q8_0"),
}
CONTEXTS = {
    **dict.fromkeys(("chat", "vision", *LARGER), (2048, 4096, 8192)),
    **dict.fromkeys(("embed", "rerank"), (128, 256, 512)),
}
QUICK = {("chat", 2048), ("chat", 8192), ("vision", 4096), ("embed", 512), ("rerank", 256)}
CASES = [
    pytest.param(
        engine,
        name,
        context,
        marks=() if engine == "embedded" and (name, context) in QUICK else pytest.mark.full,
    )
    for engine in ("embedded", "built")
    for name, contexts in CONTEXTS.items()
    for context in contexts
]


def picture():
    buffer = io.BytesIO()
    Image.new("RGB", (512, 512), "red").save(buffer, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    return [{"type": "image_url", "image_url": {"url": url}}]


def request_for(name, context):
    """Fills one micro-batch."""
    text = "word " * (min(context, 512) - 8)
    if name == "embed":
        return "/v1/embeddings", {"input": text}
    if name == "rerank":
        return "/rerank", {"query": "Where?", "documents": [text]}
    message = {"role": "user", "content": picture() if "vision" in name else text}
    return "/v1/chat/completions", {"messages": [message], "max_tokens": 4}


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(("engine", "name", "context"), CASES)
@pytest.mark.full
def test_the_total_is_within_a_tenth_of_the_peak(request, models_home, engine, name, context):
    program = request.getfixturevalue("built_engine") if engine == "built" else engine
    env = {**NO_GPUS, "STOKER_HOME": models_home, "STOKER_ENGINE": program}
    model = name
    if name in LARGER:
        env["STOKER_HOME"], model = TEST_CACHE / "larger", ":".join(LARGER[name])
        stoker("pull", model, env=env, timeout=3600)
    planned = json.loads(stoker("plan", model, "-c", context, "--json", env=env).stdout)["memory"]
    with serving("-m", model, "-c", context, env=env) as server:
        reply = server.call(*request_for(name, context))
        assert reply.status == 200, reply.text
        (process,) = server.engines()
        status = Path(f"/proc/{process.pid}/status").read_text()
    peak = int(re.search(r"VmHWM:\s+(\d+)", status)[1]) * 1024
    print(f"\n{engine} {name} {context}: {planned['total'] / MIB:.0f} / {peak / MIB:.0f} MiB")
    assert planned["total"] == pytest.approx(peak, rel=0.1)
