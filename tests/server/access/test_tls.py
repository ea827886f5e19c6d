"""TLS with real clients, and certificates that cannot be used."""

import http.client
import json
import os
import re
import ssl
import subprocess
import time

import anthropic
import ollama
import openai
import pytest

from benchmarks.tiny_model import write_tiny_model
from stoker.errors import InputError
from stoker.server.serve import tls_context
from tests.support.access import bearer, chat_for
from tests.support.commands import stoker
from tests.support.server import serving, wait_until


def openssl(line, folder):
    subprocess.run(["openssl", *line.split()], cwd=folder, check=True, capture_output=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("tls")
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    for name in ("own", "other"):
        files = f"-out {name}.crt -keyout {name}.key"
        openssl(f"{request} -addext subjectAltName=IP:127.0.0.1 {files}", path)
    openssl("pkey -in own.key -aes256 -passout pass:secret -out locked.key", path)
    openssl("x509 -in own.crt -outform DER -out own.der", path)
    (path / "cut.crt").write_bytes((path / "own.crt").read_bytes()[:200])
    return path


@pytest.fixture(scope="module")
def secure(folder, models_home):
    flags = ("--ssl-cert-file", folder / "own.crt", "--ssl-key-file", folder / "own.key")
    env = {"STOKER_HOME": models_home}
    with serving(*flags, "--api-key", "k", "-c", 512, env=env, wait=False) as server:
        yield server


@pytest.fixture
def commands(secure, folder):
    return {"STOKER_HOST": secure.url, "STOKER_API_KEY": "k", "SSL_CERT_FILE": folder / "own.crt"}


@pytest.mark.full
def test_real_clients_stream(secure, folder):
    trust = ssl.create_default_context(cafile=folder / "own.crt")
    assert secure.url.startswith("https://")
    body = chat_for("/v1/messages", stream=True)
    gpt = openai.OpenAI(
        base_url=f"{secure.url}/v1",
        api_key="k",
        http_client=openai.DefaultHttpxClient(verify=trust),
    )
    assert list(gpt.chat.completions.create(**body))[-1].choices[0].finish_reason == "length"
    claude = anthropic.Anthropic(
        base_url=secure.url, api_key="k", http_client=anthropic.DefaultHttpxClient(verify=trust)
    )
    assert list(claude.messages.create(**body))[-1].type == "message_stop"
    llama = ollama.Client(secure.url, headers=bearer("k"), verify=trust)
    assert list(llama.chat(**chat_for("/api/chat", stream=True)))[-1].done


@pytest.mark.full
def test_stokers_own_commands(commands):
    assert "Paris" in stoker("run", "chat", "What is the capital of France?", env=commands).stdout
    assert "chat" in stoker("ps", env=commands).stdout
    stoker("stop", "chat", env=commands)
    assert "chat" not in stoker("ps", env=commands).stdout


def test_a_command_says_why_it_cannot_connect(secure, commands, folder):
    stoker("ps", env=commands)
    untrusted = commands | {"SSL_CERT_FILE": folder / "other.crt"}
    assert "SSL_CERT_FILE" in stoker("ps", env=untrusted, status=1).stderr
    plain = commands | {"STOKER_HOST": secure.url.replace("https", "http")}
    assert "https://" in stoker("ps", env=plain, status=1).stderr


@pytest.mark.parametrize(
    ("certificate", "key", "cause"),
    [
        ("absent.crt", "own.key", "Check --ssl-cert-file"),
        ("own.key", "own.crt", "holds no certificate"),
        ("own.der", "own.key", "as PEM"),
        ("own.crt", "other.key", "is not the key of"),
        ("own.crt", "locked.key", "without a passphrase"),
        ("cut.crt", "own.key", "damaged"),
    ],
)
def test_what_is_wrong_with_a_certificate_is_named(folder, certificate, key, cause):
    with pytest.raises(InputError, match=re.escape(cause)):
        tls_context(folder / certificate, folder / key)


def test_files_that_were_saved_on_windows(folder, tmp_path):
    for name in ("own.crt", "own.key"):
        text = (folder / name).read_text() + os.linesep
        (tmp_path / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert (
        tls_context(tmp_path / "own.crt", tmp_path / "own.key").protocol == ssl.PROTOCOL_TLS_SERVER
    )


@pytest.mark.full
def test_a_long_download_is_not_taken_for_an_idle_connection(folder, tmp_path):
    """It outlasts the timeout, and the 30 s for which a closing TLS connection goes on sending."""
    flags = ("--ssl-cert-file", folder / "own.crt", "--ssl-key-file", folder / "own.key")
    model, env = write_tiny_model(tmp_path / "tiny.gguf"), {"STOKER_CLIENT_TIMEOUT": 4}
    body = {"prompt": "Hi", "n_predict": 1150, "n_probs": 260, "ignore_eos": True}
    with serving("-m", model, "--spec-type", "none", *flags, env=env, wait=False) as server:
        wait_until(lambda: "Loaded" in server.log)
        trust = ssl.create_default_context(cafile=folder / "own.crt")
        client = http.client.HTTPSConnection(server.url.removeprefix("https://"), context=trust)
        client.request("POST", "/completion", json.dumps(body))
        with client.getresponse() as response:
            parts, slow_until = [], time.monotonic() + 37
            while time.monotonic() < slow_until:
                parts.append(response.read(2**15))
                time.sleep(0.1)
            assert response.length > 8 * 2**20  # More than the kernel's buffers hold.
            parts.append(response.read())
        client.close()
    assert len(json.loads(b"".join(parts))["completion_probabilities"]) == 1150
