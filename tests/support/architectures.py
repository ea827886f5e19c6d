"""llama.cpp's random-weight model of each architecture, and the cache sizes that it prints.

`python -m tests.support.architectures LLAMA_SERVER FOLDER_OF_MODELS` records them again.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from stoker.gguf.model import model_facts
from stoker.launch.memory import ContextParams
from tests.support.commands import stoker
from tests.support.models import TEST_CACHE

RECORDED = Path(__file__).parents[1] / "data/architectures.jsonl"
SETTINGS = {
    "-c 40000 -np 3 -kvu": ContextParams(40000, 3, is_unified=True),
    "-c 60000 -np 40 -fa off -ub 64": ContextParams(60000, 40, ubatch=64, flash_attention=False),
    "-c 30000 -np 2 -ctk q8_0 -ctv q8_0 --swa-full": ContextParams(
        30000, 2, key_type="q8_0", value_type="q8_0", full_windows=True
    ),
}
_RELEVANT = re.compile(
    r"(context|embedding|feed_forward|attention\.(indexer\.)?(key|value))_length(_swa|_mla)?"
    r"|(leading_dense_)?block_count|nextn.*|.*loop.*|full_attention_interval|token_shift_count"
    r"|(ssm|kda|wkv|shortconv)\.(conv_kernel|\w+_size|group_count|head_dim|l_cache)"
    r"|attention\.(head_count.*|sliding.*|.*_layers|.*ratios|kv_source.*|indexer.types)"
    r"|ple\.(layers|ngram_size|conv_kernel)|hyper_connection.count"
)


def write_models():
    """Compiles `test-llama-archs` beside the built engine, which takes a minute, and runs it."""
    folder = TEST_CACHE / "architectures"
    if not (folder / "complete").exists():
        build = _build_tree()
        cmake = re.search("CMAKE_COMMAND:INTERNAL=(.*)", (build / "CMakeCache.txt").read_text())[1]
        folder.mkdir(exist_ok=True)
        for command in (
            [cmake, build, "-DLLAMA_BUILD_TESTS=ON"],
            [cmake, "--build", build, "--target", "test-llama-archs"],
            [build / "bin/test-llama-archs", "--seed", "1", "--out", folder],
        ):
            subprocess.run(command, check=True, capture_output=True)
        (folder / "complete").touch()
    return folder


def _build_tree():
    home = TEST_CACHE / "built"
    pattern = "cache/engine-build/*/CMakeCache.txt"
    if not any(home.glob(pattern)):
        env = {"STOKER_HOME": home, "STOKER_ENGINE": ""}
        stoker("engine", "build", "--backend", "cpu", env=env, timeout=3600)
    return next(home.glob(pattern)).parent.resolve()


def printed_mib(server, model, flags):
    """KV and recurrent state; None where the engine refuses these flags for this model."""
    with tempfile.TemporaryDirectory() as scratch:
        command = [server, "-m", model, "--host", f"{scratch}/s.sock", "-t", "1", "-lv", "4"]
        with subprocess.Popen(
            [*command, "--fit", "off", "-ngl", "0", *flags.split()],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        ) as process:
            log = ""
            while "reserving" not in log and (line := process.stdout.readline()):
                log += line
            process.kill()
    sizes = (re.findall(rf"{kind} buffer size = +([\d.]+)", log) for kind in ("KV", "(?:RS|state)"))
    return [round(sum(map(float, found)), 2) for found in sizes] if "reserving" in log else None


def observe(server, folder):
    for path in sorted(Path(folder).glob("*.gguf")):
        facts = model_facts([path])
        blocks = facts.hparams["block_count"]
        yield {
            "architecture": facts.architecture,
            "printed_mib": [printed_mib(server, path, flags) for flags in SETTINGS],
            "hparams": {
                key: value[:blocks] if isinstance(value, tuple) else value
                for key, value in facts.hparams.items()
                if _RELEVANT.fullmatch(key) and (value or key == "attention.sliding_window")
            },
        }


if __name__ == "__main__":
    lines = (json.dumps(row, separators=(",", ":")) + "\n" for row in observe(*sys.argv[1:]))
    RECORDED.write_text("".join(lines))
