import ssl
import stat
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
)
from hypothesis import given
from hypothesis import strategies as st

from stoker.download.http import origin
from stoker.errors import InputError, StokerError
from stoker.fetch.login import Authenticator, Login, find_login, parse_challenge
from stoker.settings import load_settings
from tests.support.commands import stoker
from tests.support.ggufs import model, write_files
from tests.support.hub import contents, serving
from tests.support.registry import Proxy, digest
from tests.support.tokens import self_signed
from tests.support.transfers import large_model, pull, push, stored


def challenge(header):
    return lambda handler: handler.reply(401, headers={"WWW-Authenticate": header})


def credentials(proxy):
    return {exchange.headers.get("Authorization") for exchange in proxy.exchanges}


@pytest.fixture
def as_ollamas(guarded, monkeypatch):
    monkeypatch.setattr("stoker.fetch.login._OLLAMA_ORIGINS", {origin(guarded.url)})


def test_another_registry_never_gets_the_key(guarded, home):
    name = guarded.publish("me/model", {"model": model()})
    push(pull(name).name)
    assert set(guarded.tokens.asked_by) == {None}
    assert not (home / "id_ed25519").exists()


@pytest.mark.parametrize(
    ("registry", "realm", "is_signed"),
    [
        ("https://registry.ollama.ai", "https://registry.ollama.ai/v2/token", True),
        ("https://registry.ollama.ai", "https://ollama.com/token", True),
        ("https://registry.ollama.ai", "https://other.test/token", False),
        ("http://registry.ollama.ai", "http://registry.ollama.ai/v2/token", False),
        ("https://other.test", "https://ollama.com/token", False),
        ("https://ollama.com.other.test", "https://ollama.com.other.test/token", False),
    ],
)
def test_a_token_request_is_signed_only_between_ollamas_hosts(
    monkeypatch, registry, realm, is_signed
):
    def answer(_, headers, **__):
        sent.append(headers)
        return SimpleNamespace(read=lambda _: b'{"token": "t"}')

    sent = []
    monkeypatch.setattr("stoker.fetch.login.request", answer)
    monkeypatch.setenv("STOKER_REGISTRY_AUTH", f"{urlsplit(registry)[1]},{urlsplit(realm)[1]}")
    assert Authenticator(registry, load_settings()).renew([f'Bearer realm="{realm}"'], None)
    assert ["Authorization" in headers for headers in sent] == [is_signed]


@pytest.mark.usefixtures("as_ollamas")
def test_the_signature_does_not_follow_a_redirect_of_the_realm(guarded):
    away = {"Location": f"{guarded.storage.url}/token"}
    token = guarded.pass_for("me/model")["Authorization"].split()[1]
    guarded.fail("GET", "^/token", lambda handler: handler.reply(307, headers=away))
    guarded.storage.fail("GET", "", lambda h: h.reply(200, f'{{"token": "{token}"}}'.encode()))
    pull(guarded.publish("me/model", {"model": model()}))
    assert "Authorization" in guarded.seen("GET", "^/token")[0].headers
    assert credentials(guarded.storage) == {None}


@pytest.mark.usefixtures("as_ollamas")
def test_a_key_is_made_on_first_need_and_kept(registry, guarded, home, user_home):
    pull(registry.publish("me/model", {"model": model()}))
    assert not (home / "id_ed25519").exists()
    name = guarded.publish("me/model", {"model": model(1)})
    assert pull(name).weights[0].read_bytes() == model(1)
    push(name)
    assert [user.split()[0] for user in set(guarded.tokens.asked_by)] == ["ssh-ed25519"]
    assert stat.S_IMODE((home / "id_ed25519").stat().st_mode) == 0o600
    assert not user_home.exists()


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
@pytest.mark.usefixtures("as_ollamas")
def test_ollamas_key_is_used_in_place(guarded, home, user_home, encoding, newline):
    key = Ed25519PrivateKey.generate()
    text = key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()).decode()
    write_files(user_home, {".ollama/id_ed25519": text.replace("\n", newline).encode(encoding)})
    before = contents(user_home)
    public = key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH)
    guarded.tokens.users = [public.decode()]

    push(stored(f"{guarded.host}/me/model", model()).name)

    assert digest(model()).encode() in guarded.manifest("me/model")
    assert (contents(user_home), (home / "id_ed25519").exists()) == (before, False)


@pytest.mark.usefixtures("as_ollamas")
def test_a_damaged_key_is_named(guarded, user_home):
    write_files(user_home, {".ollama/id_ed25519": b"-----BEGIN OPENSSH PRIVATE KEY-----\n"})
    with pytest.raises(StokerError, match="id_ed25519 is not an ed25519 key"):
        pull(f"{guarded.host}/me/model")


def test_a_token_that_runs_out_midway_is_renewed(guarded, monkeypatch, tmp_path):
    def run_out(handler):
        guarded.tokens.expire()
        guarded.serve(handler, guarded.exchanges[-1], None)

    def run_out_unread(handler):
        guarded.tokens.expire()
        refusal = guarded.call("PATCH", handler.path)[1]["WWW-Authenticate"]
        challenge(refusal)(handler)

    name = stored(f"{guarded.host}/me/model", large_model()).name
    guarded.fail("PATCH", "", None, run_out_unread)
    push(name)
    assert (len(guarded.tokens.issued), len(guarded.seen("PATCH", ""))) == (3, 5)

    monkeypatch.setenv("STOKER_HOME", str(tmp_path / "elsewhere"))
    monkeypatch.setenv("STOKER_MAX_TRANSFER_STREAMS", "1")
    guarded.fail("GET", digest(large_model()), "cut", run_out)
    assert pull(name).weights[0].read_bytes() == large_model()
    assert len(guarded.tokens.issued) == 5


def test_a_stranger_is_denied_in_ollamas_words(guarded):
    guarded.tokens.users = []
    with pytest.raises(StokerError, match=r"^pull model manifest: unauthorized: access denied\."):
        pull(guarded.publish("me/model", {"model": model()}))
    with pytest.raises(StokerError, match=r"^unauthorized: access denied\..*STOKER_REGISTRY_AUTH"):
        push(stored(f"{guarded.host}/me/mine", model()).name)


def test_a_login_gets_tokens_from_its_own_host_only(guarded, monkeypatch):
    guarded.redirects, guarded.tokens.users = True, ["me:p@ss:word"]
    name = guarded.publish("me/model", {"model": model()})
    monkeypatch.setenv("STOKER_REGISTRY_AUTH", "me:p@ss:word@127.0.0.1")
    with pytest.raises(StokerError, match="access denied"):
        pull(name)
    monkeypatch.setenv("STOKER_REGISTRY_AUTH", f"a:b@localhost me:p@ss:word@{guarded.host}")
    assert pull(name).weights[0].read_bytes() == model()
    assert credentials(guarded.storage) == {None}


def test_a_login_answers_a_basic_challenge(registry, monkeypatch):
    name = registry.publish("me/model", {"model": model()})
    registry.fail("GET", "/manifests/", *[challenge('Basic realm="Registry"')] * 2)
    with pytest.raises(StokerError, match="access denied"):
        pull(name)
    monkeypatch.setenv("STOKER_REGISTRY_AUTH", f"me:secret@{registry.host}")
    pull(name)
    assert registry.exchanges[-1].headers["Authorization"] == "Basic bWU6c2VjcmV0"


def test_a_challenge_from_the_object_store_is_not_answered(guarded):
    guarded.redirects = True
    guarded.storage.fail("GET", "", challenge(f'Bearer realm="{guarded.url}/token",scope="a:b:c"'))
    pull(guarded.publish("me/model", {"model": model()}))
    assert (len(guarded.tokens.issued), credentials(guarded.storage)) == (1, {None})


def test_a_realm_on_another_host_is_asked_only_if_trusted(registry, guarded, monkeypatch):
    name = registry.publish("me/model", {"model": model()})
    registry.fail("GET", "/manifests/", *[challenge(f'Bearer realm="{guarded.url}/token"')] * 3)
    monkeypatch.setenv("STOKER_REGISTRY_AUTH", f"me:secret@{guarded.host}")
    refusal = f'realm host "{guarded.host}" does not match original host "{registry.host}"'
    with pytest.raises(StokerError, match=refusal):
        pull(name)
    assert guarded.exchanges == []
    monkeypatch.setenv("STOKER_REGISTRY_AUTH", f"{registry.host},{guarded.host}")
    pull(name)
    assert set(guarded.tokens.asked_by) == {None}


@pytest.mark.full
def test_tls_is_checked_and_never_left(guarded, registry, tmp_path):
    key, certificate = self_signed()
    pem = certificate.public_bytes(Encoding.PEM)
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    trusted, own = write_files(tmp_path, {"trusted.pem": pem, "own.pem": pem + private})
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(own)
    env = {"SSL_CERT_FILE": trusted}
    with serving(Proxy(registry.upstream), context) as secure:
        host = secure.url.replace("https://127.0.0.1", "localhost")
        name = stored(f"{host}/me/model", large_model()).name
        with pytest.raises(StokerError, match=r"certificate verify failed.*check its certificate"):
            pull(name, insecure=False)
        secure.fail("PATCH", "", lambda handler: handler.reply(503))
        stoker("push", name, env=env)
        env["STOKER_HOME"] = tmp_path / "elsewhere"
        away = {"Location": f"{guarded.url}/blob"}
        secure.fail("GET", "/blobs/", lambda handler: handler.reply(307, headers=away))
        assert "not an https address" in stoker("pull", name, env=env, status=1).stderr
        secure.fail("GET", "/manifests/", challenge(f'Bearer realm="http://{host}/token"'))
        assert "not an https address" in stoker("pull", name, env=env, status=1).stderr
        assert "17.0 MiB" in stoker("pull", name, env=env).stdout
    assert guarded.exchanges == []


@given(st.dictionaries(st.from_regex(r"[a-z]{1,8}", fullmatch=True), st.text(max_size=12)))
def test_a_challenge_survives_quoting(values):
    quoted = {k: v.replace("\\", "\\\\").replace('"', '\\"') for k, v in values.items()}
    header = "BEARER " + ", ".join(f'{key.upper()}="{value}"' for key, value in quoted.items())
    assert parse_challenge(header) == ("bearer", values)


def test_logins_match_by_host_and_port_and_are_never_quoted():
    entries = "a:1@Example.test:443\nb:2@example.test:5000,auth.test [::1]:5000"
    assert find_login(entries, "https://example.test") == Login("a:1")
    assert find_login(entries, "http://example.test:5000") == Login("b:2", "auth.test")
    assert find_login(entries, "http://example.test") == Login()
    with pytest.raises(InputError, match="Entry 1 of") as caught:
        find_login("me:secret@https://example.test", "https://example.test")
    assert "secret" not in str(caught.value)
