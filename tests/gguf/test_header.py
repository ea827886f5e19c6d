import os
import struct
import tracemalloc

import gguf as reference
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.errors import InputError
from stoker.gguf.header import TENSOR_TYPES, Skipped, read_header
from stoker.gguf.model import model_facts
from tests.support.ggufs import ARRAY, STRING, UINT32, gguf, model

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
VARIED = gguf(
    {
        "general.architecture": "llama",
        "llama.heads": [1, 2],
        "llama.context_length": 8,
        "tokenizer.ggml.tokens": ["a", "bc"],
        "flag": True,
    }
)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("header") / "model.gguf"

    def write(data):
        path.write_bytes(data)
        return path

    return write


def test_agrees_with_llama_cpps_own_writer_and_reader(tmp_path):
    path = tmp_path / "model.gguf"
    writer = reference.GGUFWriter(path, "llama")
    writer.add_custom_alignment(64)
    numbers = {"uint8": 200, "int8": -3, "uint16": 60_000, "int16": -300, "uint32": 2**31}
    numbers |= {"int32": -(2**30), "uint64": 2**63, "int64": -(2**62), "float32": 0.5}
    numbers |= {"float64": 0.1, "bool": True, "string": "naïve 火"}
    for kind, value in numbers.items():
        getattr(writer, f"add_{kind}")(kind, value)
    writer.add_array("heads", [4, 0, 4])
    writer.add_tensor("a", np.zeros((3, 5), np.float16))
    writer.add_tensor(
        "b", np.zeros((2, 144), np.uint8), raw_dtype=reference.GGMLQuantizationType.Q4_K
    )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    header = read_header(path)

    assert {key: header.metadata[key] for key in numbers} == numbers
    assert header.metadata["heads"] == (4, 0, 4)
    assert [(t.name, t.shape, t.size, header.data_offset + t.offset) for t in header.tensors] == [
        (t.name, tuple(t.shape), t.n_bytes, t.data_offset)
        for t in reference.GGUFReader(path).tensors
    ]


def test_tensor_sizes_agree_with_llama_cpp():
    # Q8_1 is never stored in a file, and older gguf packages give it the wrong size.
    known = {k: v for k, v in reference.GGML_QUANT_SIZES.items() if k.name != "Q8_1"}
    shared = known.keys() & TENSOR_TYPES.keys()
    assert len(shared) >= 30
    assert {k: TENSOR_TYPES[k] for k in shared} == {k: (k.name, *known[k]) for k in shared}


def test_a_large_vocabulary_is_passed_over_in_little_memory(file):
    words = [f"token{n}" * (n % 5) for n in range(150_000)]
    words[70_000] = "x" * 3_000_000
    path = file(gguf({"tokens": words, "merges": words, "types": [1] * 150_000, "last": "here"}))

    tracemalloc.start()
    header = read_header(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    skipped = Skipped(150_000)
    assert header.metadata == {
        "tokens": skipped,
        "merges": skipped,
        "types": skipped,
        "last": "here",
    }
    assert peak < 4 * 2**20


def test_a_long_string_is_passed_over(file):
    header = read_header(file(gguf({"long": "x" * (2**20 + 1), "last": 1})))
    assert header.metadata == {"long": Skipped(2**20 + 1), "last": 1}


def test_reads_version_2(file):
    assert read_header(file(gguf({"a": 1}, version=2))).metadata == {"a": 1}


def test_a_newer_tensor_type_is_not_refused(file):
    path = file(gguf({"general.architecture": "llama"}, [("weight", 999)]))
    assert model_facts([path]).quantization == "unknown"


@pytest.mark.parametrize(
    ("data", "named"),
    [
        (b"", "is empty"),
        (b"GGU", "truncated: it ends inside its header"),
        (model()[:-1], "truncated: it has .* bytes, and its tensors need"),
        (b"<!DOCTYPE html><html>", "HTML page"),
        (b"\xef\xbb\xbf\r\n  <HTML>", "HTML page"),
        ("<!doctype html>".encode("utf-16"), "HTML page"),
        (LFS_POINTER.encode(), "Git LFS pointer"),
        (LFS_POINTER.replace("\n", "\r\n").encode("utf-8-sig"), "Git LFS pointer"),
        (b'{"error": "Entry not found"}', "is JSON"),
        (b"GGUF\0\0\0\3" + bytes(16), "big-endian"),
        (gguf({}, version=1), "version 1"),
        (gguf({}, version=4), "newer than 3"),
        (b"tjgg\3\0\0\0", "old GGML format"),
        (struct.pack("<Q", 60) + b'{"__metadata__":', "holds safetensors"),
        (b"PK\3\4", "PyTorch checkpoint"),
        (bytes(4096), "starts with zeros"),
        (b"hello", "not a GGUF file"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0), "tensors, over the limit"),
        (b"GGUF" + struct.pack("<IQQ", 3, 0, 2**60), "keys, over the limit"),
        (gguf({"a": struct.pack("<IQ", STRING, 2**63)}), "over the limit of 256"),
        (gguf({"a": struct.pack("<IIQ", ARRAY, UINT32, 2**63)}), "over the limit of 256"),
        (gguf({"a": struct.pack("<IIQ", ARRAY, STRING, 2**40)}), "4,194,304 strings"),
        (gguf({"a": struct.pack("<IIQQ", ARRAY, STRING, 5000, 2**64 - 1)}), "over the limit"),
        (gguf({"a": struct.pack("<IIQQ", ARRAY, STRING, 1, 2**40)}), "over the limit of 16"),
        (gguf({"a": struct.pack("<IIQ", ARRAY, ARRAY, 1)}), "type 9"),
        (gguf({"general.alignment": 0}), "alignment"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_names_the_fault(file, data, named):
    with pytest.raises(InputError, match=named):
        read_header(file(data))


def test_many_short_arrays_cannot_fill_memory(file):
    array = struct.pack("<IIQ", ARRAY, 0, 4096) + bytes(4096)
    with pytest.raises(InputError, match="values outside the vocabulary"):
        read_header(file(gguf({str(n): array for n in range(300)})))


def test_names_what_is_not_a_file(tmp_path):
    os.mkfifo(tmp_path / "pipe.gguf")
    for name, named in ((".", "a folder"), ("pipe.gguf", "a pipe"), ("no.gguf", "No such file")):
        with pytest.raises(InputError, match=named):
            read_header(tmp_path / name)


def test_every_cut_is_named_as_truncation(file):
    long = gguf({"tokens": ["ab"] * 5000, "scores": [0.5] * 5000})
    cuts = [VARIED[:n] for n in range(1, len(VARIED))] + [long[:n] for n in range(99, 70_000, 997)]
    for data in cuts:
        with pytest.raises(InputError, match="truncated"):
            read_header(file(data))


@given(st.dictionaries(st.integers(8, 260), st.integers(0, 255), min_size=1, max_size=4))
def test_any_damage_gives_facts_or_an_input_error(file, changes):
    path = file(bytes(changes.get(index, byte) for index, byte in enumerate(VARIED)))
    try:
        assert model_facts([path]).architecture
    except InputError as error:
        assert str(path) in str(error)
