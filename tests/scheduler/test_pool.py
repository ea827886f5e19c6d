from hypothesis import given
from hypothesis import strategies as st

from stoker.kvcache.pool import Claim, Pool


def pool_of(*shares, capacity=2048):
    pool = Pool(capacity)
    pool.shares += shares
    pool.balance()
    return pool


def running(pool):
    pool.balance()
    return [share.is_running for share in pool.shares]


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
    del pool.shares[0]
    assert running(pool) == [True, True]


def test_the_youngest_pauses_when_the_pool_fills_and_goes_on_later():
    old, young = Claim(100), Claim(100)
    pool = pool_of(old, young)
    old.written = young.written = 850
    assert running(pool) == [True, True]
    old.written = young.written = 870
    assert running(pool) == [True, False]
    assert running(pool) == [True, False]
    pool.shares.remove(old)
    assert running(pool) == [True]


def test_a_share_is_safe_when_it_is_the_oldest_or_all_limits_fit():
    shares = Claim(100, limit=800), Claim(100, limit=800), Claim(100)
    pool = pool_of(*shares)
    assert [pool.is_safe(share) for share in shares] == [True, True, False]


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
            share = Claim(prompt, limit=length if is_limited else None, is_streamed=is_streamed)
            lengths[share] = min(length, capacity - prompt)
            pool.shares.append(share)
        paused = [share for share in pool.balance() if not share.is_running]
        assert safe.isdisjoint(paused)
        active = [share for share in pool.shares if share.is_running]
        safe.update(filter(pool.is_safe, active))
        for share in active:
            share.written = min(share.written + step, lengths[share])
        assert sum(share.prompt_tokens + share.written for share in active) <= capacity
        pool.shares[:] = [share for share in pool.shares if share.written < lengths[share]]
        if not pool.shares and not arrivals:
            return
    raise AssertionError("a request never ended")
