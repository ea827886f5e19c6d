import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.engine.info import Engine
from stoker.errors import InputError
from stoker.launch.config import Choice, ModelConfig, Source
from stoker.launch.flags import parse_words, read_flags, words_of
from stoker.launch.plan import checked, render
from stoker.launch.sources import from_flags
from tests.support.planning import config_for


def engine(usage):
    return Engine("old", "added", (), "", 0, "", (), (), (), usage)


COMMON = """\
----- common params -----

-c,    --ctx-size N                     tokens of context
                                        (env: LLAMA_ARG_CTX_SIZE)
-fa,   --flash-attn [on|off|auto]       attention
-kvo,  --kv-offload, -nkvo, --no-kv-offload
                                        where the cache lives

                                        (env: LLAMA_ARG_KV_OFFLOAD)
--no-host                               a switch that only looks like a negation
                                        (env: LLAMA_ARG_NO_HOST)
-ot,   --override-tensor <tensor name pattern>=<buffer type>,...
                                        placement
--control-vector-layer-range START END
                                        two values
--reasoning-budget N                    tokens of thought
"""
NEW = engine(
    COMMON
    + """\
-rea,  --reasoning [on|off|auto]        think
--reasoning-format FORMAT               where thoughts go
-lm,   --load-mode MODE                 how to load
--spec-draft-n-max N                    draft length
--draft, --draft-n, --draft-max N       the argument has been removed. use another
"""
)
OLD = engine(
    COMMON
    + """\
-fa,   --flash-attn                     a switch
-ngl,  --gpu-layers N                   a number only
--mlock                                 lock
--mmap, --no-mmap                       map
--draft, --draft-n, --draft-max N       draft length
"""
)


def rendered(config, engine):
    return words_of(option for option, _ in render(checked(config, engine)))


def launched(line, engine=NEW, **environ):
    return " ".join(rendered(config_for(engine, line, environ=environ), engine))


def test_help_gives_arity_negations_and_variables():
    flags = read_flags(NEW.help)
    arities = [flags.get(n).arity for n in ("-kvo", "-ot", "-fa", "--control-vector-layer-range")]
    assert arities == [0, 1, 1, 2]
    assert flags.get("-kvo").negations == ("-nkvo", "--no-kv-offload")
    assert flags.get("-kvo").variable == "LLAMA_ARG_KV_OFFLOAD"
    assert flags.get("--no-host").negations == ()


@pytest.mark.parametrize(
    ("line", "engine", "expected"),
    [
        ("--ctx_size=64 --reasoning-budget -1", NEW, "--ctx-size 64 --reasoning-budget -1"),
        ("-fa -c 64", NEW, "-c 64 -fa on"),
        ("--mlock --no-mmap", NEW, "--load-mode mlock"),
        ("--mlock", NEW, "--load-mode mmap+mlock"),
        ("--no-mmap -lm dio", NEW, "-lm dio"),
        ("--load-mode=mlock", NEW, "--load-mode mlock"),
        ("--load-mode=mlock", OLD, "--mlock --no-mmap"),
        ("-fa ON --reasoning yes", NEW, "-fa on --reasoning on"),
        ("--reasoning deepseek", NEW, "--reasoning-format deepseek"),
        ("-fa on -ngl all --reasoning on", OLD, "-fa -ngl 999"),
        ("-fa off --reasoning off", OLD, "--reasoning-budget 0"),
        ("--draft-max 8", NEW, "--spec-draft-n-max 8"),
        ("--spec-draft-n-max 8", OLD, "--draft-max 8"),
    ],
)
def test_spellings_of_any_age_fit_the_engine(line, engine, expected):
    assert launched(line, engine) == expected


@pytest.mark.parametrize(
    ("line", "environ", "expected"),
    [
        ("", {"LLAMA_ARG_CTX_SIZE": "64"}, "--ctx-size 64"),
        ("-c 32", {"LLAMA_ARG_CTX_SIZE": "junk"}, "-c 32"),
        ("", {"LLAMA_ARG_KV_OFFLOAD": "Off"}, "--no-kv-offload"),
        ("", {"LLAMA_ARG_KV_OFFLOAD": "1", "LLAMA_ARG_NO_KV_OFFLOAD": ""}, "--no-kv-offload"),
        ("", {"LLAMA_ARG_NO_HOST": "true"}, "--no-host"),
        ("", {"LLAMA_ARG_NO_HOST": "0", "LLAMA_ARG_CTX_SIZE": ""}, ""),
    ],
)
def test_variables_apply_unless_a_flag_overrides_them(line, environ, expected):
    assert launched(line, **environ) == expected


def test_a_bad_variable_is_named():
    with pytest.raises(InputError, match="LLAMA_ARG_CTX_SIZE"):
        launched("", LLAMA_ARG_CTX_SIZE="lots")


WORDS = st.sampled_from(["-c", "-fa", "-kvo", "--mlock", "-lm", "--x=1", "-c=", "8", "-1", "on"])


@given(st.lists(WORDS | st.text(max_size=4), max_size=6))
def test_any_words_are_refused_or_survive_a_round_trip(words):
    def read(words):
        flags = read_flags(NEW.help)
        return rendered(from_flags(parse_words(words, flags), Source.FLAG, flags), NEW)

    try:
        written = read(words)
    except InputError:
        return
    assert read(written) == written


@given(st.text("-, \nabN(env:)", max_size=200))
def test_any_text_can_be_read_as_help(text):
    assert all(name.startswith("-") for flag in read_flags(text) for name in flag.names)


def test_an_older_engine_loses_a_default_but_is_refused_what_was_asked_for():
    def asked(source):
        return ModelConfig((Choice(ModelConfig.cache_ram, 9, source, "CACHE_RAM=9"),))

    assert rendered(asked(Source.DEFAULT), OLD) == []
    with pytest.raises(InputError, match=r"'old' has no flag --cache-ram \(CACHE_RAM=9\)"):
        checked(asked(Source.PRESET), OLD)
