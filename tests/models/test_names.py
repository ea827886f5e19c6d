import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.errors import InputError
from stoker.models.manifests import Manifests
from stoker.models.names import file_tag, parse_name


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("Llama3.2", "Llama3.2:latest"),
        ("library/phi:3b", "phi:3b"),
        ("phi:3b:local", "phi:3b"),
        ("host:5000/me/phi:local", "host:5000/me/phi:local"),
        ("https://registry.ollama.ai/library/phi", "phi:latest"),
        ("https://Ollama.com/me/phi", "me/phi:latest"),
        ("me/_model:v1.0-q4", "me/_model:v1.0-q4"),
        ("host.example:5000/me/model", "host.example:5000/me/model:latest"),
        ("hf.co/Org/Repo:Q4_K_M", "hf.co/Org/Repo:Q4_K_M"),
        ("HuggingFace.co/Org/Repo", "hf.co/Org/Repo:latest"),
        (" https://huggingface.co/Org/Repo/ ", "hf.co/Org/Repo:latest"),
        ("https://huggingface.co/Org/Repo/tree/main?not-for-all=1", "hf.co/Org/Repo:latest"),
        ("https://huggingface.co/Org/Repo/tree/main/Q8_0", "hf.co/Org/Repo:Q8_0"),
        ("https://hf.co/O/R/resolve/main/a/m%20x.gguf?download=true", "hf.co/O/R:a_m_x.gguf"),
        (f"hf.co/o.rg/{'r' * 96}", f"hf.co/o.rg/{'r' * 96}:latest"),
    ],
)
def test_valid_names(text, shown):
    assert str(parse_name(text)) == shown


@pytest.mark.parametrize(
    "text",
    [
        *("", ":", "a:", "a b", "-a", ".a", "..", "../a", "a/../b", "a:..", "/a", "a/b/c/d"),
        *("a.b/c", "a\\b", "a\nb", "a\0", "é", "a" * 81, "a" * 10**6, "a:b:c"),
        *("hf.co/org", "hf.co/../a", "hf.co/a/b:../c", "hf.co/datasets/a/b"),
    ],
    ids=lambda text: repr(text[:20]),
)
def test_invalid_names(text):
    with pytest.raises(InputError, match="model name"):
        parse_name(text)


def test_an_address_with_a_revision_is_not_taken_for_main():
    with pytest.raises(InputError, match=r"stoker pull hf\.co/O/R:latest --revision v2"):
        parse_name("https://huggingface.co/O/R/tree/v2")


@given(st.lists(st.sampled_from(["a", "B", "hf.co", "..", ".", "/", "/", ":", "\\", "_", "-"])))
def test_no_name_leaves_the_store(tmp_path_factory, pieces):
    root = tmp_path_factory.getbasetemp().resolve()
    try:
        name = parse_name("".join(pieces))
    except InputError:
        return
    assert Manifests(root).path(name).resolve().parents[3] == root
    assert parse_name(str(name)) == name


@given(st.text(min_size=1))
def test_any_file_has_a_valid_tag(path):
    assert parse_name(f"hf.co/a/b:{file_tag(path)}").tag == file_tag(path)
