import contextlib
import re
from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from stoker.errors import DoesNotFitError, StokerError
from stoker.launch.architectures import INDEX_KEYS, RECURRENCES, WINDOWS
from tests.support import architectures
from tests.support.planning import (
    DENSE_8B,
    DENSE_32B,
    MOE_35B,
    card,
    computer,
    config_for,
    flags_of,
)

MODELS = st.sampled_from([DENSE_8B, DENSE_32B, MOE_35B])
RAM = st.integers(8, 256).map(lambda halves: halves / 2)
CARDS = st.lists(st.integers(1, 48).map(lambda halves: halves / 2), max_size=3).map(
    lambda sizes: [card(size, index) for index, size in enumerate(sizes)]
)
LINES = st.fixed_dictionaries(
    {},
    optional={
        "-c": st.integers(256, 300000),
        "-np": st.integers(1, 16),
        "-ub": st.sampled_from([128, 2048]),
        "-ngl": st.sampled_from([0, 10, 99]),
        "-ncmoe": st.integers(0, 50),
        "-ctk": st.just("q8_0"),
        "-fa": st.just("off"),
        "-t": st.integers(1, 64),
        "-cram": st.integers(0, 100),
        "-lm": st.sampled_from(["mmap", "none"]),
    },
).map(lambda flags: " ".join(f"{flag} {value}" for flag, value in flags.items()))
FEW = settings(max_examples=60)


@FEW
@given(MODELS, RAM, CARDS, LINES)
def test_a_plan_fits_and_keeps_the_users_values_or_is_refused_with_settings_that_fit(
    plan, header, ram, cards, line
):
    machine = computer(ram, *cards)
    try:
        launch = plan(header, machine, line)
    except DoesNotFitError as error:
        for remedy in re.findall("`(.*?)`", str(error)):
            plan(header, machine, f"{line} {remedy}")
        return
    assert all(device.use.total <= device.capacity for device in launch.devices)
    assert set(config_for(plan.engine, line).choices) <= set(launch.config.choices)
    assert all(option.reason for option in launch.options if option.source != "user")
    for lossy in ("-ctk", "-ctv", "--context-shift", "--cache-reuse"):
        assert (option := plan.option(launch, lossy)) is None or option.source == "user"
    plan(header, machine, f"{line} -c {launch.largest_context}")


@FEW
@given(MODELS, RAM, CARDS)
def test_the_command_line_says_everything_that_the_estimate_assumed(plan, header, ram, cards):
    machine = computer(ram, *cards)
    with contextlib.suppress(DoesNotFitError):
        launch = plan(header, machine)
        line = " ".join(flags_of(launch))
        assert plan(header, machine, line, {"LOAD_GUARD": "off"}).devices == launch.devices


def context_or_zero(plan, header, machine):
    with contextlib.suppress(DoesNotFitError):
        return plan(header, machine).padded_context
    return 0


@FEW
@given(MODELS, RAM, RAM)
def test_more_ram_never_gives_less_context(plan, header, ram, more):
    small, large = (context_or_zero(plan, header, computer(size)) for size in (ram, ram + more / 8))
    assert small <= large <= header.context_length


@FEW
@given(MODELS, st.integers(1, 96), st.integers(1, 16))
def test_a_larger_card_never_holds_fewer_weights(plan, header, quarters, more):
    small, large = (
        plan(header, computer(128, card(size / 4)), "-c 8192").devices[1].use.weights
        for size in (quarters, quarters + more)
    )
    assert small <= large


KEYS = sorted(set(re.findall(r'"([a-z_.]+)":', architectures.RECORDED.read_text())))
SCALARS = st.sampled_from([0, 1, 2, 7, -1, 2**31, 2**64, 1.5, float("nan"), True, "x"])
ODD = st.dictionaries(st.sampled_from(KEYS), SCALARS | st.lists(SCALARS, max_size=3).map(tuple))


@settings(max_examples=150)
@given(
    st.sampled_from(sorted({*WINDOWS, *RECURRENCES, *INDEX_KEYS, "newer"})),
    ODD,
    SCALARS | st.just(40),
    st.sampled_from([0, 1, 100, 2**63]),
    st.sampled_from([(), (card(8),), (card(8), card(4, 1))]),
)
def test_any_header_is_planned_or_refused(plan, architecture, odd, blocks, trained, cards):
    hparams = {**MOE_35B.hparams, **odd, "block_count": blocks}
    header = replace(MOE_35B, architecture=architecture, hparams=hparams, context_length=trained)
    with contextlib.suppress(StokerError):
        launch = plan(header, computer(64, *cards))
        assert all(size >= 0 for size in vars(launch.use).values())
