import pytest

from stoker.models.in_place import choose_variant, find_variants

FILES = [
    "README.md",
    "._M-Q5_K_M.gguf",
    "M-Q4_K_M.gguf",
    "M-Q4_K.gguf",
    "M-IQ4_XS.gguf",
    "M-UD-Q4_K_XL.gguf",
    "M-UD-Q2_K.gguf",
    "M-Q2_K.gguf",
    "M-Q4_0_4_4.gguf",
    "m.bf16.gguf",
    "m-fp16.gguf",
    "m_q5_0-it.gguf",
    "M-Balanced.gguf",
    "M.imatrix.gguf",
    "mtp-M-Q3_K_S.gguf",
    "Q8_0/model-00001-of-00002.gguf",
    "Q8_0/model-00002-of-00002.gguf",
    "mmproj-F32.gguf",
]


def chosen(files, tag=None):
    variant = choose_variant(find_variants(files), tag)
    return variant and variant.weights[0]


@pytest.mark.parametrize(
    ("tag", "file"),
    [
        (None, "M-Q4_K_M.gguf"),
        ("q4_k_m", "M-Q4_K_M.gguf"),
        ("Q4_K", "M-Q4_K.gguf"),
        ("F16", "m-fp16.gguf"),
        ("BF16", "m.bf16.gguf"),
        ("Q2_K", "M-Q2_K.gguf"),
        ("ud-Q2_K", "M-UD-Q2_K.gguf"),
        ("Q4_K_XL", "M-UD-Q4_K_XL.gguf"),
        ("Q5_0", "m_q5_0-it.gguf"),
        ("Q8_0", "Q8_0/model-00001-of-00002.gguf"),
        ("balanced", "M-Balanced.gguf"),
        ("m-iq4_xs.gguf", "M-IQ4_XS.gguf"),
        ("Q8_0_model-00002-of-00002.gguf", "Q8_0/model-00001-of-00002.gguf"),
        *((tag, None) for tag in ("Q4", "Q4_XS", "Q4_0", "F32", "Q3_K_S", "Q5_K_M", "imatrix")),
    ],
)
def test_a_tag_matches_whole_words(tag, file):
    assert chosen(FILES, tag) == file


def test_each_listed_tag_finds_its_own_variant():
    variants = find_variants([*FILES, "other-Q4_K_M.gguf", "old/M-Q4_K_M.gguf"])
    assert [choose_variant(variants, variant.tag) for variant in variants] == variants


def test_the_default_is_the_nearest_to_four_bits():
    order = ["Q4_K_M", "UD-Q4_K_XL", "Q4_K_S", "IQ4_XS", "Q4_0", "Q5_K_M", "Q6_K", "Q8_0", "F16"]
    order += ["BF16", "F32", "Q3_K_M", "Q2_K"]
    assert [v.tag for v in find_variants(f"m-{name}.gguf" for name in order)] == order


def test_whole_variants_come_before_those_that_lack_a_shard():
    whole, partial = find_variants(["m-Q4_K_M-00002-of-00002.gguf", "m-Q8_0.gguf"])
    assert (whole.missing, partial.missing) == ((), ("m-Q4_K_M-00001-of-00002.gguf",))


@pytest.mark.parametrize(
    ("model", "projectors"),
    [
        ("m-Q8_0.gguf", ["mmproj-m-f16.gguf", "mmproj-m-Q8_0.gguf", "mmproj-m-BF16.gguf"]),
        ("Q8_0/m.gguf", ["mmproj-F32.gguf", "other/mmproj-F16.gguf"]),
        ("a/m.gguf", ["a/mmproj-F32.gguf", "mmproj-F16.gguf"]),
        ("v-7b-Q4_0.gguf", ["v-7b.mmproj-Q8_0.gguf", "v-3b.mmproj-f16.gguf"]),
    ],
)
def test_the_matching_projector(model, projectors):
    [variant] = find_variants([model, *projectors])
    assert variant.projector == projectors[0]


def test_a_draft_head_is_not_taken_for_the_model_beside_it():
    shards = [f"BF16/M-BF16-0000{n}-of-00002.gguf" for n in (1, 2)]
    assert chosen([*shards, "MTP/M-BF16-MTP.gguf"], "BF16") == shards[0]
    assert chosen(["M-IQ3_S-mtp.gguf", "M-DFlash2-IQ4_XS.gguf"]) == "M-IQ3_S-mtp.gguf"
    assert chosen(["M-DFlash-Q8_0.gguf"]) == "M-DFlash-Q8_0.gguf"
