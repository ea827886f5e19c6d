"""`stoker doctor --report` holds what a bug needs, and nothing private."""

import pytest

from stoker.doctor.report import redacted
from tests.support.commands import stoker
from tests.support.engines import NO_GPUS
from tests.support.server import serving

KEY = "correct-horse-battery"
PROMPT = "marmalade"


def test_keys_prompts_names_and_homes_are_left_out(models, tmp_path):
    home = tmp_path / "people/wren"
    home.mkdir(parents=True)
    (home / "model.gguf").symlink_to(models["chat"].weights[0])
    env = {
        **NO_GPUS,
        "HOME": home,
        "USER": "wren",
        "LOGNAME": "wren",
        "STOKER_HOME": home / "stoker",
        "STOKER_API_KEY": KEY,
        "STOKER_REGISTRY": "http://admin:opensesame@127.0.0.1:0",
        "LLAMA_ARG_CHAT_TEMPLATE_KWARGS": f'{{"a": "{PROMPT}"}}',
    }
    turns = "{% for m in messages %}{{ m.content }}{% endfor %}"
    template = f"Say\n{PROMPT}\nsystem: {PROMPT} {turns}"
    with serving("-m", home / "model.gguf", "-v", "--chat-template", template, env=env) as server:
        body = {"messages": [{"role": "user", "content": PROMPT}], "max_tokens": 2}
        headers = {"Authorization": f"Bearer {KEY}"}
        assert server.call("/v1/chat/completions", body, headers).status == 200
        assert PROMPT in server.engine_log
    stoker("doctor", "--report", env=env, cwd=tmp_path)
    (path,) = tmp_path.glob("stoker-report-*.md")
    report = path.read_text()
    for private in (KEY, PROMPT, "wren", "opensesame", str(home)):
        assert private not in report
    for needed in ("- Engine: embedded", "STOKER_HOME=~/stoker", " -c ", "loading model"):
        assert needed in report
    assert "is not overwritten" in stoker("doctor", "--report", path, status=2).stderr
    assert path.read_text() == report


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/home/other/m.gguf and '/Users/third/x'", "~/m.gguf and '~/x'"),
        (r"C:\Users\Wren Lee\m.gguf", r"~\m.gguf"),
        (r"c:\\Users\\other\\m.gguf", r"~\\m.gguf"),
        ("/media/WREN/disk/wren_model wrench", "/media/USER/disk/USER_model wrench"),
        ("/srv/home/models /srv/birds", "/srv/home/models /srv/birds"),
        ("/srv/bird/m", "~/m"),
        ("hf_abcdefghijklmnopqrstuv", "[hidden]"),
    ],
)
def test_other_peoples_homes_and_unknown_tokens_go_too(text, expected):
    assert redacted(text, (), ["/srv/bird", "/"], {"wren": "USER", "": "HOST"}) == expected
