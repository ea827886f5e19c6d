"""An automatic context that a long prompt has outgrown."""

import pytest

from stoker.launch.planner import plan_launch
from stoker.scheduler.launch import LoadOptions
from tests.support.planning import DENSE_8B, card, codes, computer, config_for, launch_facts, use_of


@pytest.fixture
def grow(plan):
    def grown(machine, tokens, options=None, preset=None):
        request = LoadOptions(options=options or {}, min_context=tokens).config()
        config = config_for(plan.engine, preset=preset).add(*request.choices)
        return plan_launch(config, launch_facts(plan.engine, DENSE_8B, machine))

    return grown


def test_it_doubles_up_to_what_fits(grow):
    automatic = grow(computer(16), 0)
    assert automatic.padded_context < 65536 < automatic.growth_limit < DENSE_8B.context_length
    assert grow(computer(16), 100).padded_context == automatic.padded_context
    assert grow(computer(16), automatic.padded_context + 1).padded_context == 65536
    assert grow(computer(16), 10**7).padded_context == automatic.growth_limit


def test_it_moves_no_weights_off_the_gpu(grow):
    machine = computer(64, card(16))
    automatic, grown = grow(machine, 0), grow(machine, 10**7)
    assert automatic.padded_context < grown.padded_context < grown.largest_context
    assert use_of(grown, "CUDA0").weights == use_of(automatic, "CUDA0").weights


@pytest.mark.parametrize("chosen", [{"options": {"num_ctx": 4096}}, {"preset": {"CTX": "4096"}}])
def test_a_chosen_context_stays(grow, chosen):
    launch = grow(computer(64), 10**5, **chosen)
    assert launch.padded_context == launch.growth_limit == 4096
    assert "context-below-trained" not in codes(launch)
