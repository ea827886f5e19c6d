import json
import subprocess
import sys

import pytest

from conformance.planner import extra_words, read_header, run_rules
from stoker.engine.probe import parse_devices, parse_version
from stoker.hardware import cpu, nvidia, nvidia_vram_mib
from stoker.launch.architectures import Hparams
from stoker.launch.preset.inputs import PresetFacts, state_size
from stoker.units import MIB
from tests.support.golden import ROOT, golden, needs_golden


def conformance(path):
    command = [sys.executable, "-m", "conformance.planner", path]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def rows(table):
    found = golden()[table]
    assert found
    return found.items() if isinstance(found, dict) else found


@needs_golden
def test_every_recorded_launch_from_its_inputs_alone(tmp_path):
    questions = [{key: case[key] for key in "mche"} for case in rows("cases")]
    (tmp_path / "cases.json").write_text(json.dumps(golden() | {"cases": questions}))
    answers = conformance(tmp_path / "cases.json").stdout.splitlines()
    for case, answer in zip(rows("cases"), answers, strict=True):
        assert json.loads(answer) == {"args": case["args"], "env": case["env"]}, case


@pytest.mark.parametrize("content", [None, "", "[]", '{"cases": [{"m": 0}]}'])
def test_a_file_of_something_else_is_named(tmp_path, content):
    if content is not None:
        (tmp_path / "cases.json").write_text(content)
    result = conformance(tmp_path / "cases.json")
    assert (result.returncode, result.stdout) == (2, "")
    assert "cases.json" in result.stderr and "Traceback" not in result.stderr


@needs_golden
class TestProbes:
    def test_cpu_lists(self):
        for text, expected in rows("cpu_list"):
            if expected == "erreur":
                with pytest.raises(ValueError):
                    cpu.parse_cpu_list(text)
            else:
                assert cpu.parse_cpu_list(text) == expected

    def test_cpusets(self):
        for row in rows("cpuset"):
            cores = cpu.cores(row["files"].get)
            is_limited = cores and cores.usable < cores.engine_default
            found = (cores.usable, cores.engine_default) if is_limited else (0, 0)
            assert found == (row["n"], row["engine"]), row["name"]

    def test_cgroups(self):
        for row in rows("cgroup"):
            memory = cpu.container_memory(row["files"].get)
            found = (memory.limit // MIB, memory.used // MIB) if memory else (0, 0)
            assert found == (row["limit"], row["current"]), row

    def test_nvidia_smi(self):
        for row in rows("smi"):
            order = "PCI_BUS_ID" if row["pci"] else "FASTEST_FIRST"
            environ = {"CUDA_VISIBLE_DEVICES": row["cvd"], "CUDA_DEVICE_ORDER": order}
            assert nvidia_vram_mib(nvidia.parse_gpu_table(row["out"]), environ) == row["mib"], row

    def test_devices(self):
        table = golden()["devices"]
        found = [{"ID": d.id, "TotalMiB": d.total_mib} for d in parse_devices(table["out"])]
        assert found == table["devs"]

    def test_builds(self):
        for text, build in rows("builds"):
            assert parse_version(text)[0] == build

    def test_load_flags(self):
        for row in rows("load_flags"):
            facts = PresetFacts("/m", help="--load-mode" if row["modern"] else "")
            # Loki passes over a flag that lacks its value, where stoker refuses it.
            extra = "" if row["args"] == ["--load-mode"] else " ".join(row["args"])
            notes = run_rules({"EXTRA_ARGS": extra}, {}, facts).notes
            assert (extra_words(row["args"], row["modern"]), bool(notes)) == (
                row["out"],
                bool(row["note"]),
            ), row

    def test_state_sizes(self):
        for row in rows("state_bytes"):
            model = Hparams("", read_header(row["gguf"]).hparams)
            size = state_size(model, row["k"], row["v"])
            assert size == (row["per_token"], row["recurrent"]), row
