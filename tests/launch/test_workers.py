"""Plans over RPC workers. tests/cluster/test_rpc.py runs real ones."""

from dataclasses import replace

import pytest

from stoker.engine.info import RAM
from stoker.errors import DoesNotFitError, InputError
from stoker.launch.plan import GpuMemory
from stoker.units import GIB
from tests.support.planning import DENSE_32B, MOE_35B, Planner, card, codes, computer, use_of

TWO = "--rpc 127.0.0.1:1,127.0.0.1:2"


@pytest.fixture
def over_workers(plan):
    return Planner(replace(plan.engine, backends=("CPU", "RPC")))


def workers(*sizes):
    return [GpuMemory(f"RPC{index}", gib * GIB, gib * GIB) for index, gib in enumerate(sizes)]


def test_a_model_too_large_for_this_machine_is_split_by_the_room_of_each_worker(over_workers):
    with pytest.raises(DoesNotFitError):
        over_workers(DENSE_32B, computer(4))
    launch = over_workers(DENSE_32B, computer(4, *workers(20, 10)), TWO)
    large, small = map(int, over_workers.value(launch, "--tensor-split").split(","))
    assert large + small == 65 and 1.7 < large / small < 2.7
    assert all(device.use.total <= device.capacity for device in launch.devices)
    assert use_of(launch, RAM).total < GIB
    assert launch.options[0].flag == "--rpc"
    assert launch.workers == ("127.0.0.1:1", "127.0.0.1:2")
    assert codes(launch)["rpc-unauthenticated"].severity == "warning"


def test_what_fits_not_even_with_the_workers_is_refused(over_workers):
    with pytest.raises(DoesNotFitError):
        over_workers(DENSE_32B, computer(4, *workers(4, 4)), TWO)


def test_whole_layers_stay_here_since_experts_would_cross_the_network(over_workers):
    launch = over_workers(MOE_35B, computer(64, *workers(4, 4), card(8)), TWO)
    assert over_workers.option(launch, "--n-cpu-moe") is None
    assert 0 < int(over_workers.value(launch, "--gpu-layers")) < 41
    assert all(use_of(launch, name).weights for name in ("RPC0", "RPC1", "CUDA0"))


@pytest.mark.parametrize("given", ["box", "box:0", "box:70000", "[::1]:5", "a b:5", "a:5,a:5"])
def test_a_wrong_address_is_refused_by_name(over_workers, given):
    with pytest.raises(InputError, match=r"--rpc (has|names)"):
        over_workers(DENSE_32B, computer(64), preset={"EXTRA_ARGS": f"--rpc '{given}'"})
