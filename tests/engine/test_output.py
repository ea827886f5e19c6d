import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.engine import probe
from stoker.engine.info import Device


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("version: 0.6.0-dev (build 0, commit unknown)\nbuilt with GNU", (0, "unknown")),
        ("version: 1.0.0 (build 11549, commit f5e6915c2)", (11549, "f5e6915c2")),
        ("ggml_cuda_init: found 1 device\nversion: 6543 (abcdef0)\r\nbuilt", (6543, "abcdef0")),
        ("build: 12 (ff)", (12, "ff")),
        ("Python 3.11.7", (0, "unknown")),
    ],
)
def test_version(text, expected):
    assert probe.parse_version(text) == expected


def test_devices():
    text = (
        "Available devices:\n  CUDA0: NVIDIA A100 (PCIe) (40960 MiB, 40000 MiB free)\r\n"
        "  (none)\n  Metal: Apple M1 (10922 MiB, 0 MiB free)\nload_backend: loaded CPU backend\n"
    )
    assert probe.parse_devices(text) == [
        Device("CUDA0", "NVIDIA A100 (PCIe)", 40960, 40000),
        Device("Metal", "Apple M1", 10922, 0),
    ]


@pytest.mark.parametrize(
    ("features", "backends", "simd"),
    [
        (
            "CUDA : ARCHS = 890 | USE_GRAPHS = 1 | CPU : AVX2 = 1 | OPENMP = 1 | ",
            ["CUDA"],
            ["AVX2"],
        ),
        ("CPU : NEON = 1 | SVE_CNT = 16 | MTL : EMBED_LIBRARY = 1 | ", ["MTL"], ["NEON"]),
        ("AVX = 1 | AVX512 = 0 | BLAS = 1 | LLAMAFILE = 1 |\r", [], ["AVX"]),
    ],
)
def test_system_info(features, backends, simd):
    log = f"loading\nI system_info: n_threads = 2 (n_threads_batch = 2) / 2 | {features}\nX = 1 |"
    assert probe.parse_system_info(log) == (["CPU", *backends], simd)


def test_loaded_files():
    log = (
        "   71:\tcalling init: /a b/libllama.so.0\n   71:\tcalling fini: /x [0]\n"
        "dyld[71]: <1A2B-3C> /opt/lib/libggml.dylib\n"
    )
    assert probe.parse_loaded_files(log) == ["/a b/libllama.so.0", "/opt/lib/libggml.dylib"]


@given(
    st.from_regex(r"[A-Za-z]+[0-9]{1,2}", fullmatch=True),
    st.text(st.characters(categories=["L", "N", "P"]) | st.just(" ")),
    st.integers(0, 10**7),
    st.integers(0, 10**7),
)
def test_any_device_name_survives(device_id, name, total, free):
    line = f"  {device_id}: {name} ({total} MiB, {free} MiB free)"
    assert probe.parse_devices(line) == [Device(device_id, name, total, free)]
