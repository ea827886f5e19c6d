import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.cli.run.display import EscapeFilter


def filtered(pieces):
    escapes = EscapeFilter()
    return "".join(map(escapes.feed, pieces)) + escapes.flush()


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("\x1b[1;31mred\x1b[0m", "red"),
        ("a\x1b]0;title\x07b", "ab"),
        ("a\x1b]8;;link\x1b\\b", "ab"),
        ("\x1b(Ba\x1bcb", "ab"),
        ("tab\tand\r\nline", "tab\tand\nline"),
        ("\x1b]never closed\nkept", "never closed\nkept"),
        ("end\x1b", "end\ufffd"),
    ],
)
def test_sequences_go_whether_they_come_whole_or_a_character_at_a_time(written, shown):
    assert filtered([written]) == filtered(written) == shown


@given(st.lists(st.text("\x1b[]0;m\x07\\\x9b\na", max_size=4)))
def test_no_control_gets_through(pieces):
    assert not set(filtered(pieces)) & set("\x1b\x07\x9b")
