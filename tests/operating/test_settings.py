import math

import pytest

from stoker.errors import InputError
from stoker.settings import SWITCH, Settings, declared_in, load_settings

SWITCHES = {
    field: variable.names[0]
    for field, variable in declared_in(Settings).items()
    if variable.kind is SWITCH
}


def test_all_of_stokers_switches_read_the_same_words_and_refuse_others():
    assert {"cache", "obeys_control_tokens", "load_guard"} < SWITCHES.keys()
    for field, name in SWITCHES.items():
        for words, value in (("1 ON true yes enabled", True), ("0 off No disabled none", False)):
            for word in words.split():
                assert getattr(load_settings({name: word}), field) is value, (name, word)
        with pytest.raises(InputError, match=f"{name} is 'of'. Set it to on or off"):
            load_settings({name: "of"})


def test_other_programs_variables_keep_their_reading():
    settings = load_settings({"OLLAMA_DEBUG": "2", "OLLAMA_NOHISTORY": "0", "HF_HUB_OFFLINE": "2"})
    assert (settings.logs_polls, settings.no_history, settings.hub_offline) == (True, False, False)


def test_zero_is_a_value_and_stokers_name_wins():
    zeros = dict.fromkeys(("STOKER_KEEP_ALIVE", "STOKER_LOAD_TIMEOUT", "STOKER_NUM_PARALLEL"), "0")
    settings = load_settings({**zeros, "OLLAMA_KEEP_ALIVE": "1h", "OLLAMA_NUM_PARALLEL": "3"})
    assert (settings.keep_alive, settings.load_timeout, settings.num_parallel) == (0, math.inf, 0)
