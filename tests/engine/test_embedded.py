import contextlib
import enum
import http.client
import json
import re
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
import xllamacpp

from stoker.engine.embedded import native, portable
from stoker.engine.embedded.flags import FLAGS
from stoker.engine.programs import embedded_program

EMBEDDED = embedded_program().command
# The same program with a wheel that hides its parser.
PORTABLE = (
    EMBEDDED[0],
    "-c",
    "import sys; from stoker.engine.embedded import native, __main__ as program; "
    "native.load = lambda: None; sys.exit(program.main(sys.argv[1:]))",
)
both_parsers = pytest.mark.parametrize("command", [EMBEDDED, PORTABLE], ids=["native", "portable"])


def run(command, *arguments, **options):
    return subprocess.run(
        [*command, *map(str, arguments)], capture_output=True, text=True, timeout=60, **options
    )


def ask(path, route, body=None):
    connection = http.client.HTTPConnection("localhost")
    with contextlib.closing(connection):
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.connect(str(path))
        connection.request("POST" if body else "GET", route, body and json.dumps(body))
        response = connection.getresponse()
        return response.status, json.load(response)


@contextlib.contextmanager
def serving(command, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "e.sock")
        words = [*command, "--host", str(path), "-t", "1", *map(str, arguments)]
        process = subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        try:
            while process.poll() is None:
                with contextlib.suppress(OSError):
                    if ask(path, "/health")[0] == 200:
                        break
                time.sleep(0.02)
            yield process, path
        finally:
            process.kill()
            process.wait()


@both_parsers
@pytest.mark.full
def test_serves_with_llama_servers_defaults_and_dies_on_sigterm(command, models):
    weights = models["chat"].weights[0]
    with serving(command, "-m", weights, "-c", 1024) as (process, path):
        slots = ask(path, "/slots")[1]
        # Four slots that share one pool: apart, each would get a quarter of the context.
        assert [slot["n_ctx"] for slot in slots] == [1024] * 4
        assert weights.name in ask(path, "/v1/models")[1]["data"][0]["id"]
        request = {"prompt": "The capital of France is", "n_predict": 3, "temperature": 0}
        assert "Paris" in ask(path, "/completion", request)[1]["content"]
        process.terminate()
        assert process.wait(10) == -signal.SIGTERM


@both_parsers
def test_embeds_under_an_alias(command, models):
    with serving(command, "-m", models["embed"].weights[0], "--embedding", "-a", "e") as (_, path):
        reply = ask(path, "/v1/embeddings", {"input": "hello"})[1]
    assert (reply["model"], len(reply["data"][0]["embedding"])) == ("e", 384)


@both_parsers
@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["-m", "absent.gguf", "--host", "e.sock"], "failed to open GGUF file"),
        (["--no-such-flag"], "invalid argument: --no-such-flag"),
        (["-m", "x", "-c", "many"], '"-c"'),
        (["-m", "x", "-c"], "expected value"),
        (["-m", "x", "-ctk", "q3"], '"-ctk"'),
        ([], "--model"),
    ],
)
def test_a_failure_gives_its_reason(command, arguments, reason, tmp_path):
    result = run(command, *arguments, cwd=tmp_path)
    assert result.returncode == 1
    assert reason in result.stderr
    assert "Traceback" not in result.stderr


def test_files_in_the_working_directory_do_not_shadow_it(tmp_path):
    for name in ("stoker.py", "xllamacpp.py", "ctypes.py"):
        (tmp_path / name).write_text("raise SystemExit(42)")
    result = run(EMBEDDED, "--version", cwd=tmp_path)
    assert (result.returncode, result.stderr[:8]) == (0, "version:")


def test_the_native_parser_is_used_only_with_the_pinned_wheel(monkeypatch):
    assert native.load() is not None
    monkeypatch.setattr(xllamacpp, "__version__", "2027.1.1")
    assert native.load() is None


def help_entries(command):
    """Each flag's spellings, and its variable."""
    entries = {}
    for entry in re.split(r"\n(?=-)", run(command, "--help").stdout)[1:]:
        head = re.match(r"(-[-\w]+, +)*-[-\w]+", entry)[0]
        entries[frozenset(re.split(", +", head))] = re.findall(r"\(env: (\w+)\)", entry)
    return entries


def test_the_portable_help_is_a_part_of_the_native_help():
    core, full = help_entries(PORTABLE), help_entries(EMBEDDED)
    assert len(core) == len(FLAGS) + 3
    assert core == {names: full.get(names) for names in core}


def test_both_parsers_list_the_same_devices():
    def ids(command):
        return re.findall(r"^ *(.*?)(?::|$)", run(command, "--list-devices").stdout, re.MULTILINE)

    assert ids(PORTABLE) == ids(EMBEDDED)


def fields(value):
    if isinstance(value, enum.Enum) or not type(value).__module__.startswith("xllamacpp"):
        return value
    # The server settles thread counts later, --fit is off by design, and the rest has no effect.
    skipped = {"cpuparams", "cpuparams_batch", "fit_params", "tensor_buft_overrides"}
    skipped |= {"use_color", "hf_file"}
    names = [name for name in dir(value) if not name.startswith("_") and name not in skipped]
    return {name: fields(field) for name in names if not callable(field := getattr(value, name))}


def parsed_by_both(arguments):
    reference, ours = xllamacpp.CommonParams(), xllamacpp.CommonParams()
    assert native.parse(native.load(), arguments, reference)
    assert portable.parse(arguments, ours)
    return reference, ours


def samples(flag, folder):
    (folder / "template").write_text("{{ messages[0].content }}")
    by_metavar = {
        "[on|off|auto]": ["on", "off", "auto"],
        "TYPE": ["q8_0", "iq4_nl", "bf16"],
        "MODE": ["none", "mmap+mlock", "dio", "mlock"],
        "{none,mean,cls,last,rank}": ["none", "mean", "cls", "last", "rank"],
        "FORMAT": ["none", "deepseek", "deepseek-legacy"],
        "TYPES": ["ngram-simple", "draft-simple,ngram-map-k4v"],
        "PATH": [str(folder), f"{folder}/"],
        "JINJA_TEMPLATE": ["chatml"],
        "JINJA_TEMPLATE_FILE": [str(folder / "template")],
        "SEED": ["7", "-1"],
    }
    by_name = {"--chat-template-kwargs": ['{"a": [1, 2], "b": "c"}'], "-ngl": ["7", "0", "all"]}
    other = ["a,b"] if flag.metavar in ("STRING", "HOST", "KEY", "FNAME", "FILE") else ["2"]
    return by_name.get(flag.names[0]) or by_metavar.get(flag.metavar, other)


@pytest.mark.parametrize("flag", FLAGS, ids=lambda flag: flag.names[-1])
def test_each_portable_flag_does_what_the_native_one_does(flag, tmp_path, monkeypatch):
    lines = [[name] for name in (*flag.names, *flag.negations)]
    values = samples(flag, tmp_path) if flag.metavar else ["1", "0"]
    for line in [[*line, value] for line in lines for value in values] if flag.metavar else lines:
        reference, ours = parsed_by_both(line)
        assert fields(ours) == fields(reference), line
    for value in values if flag.variable else ():
        monkeypatch.setenv(flag.variable, value)
        reference, ours = parsed_by_both([])
        assert fields(ours) == fields(reference), value


@pytest.mark.parametrize("count", ["3", "0"])
def test_portable_thread_counts(count):
    reference, ours = parsed_by_both(["-t", count, "-tb", "5"])
    assert ours.cpuparams.n_threads == reference.cpuparams.n_threads
    assert ours.cpuparams_batch.n_threads == reference.cpuparams_batch.n_threads
