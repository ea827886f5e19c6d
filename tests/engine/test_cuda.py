import pytest

from stoker.engine import build
from stoker.errors import EngineError
from stoker.hardware import Gpu
from tests.support.engines import nvidia, write_program

ARCHITECTURES = {
    "11.8": "35 61 86 89",
    "12.4": "50 61 86 89 90",
    "12.8": "50 61 86 89 90 100 120",
    "13.0": "75 86 89 90 100 120",
}


@pytest.fixture
def toolkit(tmp_path, monkeypatch):
    """Installs a stand-in nvcc, by default in the one usual folder."""
    monkeypatch.setattr(build, "_CUDA_FOLDERS", [(tmp_path, "cuda*")])

    def install(version, folder=None):
        root = tmp_path / (folder or f"cuda-{version}")
        script = (
            f'#!/bin/sh\nif [ "$1" = --version ]; then echo "release {version}, V{version}.1"'
            f"\nelse printf 'compute_%s\\n' {ARCHITECTURES[version]}; fi"
        )
        write_program(root / "bin/nvcc", script)
        return root

    return install


def chosen(cards, **environ):
    return build.cuda_options(cards, environ)["CUDAToolkit_ROOT"].rpartition("/")[2]


@pytest.mark.parametrize(
    ("variable", "below"),
    [
        ("CUDA_HOME", ""),
        ("CUDA_PATH", ""),
        ("CONDA_PREFIX", ""),
        ("CUDACXX", "bin/nvcc"),
        ("PATH", "bin"),
    ],
)
def test_nvcc_is_found(variable, below, toolkit):
    root = toolkit("12.8", "else where")
    assert chosen([nvidia()], **{variable: str(root / below)}) == "else where"


@pytest.mark.parametrize(
    ("cards", "version"),
    [
        ([nvidia((8, 9), (13, 1))], "13.0"),
        ([nvidia((8, 9), (12, 6))], "12.4"),
        ([nvidia((8, 9), (12, 0))], "11.8"),
        ([nvidia((9, 0), (12, 0))], "12.8"),  # Only newer minor versions know the card.
        ([nvidia((6, 1), (13, 0))], "12.8"),
        ([nvidia((6, 1), (13, 0)), nvidia((12, 0), (13, 0))], "12.8"),
    ],
)
def test_the_best_of_several_toolkits(cards, version, toolkit):
    for each in ARCHITECTURES:
        toolkit(each)
    assert chosen(cards) == f"cuda-{version}"


def test_the_users_toolkit_wins_unless_it_cannot_work(toolkit):
    older, newer = toolkit("12.4"), toolkit("13.0")
    assert chosen([nvidia(driver=(13, 0))], CUDA_HOME=str(older)) == "cuda-12.4"
    assert chosen([nvidia(driver=(12, 8))], CUDA_HOME=str(newer)) == "cuda-12.4"


@pytest.mark.parametrize(
    ("version", "cards", "message"),
    [
        ("13.0", [nvidia(driver=(12, 4))], "is CUDA 13.0: the driver runs CUDA up to 12.4"),
        ("13.0", [nvidia((6, 1))], r"capability 6.1\). Install an older"),
        ("12.4", [nvidia((12, 0))], r"capability 12.0\). Install a newer"),
        ("12.4", [Gpu("nvidia", "card")], "driver does not answer"),
        ("12.4", [], "No NVIDIA card"),
    ],
)
def test_a_mismatch_is_named(version, cards, message, toolkit):
    toolkit(version)
    with pytest.raises(EngineError, match=message):
        chosen(cards)


def test_a_broken_nvcc_counts_as_none(toolkit):
    (toolkit("12.4") / "bin/nvcc").write_text("not a program")
    with pytest.raises(EngineError, match="No working nvcc"):
        chosen([nvidia()])


def test_architectures_are_the_cards_own_or_the_users(toolkit):
    toolkit("12.8")
    cards = [nvidia((8, 9)), nvidia((6, 1)), nvidia((8, 9))]
    assert build.cuda_options(cards, {})["CMAKE_CUDA_ARCHITECTURES"] == "61-real;89-real"
    assert build.cuda_options([], {"CUDAARCHS": "90"})["CMAKE_CUDA_ARCHITECTURES"] == "90"
