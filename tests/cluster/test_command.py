"""What `stoker cluster` refuses before it starts anything."""

import socket
import sys

import pytest

from stoker.cluster.gateway import require_ray
from stoker.cluster.wire import ClusterOptions
from stoker.errors import StokerError
from tests.support.commands import stoker


def test_without_the_extra_it_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(StokerError, match=r"\[cluster\]"):
        require_ray(ClusterOptions())


@pytest.mark.parametrize(
    ("words", "named"),
    [("--nodes 0", "from 1 to 16"), ("--nodes two", "'two'"), ("--gpus 1", "Give --ray too")],
)
def test_a_wrong_option_is_named(words, named):
    assert named in stoker("cluster", *words.split(), status=2).stderr


@pytest.mark.full
def test_a_wrong_address_is_refused_at_once():
    assert "HOST:PORT" in stoker("cluster", "--ray", "ray://127.0.0.1", status=2).stderr
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        assert "No Ray cluster answers" in stoker("cluster", "--ray", address, status=1).stderr
