"""The automatic drafts, on models and machines that are not here."""

from dataclasses import replace

import pytest

from stoker.launch.config import draft_kinds, has_drafter
from stoker.launch.planner import plan_launch
from stoker.launch.speculation import after_failure
from stoker.notes import Note
from stoker.units import MIB
from tests.support.planning import (
    DENSE_8B,
    DENSE_32B,
    MOE_35B,
    PROJECTOR,
    Planner,
    card,
    codes,
    computer,
    config_for,
    launch_facts,
)

MATCH, LENGTH = "--spec-ngram-simple-size-n", "--spec-ngram-simple-size-m"
HEAD = {"blk.32.nextn.eh_proj.weight": 200 * MIB, "blk.32.ffn_up.weight": 400 * MIB}
HEADED = replace(
    DENSE_8B,
    hparams={**DENSE_8B.hparams, "block_count": 33, "nextn_predict_layers": 1},
    tensors={**DENSE_8B.tensors, **HEAD},
)
EXPERTS = replace(MOE_35B, architecture="qwen3moe", hparams={
    key: value for key, value in MOE_35B.hparams.items() if "ssm" not in key and "full" not in key
})  # fmt: skip


def ngrams(plan, launch):
    return tuple(plan.value(launch, flag) for flag in ("--spec-type", MATCH, LENGTH))


@pytest.mark.parametrize(
    ("header", "machine", "line", "match", "length"),
    [
        (DENSE_8B, computer(32), "", "6", "15"),
        (DENSE_8B, computer(32, card(24)), "", "4", "11"),
        (DENSE_8B, computer(32), "-np 4 -b 32", "6", "7"),
        (DENSE_8B, computer(32), f"{LENGTH} 31", "6", "31"),
        (DENSE_8B, computer(32), f"{MATCH} 20", "20", "20"),
        (MOE_35B, computer(64), "", "10", "11"),
        (EXPERTS, computer(64), "", "10", "11"),
    ],
)
def test_ngrams_suit_the_model(plan, header, machine, line, match, length):
    launch = plan(header, machine, line)
    assert ngrams(plan, launch) == ("ngram-simple", match, length)
    assert plan.option(launch, "--spec-type").source == "auto"


def test_drafts_are_short_on_stokers_kernels(plan):
    on_a_cpu = plan(DENSE_8B, computer(32), kernels="avx2")
    assert ngrams(plan, on_a_cpu) == ("ngram-simple", "5", "5")
    on_a_gpu = plan(DENSE_8B, computer(32, card(24)), kernels="avx2")
    assert ngrams(plan, on_a_gpu) == ("ngram-simple", "4", "11")


def test_experts_are_drafted_for_with_care_only_in_ram(plan):
    whole, split = (plan(EXPERTS, computer(64, card(gib)), "-c 4096") for gib in (48, 8))
    assert (plan.value(whole, MATCH), plan.value(split, MATCH)) == ("4", "10")
    copying = plan(EXPERTS, computer(64, card(8)), preset={"OP_OFFLOAD_MIN_BATCH": "8"})
    assert not draft_kinds(copying.config)


@pytest.mark.parametrize(
    "asked",
    [
        {"preset": {"SPEC": "off"}},
        {"preset": {"SPEC": "OFF"}, "line": "-md small.gguf", "draft": DENSE_8B},
        {"line": "--spec-type none"},
        {"environ": {"LLAMA_ARG_SPEC_TYPE": "none"}},
        {"line": "--embedding"},
        {"line": "-np 64 -b 128"},
    ],
)
def test_nothing_drafts(plan, asked):
    launch = plan(HEADED, computer(64), **asked)
    assert plan.value(launch, "--spec-type") in (None, "none")
    assert (draft_kinds(launch.config), launch.use.draft) == ([], 0)


def test_an_engine_without_the_flags_is_left_alone(plan):
    older = Planner(replace(plan.engine, help=plan.engine.help.replace("--spec-", "--other-")))
    assert not draft_kinds(older(HEADED, computer(32)).config)


def test_a_named_draft_needs_no_other_flag(plan):
    launch = plan(DENSE_32B, computer(128), "-md small.gguf", draft=DENSE_8B)
    assert plan.value(launch, "--spec-type") == "draft-simple,ngram-simple"
    by_hand = plan(DENSE_32B, computer(128), "-md s.gguf --spec-type draft-simple", draft=DENSE_8B)
    assert ngrams(plan, by_hand) == ("draft-simple", None, None)


def test_a_head_is_used_and_counted(plan):
    launch, off = (plan(HEADED, computer(64), "-c 8192", {"SPEC": s}) for s in ("", "off"))
    assert plan.value(launch, "--spec-type") == "draft-mtp,ngram-simple"
    assert launch.use.draft > 0
    assert launch.use.weights >= off.use.weights + sum(HEAD.values())


def test_a_head_never_moves_a_layer_off_the_gpu(plan):
    kinds = set()
    for half_gib in range(6, 24):
        machine = computer(64, card(half_gib / 2))
        launch, off = (plan(HEADED, machine, "", {"SPEC": spec}) for spec in ("", "off"))
        assert plan.value(launch, "-ngl") == plan.value(off, "-ngl")
        assert ("spec-head-unused" in codes(launch)) != has_drafter(launch.config)
        kinds.add(plan.value(launch, "--spec-type"))
    assert kinds == {"ngram-simple", "draft-mtp,ngram-simple"}


def test_each_failure_gives_up_one_thing(plan):
    launch = plan(DENSE_32B, computer(128), "-md small.gguf", draft=DENSE_8B)
    second = after_failure(launch, "Why.")
    assert ngrams(plan, second) == ("ngram-simple", "6", "15")
    assert (plan.option(second, "-md"), second.use.draft) == (None, 0)
    third = after_failure(second, "Why.")
    assert ngrams(plan, third) == (None, None, None)
    text = "Speculation is off, because the model failed to load with ngram-simple. Why."
    assert codes(third)["speculation-failed"] == Note("speculation-failed", text, "warning")


@pytest.mark.parametrize("preset", [{}, {"SPEC": "auto"}])
def test_a_projector_leaves_the_head_on(plan, preset):
    facts = launch_facts(plan.engine, HEADED, computer(32), projector=PROJECTOR)
    seeing = replace(facts.model, projector=facts.model.weights[0])
    facts = replace(facts, model=seeing, engine=replace(facts.engine, build=12000))
    assert "draft-mtp" in plan_launch(config_for(plan.engine, "", preset), facts).config.draft_kinds
