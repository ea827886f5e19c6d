import json

from stoker.models.names import parse_name
from tests.support.commands import stoker
from tests.support.server import serving

# Little enough that every machine has it free, so that two plans agree.
SMALL = {"STOKER_MAX_MEMORY": "1500M"}


def test_the_route_gives_what_the_command_prints():
    printed = json.loads(stoker("recommend", "--json", env=SMALL).stdout)
    with serving(env=SMALL) as server:
        assert server.call("/stoker/recommend").json == printed
    models = printed["models"]
    purposes = {purpose for model in models for purpose in model["purposes"]}
    assert purposes == {"chat", "coding", "vision", "embedding"}
    assert all(str(parse_name(model["name"])) == model["name"] for model in models)
    assert {model["purposes"][0] for model in models if model["fits"]} == {"embedding"}


def test_a_model_that_fits_has_a_context_and_a_speed():
    _, smallest, *others = stoker("recommend", env={"STOKER_MAX_MEMORY": "4G"}).stdout.splitlines()
    *_, place, context, _, rate, unit = smallest.split()
    assert (place, unit) == ("CPU", "tokens/s")
    assert int(context) >= 8192
    assert float(rate) < 1000
    assert all("too large" in row for row in others if "coding" in row)


def test_an_empty_list_points_to_it():
    assert "`stoker recommend`" in stoker("list").stderr
