"""A request reaches no file and no URL, unless the operator allows it."""

import asyncio
import base64
import functools
import http.server
import io
import shutil
import struct
import threading
import zlib

import pytest
from PIL import Image, ImageOps

from stoker.inference import limits
from stoker.inference.errors import ApiError
from stoker.inference.media import (
    MediaSources,
    check_encoded_size,
    for_engine,
    is_public,
    pixels_of,
    read_url,
    type_of,
)
from tests.support.access import CHATS, bearer, chat_for, refusal
from tests.support.ollama_cases import picture
from tests.support.requests import COLOUR, user
from tests.support.server import serving

CHAT = CHATS[0]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Beside it is a picture that no request may reach."""
    path = tmp_path_factory.mktemp("media") / "shared"
    path.mkdir()
    Image.new("RGB", (64, 64), "red").save(path / "a red.png")
    Image.new("RGB", (64, 64), "blue").save(path.with_name("shared.png"))
    (path / "link.png").symlink_to(path.with_name("shared.png"))
    (path / "notes.txt").write_text("no picture")
    with (path / "large.png").open("wb") as large:
        large.truncate(limits.FETCHED_BYTES + 1)
    return path


@pytest.fixture(scope="module")
def site(folder):
    """Serves the folder, and counts its connections."""

    class Site(http.server.ThreadingHTTPServer):
        visits = 0

        def verify_request(self, request, client_address):
            self.visits += 1
            return True

    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with Site(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        server.url = f"http://127.0.0.1:{server.server_port}"
        yield server
        server.shutdown()


def image(url):
    return {"type": "image_url", "image_url": {"url": url}}


def showing(*urls, path=CHAT):
    parts = {
        "/v1/responses": lambda url: {"type": "input_image", "image_url": url},
        "/v1/messages": lambda url: {"type": "image", "source": {"type": "url", "url": url}},
    }
    text = {"type": "input_text" if path == "/v1/responses" else "text", "text": COLOUR}
    messages = user([*map(parts.get(path, image), urls), text])
    if path == "/v1/responses":
        return {"model": "vision", "input": messages, "temperature": 0, "max_output_tokens": 4}
    return {"model": "vision", "messages": messages, "temperature": 0, "max_tokens": 4}


def every_place_for(url):
    """Where llama-server would follow a URL, and the ways to it through each dialect."""
    yield from ((path, showing(url, path=path)) for path in CHATS[:3])
    yield from ((path, showing(url)) for path in ("/apply-template", f"{CHAT}/input_tokens"))
    yield "/v1/messages/count_tokens", showing(url, path="/v1/messages")
    for kind in ("input_audio", "input_video", "video_url"):
        for source in ({"data": url}, {"url": url}):
            yield CHAT, chat_for(CHAT, "vision", messages=user([{"type": kind, kind: source}]))
    yield "/v1/embeddings", {"model": "embed", "input": [{"content": [image(url)]}]}
    yield "/embedding", {"model": "embed", "content": {"content": [image(url)]}}
    yield "/v1/rerank", {"model": "rerank", "query": "a", "documents": [{"image": [url]}]}
    yield "/v1/rerank", {"model": "rerank", "query": {"image": url}, "documents": ["a"]}


def test_no_url_is_followed(unloaded, site, folder):
    before = site.visits
    flags = {f"{site.url}/a%20red.png": "--media-allow-urls", folder.as_uri(): "--media-path"}
    for url, flag in flags.items():
        for path, body in every_place_for(url):
            assert flag in refusal(unloaded.call(path, body), path), body
        body = {"model": "vision", "prompt": "Hi", "images": [url]}
        assert "not a path" in refusal(unloaded.call("/api/generate", body), "/api/generate")
    assert site.visits == before


def test_a_playlist_is_no_media(unloaded, site):
    """An engine gives what it cannot read to ffmpeg, which would follow the list."""
    playlist = f"#EXTM3U\n#EXTINF:1,\n{site.url}/a.ts\n".encode()
    encoded = base64.b64encode(playlist).decode()
    prompt = {"prompt_string": "a", "multimodal_data": [encoded]}
    for path, body in (
        (CHAT, showing(f"data:image/png;base64,{encoded}")),
        ("/completion", {"model": "vision", "prompt": prompt}),
        ("/v1/audio/speech", {"model": "vision", "input": "a", "speaker_ref_b64": encoded}),
    ):
        assert "unknown type" in refusal(unloaded.call(path, body), path)
    path, form = "/v1/audio/transcriptions", {"Content-Type": "multipart/form-data; boundary=b"}
    for name, cause in ((b"; filename=a", "unknown type"), (b"", "no filename")):
        body = b"--b\r\nContent-Disposition: form-data; name=file%s\r\n" % name
        body += b"Content-Type: audio/wav\r\n\r\n%s\r\n--b--\r\n" % playlist
        assert cause in refusal(unloaded.call(path, body, form), path)


def test_no_field_names_a_path(team, keys, models, tmp_path):
    weights = shutil.copy(models["embed"].weights[0], tmp_path / "own.gguf")
    for path, body in (
        ("/v1/embeddings", {"model": str(weights), "input": "Hi"}),
        ("/api/show", {"model": str(weights)}),
        ("/api/pull", {"model": str(weights)}),
        ("/api/create", {"model": "new", "from": str(weights)}),
        ("/api/create", {"model": "new", "files": {"own.gguf": str(weights)}}),
        ("/api/create", {"model": "new", "from": "chat", "adapters": {"a.gguf": str(weights)}}),
        ("/api/create", {"model": "new", "path": str(weights), "modelfile": f"FROM {weights}"}),
        ("/api/copy", {"source": "chat", "destination": str(tmp_path / "copy")}),
        ("/slots/0?action=save&model=chat", {"filename": "saved"}),
        ("/models/load", {"model": str(weights)}),
    ):
        assert team.call(path, body, bearer(keys["admin"])).status in (400, 404), (path, body)
    assert [path.name for path in tmp_path.iterdir()] == ["own.gguf"]


def test_allowing_urls_and_a_folder_allows_no_more(models_home, site, folder):
    flags, before = ("--media-allow-urls", "--media-path", folder), site.visits
    with serving(*flags, env={"STOKER_HOME": models_home}) as server:

        def cause(url):
            return refusal(server.call(CHAT, showing(url)), CHAT)

        for host in ("127.0.0.1", "localhost"):
            assert "private address" in cause(f"http://{host}:{site.server_port}/a%20red.png")
        for name in ("../shared.png", "%2e%2e/shared.png", f"{folder}.png", "link.png", "", "\0"):
            assert "no file in --media-path" in cause(f"file://{name}")
        assert "unknown type" in cause("file://notes.txt")
        assert "unknown type" in cause("file:////notes.txt")
        assert "64.0 MiB read from URLs" in cause("file://large.png")
    assert site.visits == before


@pytest.mark.full
def test_the_model_sees_what_the_operator_allows(models_home, site, folder):
    flags = ("-m", "vision", "-c", 1024, "--media-allow-private-urls", "--media-path", folder)
    with serving(*flags, env={"STOKER_HOME": models_home}) as server:
        for path, url in ((CHAT, "file://a red.png"), (CHATS[2], f"{site.url}/a%20red.png")):
            assert '" Red' in server.call(path, showing(url, path=path)).text
        assert "status 404" in server.call(CHAT, showing(f"{site.url}/absent.png")).error


def test_the_address_is_checked_again_after_a_redirect(site, folder, monkeypatch):
    (folder / "moved").mkdir()  # The site redirects a folder's name to one with a slash.
    (folder / "moved/index.html").write_text("here")

    def fetch(*verdicts):
        left = iter(verdicts)
        monkeypatch.setattr("stoker.inference.media.is_public", lambda _: next(left))
        return asyncio.run(read_url(f"{site.url}/moved", MediaSources(fetches=True), "url", 99))

    assert fetch(True, True) == b"here"
    before = site.visits
    with pytest.raises(ApiError, match="private address"):
        fetch(True, False)
    assert site.visits == before + 1


def test_which_addresses_are_public():
    private = ["127.0.0.1", "10.0.0.1", "169.254.0.1", "100.64.0.1", "0.0.0.0", "224.0.0.1"]
    private += ["::1", "fd00::1", "fe80::1", "::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::"]
    assert not any(map(is_public, private))
    assert all(map(is_public, ["1.1.1.1", "2606:4700::1", "64:ff9b::101:101"]))


def claiming(width, height, padding=0):
    """The opening of a PNG file."""
    header = b"IHDR" + struct.pack(">IIB4x", width, height, 8)
    data = b"\x89PNG\r\n\x1a\n\0\0\0\r" + header + struct.pack(">I", zlib.crc32(header))
    data += b"\0\0\0\0IDAT" + bytes(padding)
    return base64.b64encode(data).decode()


@pytest.mark.parametrize(
    ("images", "cause"),
    [
        (lambda: [claiming(1, 1)] * 513, "512 images"),
        (lambda: [claiming(8001, 8000)], "64,000,000 pixels"),
        (lambda: [claiming(60_000, 60_000)], "64,000,000 pixels"),
        (lambda: [claiming(8000, 8000)] * 9, "512,000,000 pixels in all"),
        (lambda: [claiming(0, 0)], "damaged"),
        pytest.param(
            lambda: [claiming(1, 1, limits.IMAGE_BYTES)], "32.0 MiB", marks=pytest.mark.full
        ),
    ],
)
def test_the_limits_on_images(unloaded, images, cause):
    assert cause in refusal(unloaded.call(CHAT, showing(*images())), CHAT)
    body = {"model": "vision", "prompt": "Hi", "images": images()}
    assert cause in refusal(unloaded.call("/api/generate", body), "/api/generate")


def test_only_an_image_past_the_limit_is_refused_undecoded():
    at_the_limit = claiming(1, 1, limits.IMAGE_BYTES - len(base64.b64decode(claiming(1, 1))))
    check_encoded_size(at_the_limit, "images")
    check_encoded_size(base64.b64encode(b"RIFF....WAVE").decode() + at_the_limit, "images")
    with pytest.raises(ApiError, match=r"32\.0 MiB"):
        check_encoded_size(at_the_limit + "AAAA", "images")


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in ("PNG", "JPEG", "GIF", "BMP", "PPM", "WEBP")),
        ("JPEG", {"progressive": True, "comment": b"\xff\xc0" * 99}),
        ("WEBP", {"lossless": True}),
        ("WEBP", {"xmp": b"extended"}),
    ],
)
def test_a_pictures_size_is_read_from_its_header(kind, options):
    file = io.BytesIO()
    Image.new("RGB", (301, 17)).save(file, kind, **options)
    data = file.getvalue()
    assert type_of(data) == Image.MIME[kind]
    assert pixels_of(data, type_of(data), "images") == 301 * 17


def test_only_what_the_engine_would_misread_is_converted():
    def converted(kind):
        data = base64.b64decode(picture(kind))
        return for_engine(data, type_of(data), "images")

    data, kind = converted("WEBP")
    assert type_of(data) == kind == "image/png"
    assert converted("JPEG") is converted("PNG") is None


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_a_photo_is_turned_upright(kind, orientation):
    stored, exif, file = Image.new("RGB", (64, 32)), Image.Exif(), io.BytesIO()
    stored.paste("white", (0, 0, 16, 16))
    exif[0x0112] = orientation
    stored.save(file, kind, exif=exif)
    seen = Image.open(io.BytesIO(for_engine(file.getvalue(), Image.MIME[kind], "images")[0]))
    shown = ImageOps.exif_transpose(Image.open(file))
    assert (seen.size, dict(seen.getexif())) == (shown.size, {})
    bright = [each.convert("L").point(lambda v: 255 * (v > 127)) for each in (seen, shown)]
    assert bright[0].getbbox() == bright[1].getbbox()
