import pytest

from stoker.errors import InputError
from stoker.files import decode_text, locked


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_unicode_text_reads_the_same_however_it_was_saved(encoding):
    assert decode_text("a\r\ncafé\r".encode(encoding), "It") == "a\ncafé\n"


@pytest.mark.parametrize(("text", "encoding"), [("café", "cp1252"), ("йод", "cp1251")])
def test_a_code_page_is_not_guessed(text, encoding):
    data = f"a\r\n{text}".encode(encoding)
    with pytest.raises(InputError, match=r"UTF-8: line 2 has the byte 0xE9\. Save it as UTF-8"):
        decode_text(data, "It")
    assert "\ufffd" in decode_text(data, "It", errors="replace")


def test_a_lock_is_held_until_its_block_ends(tmp_path):
    path = tmp_path / "new" / "lock"
    with locked(path), pytest.raises(TimeoutError):
        locked(path, timeout=0)
    with locked(path, timeout=0):
        assert path.exists()
