import base64
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from stoker.cli.run.inputs import MAX_IMAGE_BYTES, find_images, read_image
from stoker.errors import InputError


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for name in ("cat.png", "my cat.png", "it's (1).JPG", "two.png.jpg"):
        (tmp_path / name).touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize(
    ("written", "name"),
    [
        ("{}/cat.png", "cat.png"),
        ("./cat.png", "cat.png"),
        ("cat.png", "cat.png"),
        ("~/cat.png", "cat.png"),
        ("{}/my cat.png", "my cat.png"),
        ("'{}/my cat.png'", "my cat.png"),
        ('"{}/my cat.png"', "my cat.png"),
        (r"{}/my\ cat.png", "my cat.png"),
        (r"{}/it\'s\ \(1\).JPG", "it's (1).JPG"),
        (r"'{}/it'\''s (1).JPG'", "it's (1).JPG"),
        ("file://{}/my%20cat.png", "my cat.png"),
        ("two.png.jpg", "two.png.jpg"),
    ],
)
def test_a_path_is_found_however_it_was_typed_or_dropped(folder, written, name):
    mentions = find_images(f"What is in {written.format(folder)}? Be brief.")
    assert [path.absolute() for path in mentions.found] == [folder / name]
    assert mentions.text == "What is in? Be brief."


def test_several_images_keep_their_order(folder):
    mentions = find_images("'my cat.png' ./cat.png compare")
    assert (mentions.found, mentions.text) == ([Path("my cat.png"), Path("cat.png")], "compare")


@pytest.mark.parametrize(
    "text", ["  save it as out.png\n", "see https://example.com/cat.png", "cat.png.bak", "a .png"]
)
def test_other_text_is_left_alone(folder, text):
    mentions = find_images(text)
    assert (mentions.text, mentions.found, mentions.missing) == (text, [], [])


def test_a_mistyped_path_is_reported(folder):
    assert find_images("describe ./dog.png please").missing == ["./dog.png"]


@given(st.lists(st.sampled_from([".png", "/", "\\", "'", " ", "~", "\0", "\n", "file://", "%00"])))
def test_text_that_names_no_file_is_never_changed(parts):
    assert find_images("".join(parts)).text == "".join(parts)


@pytest.mark.parametrize("kind", ["png", "jpeg", "gif", "bmp", "webp"])
def test_the_type_comes_from_the_content(tmp_path, kind):
    Image.new("RGB", (2, 2)).save(tmp_path / "any.png", kind)
    assert base64.b64decode(read_image(tmp_path / "any.png")) == (tmp_path / "any.png").read_bytes()


@pytest.mark.parametrize(
    ("size", "message"), [(0, "is not a PNG"), (MAX_IMAGE_BYTES + 1, "over the limit")]
)
def test_an_unusable_file_is_refused(tmp_path, size, message):
    (tmp_path / "a.png").write_bytes(bytes(size))
    with pytest.raises(InputError, match=message):
        read_image(tmp_path / "a.png")
