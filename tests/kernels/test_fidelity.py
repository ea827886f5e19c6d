"""A real model predicts a real text as well with the kernels as without."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from benchmarks.fidelity import MANUAL, compare
from tests.support.ggml import RUNNABLE


# The change in perplexity has a standard error of 0.32% in the short run and 0.16% in the long.
@pytest.mark.parametrize(
    ("tokens", "noise"), [(512, 0.005), pytest.param(2560, 0, marks=pytest.mark.full)]
)
@pytest.mark.skipif(not RUNNABLE, reason="No kernels run on this machine.")
def test_perplexity_is_within_half_a_percent_of_stock(models, tokens, noise):
    arguments = models["chat"].weights[0], MANUAL, [], tokens, 135, 32
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        comparisons = process.submit(compare, *arguments).result()
    print(*comparisons, sep="\n")
    assert abs(comparisons[-1].perplexity_change) < 0.005 + noise
    # Two builds of the stock engine diverge by 0.0035. Without the kernels it would be 0.
    assert all(0 < each.divergence.mean() < 0.006 for each in comparisons)
