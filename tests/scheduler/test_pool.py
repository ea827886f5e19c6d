from hypothesis import given
from hypothesis import strategies as st

from stoker.kvcache.pool import Claim, Pool


def pool_of(*claims, capacity=2048):
    pool = Pool(capacity)
    pool.claims += claims
    pool.balance()
    return pool


def running(pool):
    pool.balance()
    return [claim.is_running for claim in pool.claims]


def test_short_requests_without_a_limit_run_side_by_side():
    assert running(pool_of(*(Claim(40) for _ in range(4)))) == [True] * 4


def test_a_request_that_is_alone_needs_no_count_but_a_second_waits_for_both():
    first, second = Claim(), Claim(40)
    pool = pool_of(first, second)
    assert running(pool) == [True, False]
    first.prompt_tokens = 40
    assert running(pool) == [True, True]


def test_prompts_that_do_not_fit_together_take_turns_and_none_jumps_the_queue():
    pool = pool_of(Claim(1200), Claim(1200), Claim(10))
    assert running(pool) == [True, False, False]
    del pool.claims[0]
    assert running(pool) == [True, True]


def test_the_youngest_pauses_when_the_pool_fills_and_goes_on_later():
    old, young = Claim(100), Claim(100)
    pool = pool_of(old, young)
    old.generated = young.generated = 850
    assert running(pool) == [True, True]
    old.generated = young.generated = 870
    assert running(pool) == [True, False]
    assert running(pool) == [True, False]
    pool.claims.remove(old)
    assert running(pool) == [True]


def test_a_share_is_safe_when_it_is_the_oldest_or_all_limits_fit():
    claims = Claim(100, limit=800), Claim(100, limit=800), Claim(100)
    pool = pool_of(*claims)
    assert [pool.is_safe(claim) for claim in claims] == [True, True, False]


REQUESTS = st.tuples(st.integers(1, 900), st.integers(1, 1500), st.booleans(), st.booleans())


@given(st.lists(REQUESTS, min_size=1, max_size=7), st.integers(1, 16), st.integers(0, 40))
def test_the_context_never_overflows_and_every_request_ends(requests, step, gap):
    """`step` tokens are written between two reports, as with speculation."""
    capacity = 1024
    pool, lengths, safe = Pool(capacity), {}, set()
    arrivals = {n * gap + n: request for n, request in enumerate(requests)}
    for tick in range(10_000):
        if request := arrivals.pop(tick, None):
            prompt, length, is_limited, is_streamed = request
            claim = Claim(prompt, limit=length if is_limited else None, is_streamed=is_streamed)
            lengths[claim] = min(length, capacity - prompt)
            pool.claims.append(claim)
        paused = [claim for claim in pool.balance() if not claim.is_running]
        assert safe.isdisjoint(paused)
        active = [claim for claim in pool.claims if claim.is_running]
        safe.update(filter(pool.is_safe, active))
        for claim in active:
            claim.generated = min(claim.generated + step, lengths[claim])
        assert sum(claim.prompt_tokens + claim.generated for claim in active) <= capacity
        pool.claims[:] = [claim for claim in pool.claims if claim.generated < lengths[claim]]
        if not pool.claims and not arrivals:
            return
    raise AssertionError("a request never ended")
