"""`stoker plan`, `config` and `serve --preset`, on real models and the embedded engine."""

import json
import shlex
import shutil
import sys

import pytest

from stoker.engine.kernels import variables_for
from stoker.engine.registry import Engines
from stoker.errors import InputError
from stoker.launch.preset.file import read_preset
from stoker.server.config import read_command_line
from stoker.settings import Address, load_settings
from tests.support import ggufs
from tests.support.commands import stoker
from tests.support.server import serving


@pytest.fixture(scope="module")
def engine():
    return Engines(load_settings()).current()


@pytest.fixture
def chat(models, home):
    """The stored name of the chat model, in this test's own home."""
    stoker("import", models["chat"].weights[0], "chat")
    return "chat"


@pytest.fixture
def preset(tmp_path):
    def write(*lines):
        path = tmp_path / "presets" / "p.env"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes("\r\n".join(lines).encode("utf-16"))
        return str(path)

    return write


def planned(*args, env=None):
    return json.loads(stoker("plan", *args, "--json", env=env).stdout)


def choice(plan, *flags):
    [option] = [option for option in plan["options"] if option["flag"] in flags]
    return " ".join(option["values"]), option["source"]


def settings_of(*args):
    return json.loads(stoker("config", *args, "--json").stdout)["settings"]


class TestServerKeys:
    @pytest.fixture
    def read(self, engine, preset):
        def read(lines, *words, environ=None):
            file = read_preset(preset(*lines))
            return read_command_line(words, environ or {}, load_settings({}), engine, file)

        return read

    def test_without_them_the_server_stays_on_loopback(self, read):
        config = read(["CTX=512"])
        assert (config.settings.address, config.api_keys, config.model) == (Address(), (), None)

    def test_they_win_over_variables_and_lose_to_flags(self, read):
        lines = ["HOST=::1", "PORT=8081", "API_KEY=file", "MODEL=a", "EXTRA_ARGS=--port=8082 -s 1"]
        config = read(lines, environ={"LLAMA_ARG_HOST": "localhost", "LLAMA_API_KEY": "variable"})
        assert (config.settings.address, config.api_keys) == (Address("::1", 8082), ("file",))
        assert [(c.setting.name, c.value) for c in config.models.choices] == [("seed", 1)]
        config = read(lines, "--port", "9", "--api-key", "flag", "-m", "b")
        assert (config.settings.address.port, config.api_keys) == (9, ("flag",))
        assert config.model.reference == "b"

    def test_a_flag_wins_over_another_way_to_say_the_same(self, read):
        model = read(["MMPROJ=absent", "EXTRA_ARGS=-hf a/b"], "-m", "c", "--no-mmproj").model
        assert (model.reference, model.projector) == ("c", None)

    @pytest.mark.parametrize(
        ("line", "told"),
        [
            ("EXTRA_ARGS=--path /tmp", "EXTRA_ARGS: stoker does not offer --path"),
            ("EXTRA_ARGS=--ctx-sise 5", "EXTRA_ARGS.* Did you mean --ctx-size"),
            ("EXTRA_ARGS=--api-key ''", "--api-key is empty"),
            ("MMPROJ=absent.gguf", "absent.gguf is neither a file"),
        ],
    )
    def test_refusals(self, read, line, told):
        with pytest.raises(InputError, match=told):
            read(["MODEL=a", line])


def test_a_preset_is_served(models, preset, tmp_path):
    (tmp_path / "models").mkdir()
    shutil.copy(models["chat"].weights[0], tmp_path / "models" / "small.gguf")
    (tmp_path / "effort.jinja").write_text("{{ reasoning_effort }} {{ messages[0].content }}")
    file = preset(
        *("BIN=/app/llama-server", "MODEL=small.gguf", "API_KEY=secret", "CTX=1024", "THREADS=1"),
        *("TEMP=0,25", "PRESENCE_PENALTY=0.5", "REASONING=deepseek", "PARALLEL=1"),
        "REASONING_EFFORT=High",
        f"EXTRA_ARGS=--load-mode=mlock -a quick --chat-template-file '{tmp_path}/effort.jinja'",
    )
    key = {"Authorization": "Bearer secret"}
    with serving("--preset", file) as server:
        body = {"prompt": "Hello", "n_predict": 1}
        assert server.call("/completion", body).status == 401
        used = server.call("/completion", body, key).json["generation_settings"]
        assert (used["temperature"], used["presence_penalty"]) == (0.25, 0.5)
        own = server.call("/completion", body | {"temperature": 1}, key).json
        assert own["generation_settings"]["temperature"] == 1
        chat = {"messages": [{"role": "user", "content": "Hello"}]}
        assert server.call("/apply-template", chat, key).json["prompt"] == "high Hello"
        assert server.call("/props", None, key).json["default_generation_settings"]["n_ctx"] == 1024
        assert server.call("/v1/models", None, key).json["data"][0]["id"] == "quick"
        assert "BIN=/app/llama-server is not a program" in server.log


class TestPlan:
    def test_json(self, models, engine):
        plan = planned("-c", 2048, models["chat"].weights[0])
        assert plan["args"][: len(engine.command)] == list(engine.command)
        assert plan["env"] == variables_for(engine.kernels)
        assert (plan["context"], choice(plan, "-c")) == (2048, ("2048", "user"))
        memory = plan["memory"]
        # 30 layers of 3 heads of 64, for keys and values, in f16.
        assert (memory["kv"], memory["recurrent"]) == (2048 * 30 * 3 * 64 * 2 * 2, 0)
        assert memory.pop("total") == sum(memory.values()) > memory["weights"] > 2**27

    def test_the_view_holds_the_command_and_no_key(self, models, preset, tmp_path):
        path = tmp_path / "it's here.gguf"
        path.symlink_to(models["chat"].weights[0])
        file = preset("API_KEY=secret", "KV_TYPE=q4_0", "EXTRA_ARGS=--hf-token secret -s 3")
        words = (path, "--preset", file, "--ram", "8G", "--vram", "4G,2G")
        text, plan = stoker("plan", *words).stdout, planned(*words)
        command = shlex.split(text.partition("Command\n")[2].splitlines()[0])
        assert command == [*map("=".join, sorted(plan["env"].items())), *plan["args"]]
        assert "secret" not in text + json.dumps(plan)
        assert [device["name"] for device in plan["devices"]] == ["RAM", "CUDA0", "CUDA1"]
        assert choice(plan, "-s") == ("3", "preset")
        for shown in ("CUDA0  █", "KV cache", "largest that fits", "KV_TYPE=q4_0", "! A KV cache"):
            assert shown in text

    def test_an_output_without_unicode_gets_plain_bars(self, models):
        env = {"PYTHONIOENCODING": "cp1252"}
        assert "RAM  #" in stoker("plan", models["chat"].weights[0], env=env).stdout

    @pytest.mark.skipif(sys.platform == "win32", reason="the engine is a shell script")
    def test_bin_names_the_engine(self, models, preset, engine, tmp_path):
        file = preset("BIN=../llama-server", f"MODEL={models['chat'].weights[0]}")
        program = tmp_path / "llama-server"
        program.write_text(f'#!/bin/sh\nexec {shlex.join(engine.command)} "$@"\n')
        program.chmod(0o755)
        assert program.samefile(planned("--preset", file)["args"][0])

    def test_stored_names_in_a_preset(self, models, models_home, preset):
        file = preset(
            f"MODEL={models['vision'].weights[0]}", "MMPROJ=vision", "MODEL_DRAFT=chat", "SPEC=mtp"
        )
        plan = planned("--preset", file, env={"STOKER_HOME": models_home})
        assert choice(plan, "--mmproj")[0] == str(models["vision"].projector)
        assert choice(plan, "-md")[0] == str(models["chat"].weights[0])

    def test_a_failure_still_shows_a_mistyped_key(self, preset):
        assert (
            "Did you mean MODEL?" in stoker("plan", "--preset", preset("MODLE=m"), status=2).stderr
        )

    def test_what_cannot_fit(self, models):
        refusal = stoker("plan", models["chat"].weights[0], "-c", 2**20, "--ram=4G", status=1)
        assert "--ctx-size" in refusal.stderr

    @pytest.mark.parametrize(
        ("words", "told"),
        [
            ([], "Name a model"),
            (["m", "--vram", "8"], "--vram is '8'"),
            (["m", "--ram"], "--ram needs a value"),
            (["m", "--preset", "absent.env"], "Cannot read absent.env"),
        ],
    )
    def test_wrong_usage(self, words, told):
        assert told in stoker("plan", *words, status=2).stderr


class TestConfig:
    def test_precedence(self, chat, preset):
        stoker("config", chat, "ctx=1024", "BATCH=1024", "UBATCH=128")
        file = preset("CTX=2048", "BATCH=256")
        plan = planned(chat, "--preset", file, "-c", 512, env={"LLAMA_ARG_UBATCH": 64})
        found = [choice(plan, flag)[0] for flag in ("-c", "-b", "-ub")]
        assert found == ["512", "256", "128"]

    def test_a_running_server_follows_a_change(self, chat):
        stoker("config", chat, "CTX=512", "THREADS=1", "TEMP=0,5")
        body = {"model": chat, "prompt": "Hello", "n_predict": 1}

        def temperature():
            return server.call("/completion", body).json["generation_settings"]["temperature"]

        with serving() as server:
            assert temperature() == 0.5
            stoker("config", chat, "TEMP=0.25")
            assert temperature() == 0.25

    @pytest.fixture
    def tiny(self, tmp_path):
        def store(fill):
            [path] = ggufs.write_files(tmp_path, {f"{fill}.gguf": ggufs.model(fill)})
            stoker("import", path, "tiny")

        store(0)
        return store

    def test_settings_belong_to_the_name(self, tiny):
        stoker("config", "tiny", "CTX=512", "KV_TYPE=Q8_0", "TEMP=1")
        tiny(1)
        assert stoker("config", "TINY", "--unset", "temp").stdout == "CTX=512\nKV_TYPE=q8_0\n"
        assert settings_of("tiny", "--reset", "NGL=0") == {"NGL": "0"}
        stoker("rm", "tiny")
        tiny(1)
        assert settings_of("tiny") == {}

    def test_a_file_leaves_out_what_is_the_server_s(self, tiny, preset, home):
        file = preset("API_KEY=secret", "CTX=512", "PREWARM=on", "EXTRA_ARGS=--port 1 --seed=2")
        result = stoker("config", "tiny", "--preset", file)
        assert result.stdout == "CTX=512\nEXTRA_ARGS=--seed 2\n"
        assert "API_KEY, --port" in result.stderr
        assert not any("secret" in path.read_text() for path in home.rglob("latest.json"))

    def test_nothing_is_stored_unless_all_is_valid(self, tiny):
        for word, told in {
            "CXT=1": "Did you mean CTX?",
            "THREADS=many": "THREADS is 'many'",
            "CTX": "KEY=VALUE",
            "CUDA_VISIBLE_DEVICES=0\n1": "not one line",
            "EXTRA_ARGS=--tools all": "does not offer --tools",
            "MODEL_DRAFT=absent": "MODEL_DRAFT: Model 'absent:latest' not found",
        }.items():
            assert told in stoker("config", "tiny", "NGL=0", word, status=2).stderr
        assert settings_of("tiny") == {}
