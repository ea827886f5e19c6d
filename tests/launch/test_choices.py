from dataclasses import replace

import pytest

from stoker.errors import DoesNotFitError, InputError
from stoker.units import GIB, MIB
from tests.support.planning import (
    DENSE_8B,
    DENSE_32B,
    MOE_35B,
    card,
    codes,
    computer,
    flags_of,
    model,
)

DESKTOP = computer(32)


def trained_for(tokens, header=DENSE_8B):
    return replace(header, context_length=tokens)


@pytest.mark.parametrize(
    ("ram", "least", "most"),
    [
        (6.5, 4096, 8192),
        (8, 8192, 16384),
        (16, 32768, 32768),
        (64, 40000, 65536),
        (256, 131072, 131072),
    ],
)
def test_the_context_grows_with_the_machine_but_leaves_most_of_it(plan, ram, least, most):
    launch = plan(DENSE_8B, computer(ram))
    assert least <= launch.padded_context <= most
    assert launch.use.kv <= ram * GIB / 4
    assert ("context-below-trained" in codes(launch)) == (launch.padded_context < 131072)


def test_the_note_on_a_short_context_names_a_size_that_fits(plan):
    launch = plan(DENSE_8B, computer(16))
    assert f"--ctx-size {launch.largest_context}" in codes(launch)["context-below-trained"].text
    assert plan(DENSE_8B, computer(16), f"-c {launch.largest_context}")
    with pytest.raises(DoesNotFitError):
        plan(DENSE_8B, computer(16), f"-c {launch.largest_context + 256}")


@pytest.mark.parametrize(
    ("line", "preset", "expected"),
    [
        ("", {}, (4, True, 8192)),
        ("-np -1", {}, (4, True, 8192)),
        ("-np 2", {}, (2, False, 16384)),
        ("-np 8 -kvu", {}, (8, True, 8192)),
        ("", {"PARALLEL": "1"}, (1, False, 8192)),
        ("--no-kv-unified", {}, (1, False, 8192)),
        ("--kv-unified-per-slot 1024", {}, (4, True, 4096)),
        ("-c 0", {}, (4, True, 8192)),
        ("-c 1000 -np 3", {}, (3, False, 1536)),
    ],
)
def test_slots_mean_what_they_mean_to_llama_server(plan, line, preset, expected):
    launch = plan(trained_for(8192), DESKTOP, line, preset)
    assert (launch.slots, launch.is_unified, launch.padded_context) == expected


@pytest.mark.parametrize(
    ("line", "preset", "environ", "tokens", "source"),
    [
        ("-c 1024", {"CTX": "2048"}, {"LLAMA_ARG_CTX_SIZE": "4096"}, "1024", "user"),
        ("", {"CTX": "2048"}, {"LLAMA_ARG_CTX_SIZE": "4096"}, "2048", "preset"),
        ("", {}, {"LLAMA_ARG_CTX_SIZE": "4096"}, "4096", "environment"),
        ("", {}, {}, "8192", "auto"),
    ],
)
def test_the_strongest_wish_is_passed_once(plan, line, preset, environ, tokens, source):
    launch = plan(trained_for(8192), DESKTOP, line, preset, environ)
    (option,) = (o for o in launch.options if o.flag in ("-c", "--ctx-size"))
    assert (option.values, option.source) == ((tokens,), source)


def test_flags_that_add_up_are_all_kept(plan):
    launch = plan(DENSE_8B, DESKTOP, "--lora b", {"EXTRA_ARGS": "--lora a"})
    assert [o.values for o in launch.options if o.flag == "--lora"] == [("a",), ("b",)]


def test_the_public_address_and_key_never_reach_the_engine(plan):
    preset = {"HOST": "0.0.0.0", "PORT": "8081", "EXTRA_ARGS": "--port=9000 --api-key secret"}
    words = flags_of(plan(DENSE_8B, DESKTOP, "", preset))
    assert not {"--host", "--port", "--api-key", "0.0.0.0", "secret"} & set(words)


@pytest.mark.parametrize(
    ("preset", "named"),
    [
        ({"CTX": "8k"}, "CTX is .8k"),
        ({"KV_TYPE": "q9"}, "KV_TYPE is .q9.*q8_0"),
        ({"NGL": "many"}, "NGL is .many"),
        ({"REASONING": "sometimes"}, "REASONING is .sometimes"),
        ({"PARALLEL": "100000"}, "PARALLEL"),
        ({"TEMP": "warm"}, "TEMP is .warm"),
        ({"EXTRA_ARGS": "--ctx-sise 8"}, "Did you mean --ctx-size"),
        ({"EXTRA_ARGS": "--path /"}, "does not offer --path"),
        ({"EXTRA_ARGS": "-ot ((=CPU"}, "REGEX=DEVICE"),
        ({"EXTRA_ARGS": "-ts a,b"}, "a number for each GPU"),
        ({"EXTRA_ARGS": "-dev CUDA0"}, "CUDA0, which the engine lacks"),
        ({"EXTRA_ARGS": "--rpc 127.0.0.1:1"}, "cannot use --rpc"),
    ],
)
def test_what_the_engine_would_reject_is_refused_by_name(plan, preset, named):
    with pytest.raises(InputError, match=named):
        plan(DENSE_8B, DESKTOP, "", preset)


def test_the_prompt_cache_and_checkpoints_are_bounded_by_free_ram(plan):
    small, large = plan(MOE_35B, computer(26)), plan(MOE_35B, computer(512))
    checkpoints = int(plan.value(small, "--ctx-checkpoints")) * small.use.recurrent
    growth = int(plan.value(small, "--cache-ram")) * MIB + checkpoints
    assert small.use.total + growth <= small.devices[0].capacity
    assert plan.value(large, "--cache-ram") == "8192"


@pytest.mark.parametrize("ram", [32, 512])
@pytest.mark.parametrize("flags", ["-c 8192", "-c 131072", "-c 65536 --ctx-checkpoints 6"])
def test_a_full_list_of_checkpoints_covers_the_context_and_keeps_its_first(plan, ram, flags):
    launch = plan(MOE_35B, computer(ram), flags)
    count, step = launch.config.checkpoints, launch.config.checkpoint_step
    assert (count - 4) * step >= launch.context_per_request
    assert count * launch.checkpoint <= GIB or (count - 5) * step < launch.context_per_request


def test_weights_are_read_once_where_the_mapped_file_would_crowd_the_machine(plan):
    roomy, tight = (plan(DENSE_8B, computer(ram), "-c 8192") for ram in (32, 8))
    assert plan.option(roomy, "--load-mode") is None
    assert plan.value(tight, "--load-mode") == "none"
    assert tight.use.weights == sum(DENSE_8B.tensors.values()) < 0.6 * roomy.use.weights


def test_weights_that_the_kernels_read_in_place_are_counted_once_and_stay_mapped(plan):
    def weights(header=DENSE_8B, **engine):
        return plan(header, computer(64), "-c 4096", **engine).use.weights

    size = sum(DENSE_8B.tensors.values())
    assert weights(kernels="avx2") == size < weights()
    assert weights(kernels="avx2", simd=("AVX2", "AMX_INT8")) == weights()
    other_type = replace(DENSE_8B, tensor_types=dict.fromkeys(DENSE_8B.tensors, "IQ4_NL"))
    assert weights(other_type, kernels="avx2") == weights()
    assert plan.option(plan(DENSE_8B, computer(12), kernels="avx2"), "--load-mode") is None


def test_a_draft_and_an_mtp_head_are_counted(plan):
    drafted = plan(DENSE_32B, computer(128), "-c 8192 -md small.gguf", draft=DENSE_8B)
    assert drafted.use.draft > sum(DENSE_8B.tensors.values()) + 1 * GIB
    with_head = replace(MOE_35B, hparams={**MOE_35B.hparams, "nextn_predict_layers": 1})
    off, on = (
        plan(with_head, computer(128), f"-c 8192 {x}") for x in ("", "--spec-type draft-mtp")
    )
    assert off.use.draft == 0
    assert on.use.draft == pytest.approx(16 * MIB + on.use.compute, rel=0.1)
    assert on.use.recurrent == 4 * off.use.recurrent


def test_what_cannot_fit_says_what_would(plan):
    with pytest.raises(DoesNotFitError, match=r"16.0 GiB of cache.*`--ctx-size \d+`.*q8_0.*lossy"):
        plan(DENSE_8B, computer(16), "-c 131072")
    with pytest.raises(DoesNotFitError, match=r"No setting makes it fit.*STOKER_LOAD_GUARD=off"):
        plan(DENSE_32B, computer(16))
    with pytest.raises(DoesNotFitError, match="STOKER_MAX_MEMORY"):
        plan(DENSE_8B, replace(DESKTOP, ram_limit=2 * GIB))


def test_without_the_guard_weights_stay_mapped_and_a_warning_says_so(plan):
    launch = plan(DENSE_32B, computer(16), "", {"LOAD_GUARD": "off"})
    assert codes(launch)["does-not-fit"].severity == "warning"
    assert plan.option(launch, "--no-repack")
    assert plan.option(launch, "--load-mode") is None


def test_the_retry_halves_only_an_automatic_context(plan):
    assert plan(DENSE_8B, computer(16), shrink=True).padded_context == 16384
    with pytest.raises(DoesNotFitError, match="no automatic choice"):
        plan(DENSE_8B, computer(16), "-c 32768", shrink=True)


def test_an_unknown_architecture_is_named(plan):
    launch = plan(replace(DENSE_8B, architecture="newer"), DESKTOP)
    assert "'newer'" in codes(launch)["unknown-architecture"].text


def test_an_encoder_has_no_cache_and_takes_whole_inputs(plan):
    hparams = {**DENSE_8B.hparams, "attention.causal": False, "block_count": 4}
    encoder = model("bert", hparams, 30522, {"attn_q": 5}, {"token_embd": 20}, "embedding")
    launch = plan(encoder, DESKTOP, "-ub 64")
    assert (launch.use.kv, plan.value(launch, "-ub"), plan.value(launch, "-b")) == (
        0,
        "8192",
        "8192",
    )
    assert "batch-raised" in codes(launch)
    assert plan.option(launch, "--embedding")


def test_only_a_warm_up_that_does_no_good_is_left_out(plan):
    def warms_up(*asked):
        option = plan.option(plan(*asked), "--no-warmup")
        return option is None or option.flag == "--warmup"

    assert not warms_up(DENSE_8B, computer(32))
    assert warms_up(DENSE_8B, computer(32), "--warmup")
    assert warms_up(DENSE_8B, computer(32, card(24)))
    assert warms_up(MOE_35B, computer(64))
