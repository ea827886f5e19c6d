import asyncio
import math
import random
from dataclasses import astuple

import pytest

from stoker.bench.compare import (
    Thresholds,
    judge,
    paired_difference,
    paired_ratio,
    paired_rounds,
    t_critical,
)


@pytest.mark.parametrize(
    ("freedom", "tabulated"),
    [(1, 12.706), (2, 4.303), (3, 3.182), (4, 2.776), (9, 2.262), (30, 2.042), (1000, 1.962)],
)
def test_t_matches_the_tables(freedom, tabulated):
    assert t_critical(freedom) == pytest.approx(tabulated, abs=5e-4)


def test_a_difference_with_its_interval():
    # Differences 1 to 5: mean 3, standard error sqrt(0.5).
    estimate = paired_difference([11, 22, 33, 44, 55], [10, 20, 30, 40, 50])
    assert astuple(estimate) == pytest.approx((3, 1.0368, 4.9632), abs=1e-4)


def test_a_ratio_is_geometric():
    # Ratios 1, 2 and 4: in log2, mean 1 and standard error 1 / sqrt(3).
    factor = 2 ** (4.30265 / math.sqrt(3))
    estimate = paired_ratio([5, 20, 400], [5, 10, 100])
    assert astuple(estimate) == pytest.approx((2, 2 / factor, 2 * factor), rel=1e-5)


def test_pairing_cancels_noise_that_both_sides_share():
    assert astuple(paired_ratio([9, 90, 45], [10, 100, 50])) == pytest.approx((0.9, 0.9, 0.9))


def test_the_interval_holds_the_true_ratio_95_times_in_100():
    noise = random.Random(0)

    def covers():
        ours, theirs = ([rate * noise.lognormvariate(0, 0.2) for _ in range(5)] for rate in (9, 10))
        estimate = paired_ratio(ours, theirs)
        return estimate.low < 0.9 < estimate.high

    assert sum(covers() for _ in range(2000)) / 2000 == pytest.approx(0.95, abs=0.015)


@pytest.mark.parametrize(
    ("ratios", "expected"),
    [
        ([1.01, 1.01, 1.01], "negligible"),
        ([2, 2], "inconclusive"),
        ([0.9, 2, 1.3], "inconclusive"),
        ([1.3, 1.31, 1.29], "significant"),
    ],
)
def test_an_effect_must_be_large_and_beyond_the_noise(ratios, expected):
    assert judge(ratios, Thresholds(least_mean=1.03, fewest_rounds=3))[0] == expected


def test_sides_take_turns_to_go_first_and_outputs_keep_their_order():
    ran = []

    async def measure(side, number):
        ran.append(side)
        return f"{side}{number}"

    async def rounds():
        return ["".join(outputs) async for outputs in paired_rounds("abc", measure, range(4))]

    assert asyncio.run(rounds()) == ["a0b0c0", "a1b1c1", "a2b2c2", "a3b3c3"]
    assert "".join(ran) == "abcbcacababc"
