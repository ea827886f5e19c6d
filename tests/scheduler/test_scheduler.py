from stoker.errors import EngineError, QueueFullError
from stoker.scheduler.state import PATIENCE_SECONDS, Demand, Grant, Load, Refuse, Scheduler, Stop

LATE = PATIENCE_SECONDS + 1


def demand(key, ram=4, keep_alive=300, slots=1):
    return Demand(key, {"RAM": ram}, {"RAM": 10}, keep_alive, slots)


def with_idle(*demands, slots=2, max_queue=8):
    """Instances 1, 2, ... loaded, and last used in that order."""
    scheduler = Scheduler(max_queue)
    for number, wanted in enumerate(demands, 1):
        scheduler.request(-number, wanted, 0)
        scheduler.loaded(number, slots, 0)
        scheduler.leave(-number, number / 100)
    return scheduler


def test_one_load_serves_all_waiters():
    scheduler = Scheduler(8)
    assert scheduler.request(1, demand("a"), 0) == [Load(1, 1)]
    assert scheduler.request(2, demand("a"), 0) == []
    assert scheduler.loaded(1, 2, 1) == [Grant(1, 1), Grant(2, 1)]


def test_a_failed_load_answers_all_waiters_and_is_remembered_briefly():
    scheduler, error = Scheduler(8), EngineError("no")
    scheduler.request(1, demand("a"), 0)
    scheduler.request(2, demand("a"), 0)
    assert scheduler.ended(1, error, 1) == [Refuse(1, error), Refuse(2, error)]
    assert scheduler.request(3, demand("a"), 2) == [Refuse(3, error)]
    assert scheduler.request(4, demand("a"), 60) == [Load(2, 4)]


def test_a_load_whose_callers_left_finishes_and_then_expires():
    scheduler = Scheduler(8)
    scheduler.request(1, demand("a", keep_alive=10), 0)
    assert scheduler.leave(1, 1) == []
    assert scheduler.loaded(1, 1, 5) == []
    assert scheduler.next_expiry == 15
    assert scheduler.tick(15) == [Stop(1)]


def test_keep_alive_zero_unloads_only_after_the_request():
    scheduler = Scheduler(8)
    scheduler.request(1, demand("a", keep_alive=0), 0)
    assert scheduler.loaded(1, 1, 1) == [Grant(1, 1)]
    assert scheduler.tick(100) == []
    assert scheduler.leave(1, 101) == [Stop(1)]


def test_the_least_recently_used_goes_and_the_load_waits_for_its_memory():
    scheduler = with_idle(demand("a"), demand("b"))
    assert scheduler.request(1, demand("c"), 1) == [Stop(1, is_eviction=True)]
    assert scheduler.tick(2) == []
    assert scheduler.ended(1, None, 3) == [Load(3, 1)]


def test_a_small_model_is_spared_when_evicting_it_would_not_help():
    scheduler = with_idle(demand("small", ram=1), demand("large", ram=8))
    assert scheduler.request(1, demand("c", ram=6), 1) == [Stop(2, is_eviction=True)]


def test_steady_traffic_overtakes_a_swap_only_for_a_while():
    scheduler = with_idle(demand("a", ram=8))
    scheduler.request(1, demand("a", ram=8), 1)
    assert scheduler.request(2, demand("b"), 1) == []
    assert scheduler.request(3, demand("a", ram=8), 1.5) == [Grant(3, 1)]
    assert scheduler.leave(1, 1 + LATE) == []
    assert scheduler.request(4, demand("a", ram=8), 1 + LATE) == []
    assert scheduler.leave(3, 2 + LATE) == [Stop(1, is_eviction=True)]


def test_a_waiter_that_left_has_nothing_evicted_for_it():
    scheduler = with_idle(demand("a", ram=8))
    scheduler.request(1, demand("a", ram=8), 1)
    scheduler.request(2, demand("b"), 1)
    scheduler.leave(2, LATE)
    assert scheduler.leave(1, LATE + 1) == []


def test_slots_are_granted_in_order_and_light_work_passes():
    scheduler = with_idle(demand("a"))
    assert scheduler.request(1, demand("a"), 1) == [Grant(1, 1)]
    assert scheduler.request(2, demand("a", slots=2), 1) == []
    assert scheduler.request(3, demand("a"), 1) == []
    assert scheduler.request(4, demand("a", slots=0), 1) == [Grant(4, 1)]
    assert scheduler.leave(1, 2) == [Grant(2, 1)]


def test_the_queue_is_bounded():
    scheduler = with_idle(demand("a"), slots=1, max_queue=1)
    scheduler.request(1, demand("a"), 1)
    assert scheduler.request(2, demand("a"), 1) == []
    (refusal,) = scheduler.request(3, demand("a"), 1)
    assert (refusal.ticket, type(refusal.error)) == (3, QueueFullError)


def test_after_a_crash_waiters_get_a_new_instance_and_old_events_change_nothing():
    scheduler = with_idle(demand("a", ram=8), slots=1)
    scheduler.request(1, demand("a", ram=8), 1)
    scheduler.request(2, demand("a", ram=8), 1)
    assert scheduler.crashed(1, 2) + scheduler.leave(1, 2) == []
    assert scheduler.ended(1, None, 3) == [Load(2, 2)]
    assert scheduler.crashed(1, 4) + scheduler.loaded(1, 1, 4) + scheduler.ended(1, None, 4) == []
    assert scheduler.loaded(2, 1, 5) == [Grant(2, 2)]


def test_a_retired_instance_finishes_its_request_while_new_ones_get_another():
    scheduler = with_idle(demand("a"))
    scheduler.request(1, demand("a"), 1)
    assert scheduler.retire(1, 2) == []
    assert scheduler.request(2, demand("a"), 2) == [Load(2, 2)]
    assert scheduler.leave(1, 3) == [Stop(1)]


def test_retiring_during_a_load_serves_those_who_wait_and_then_stops():
    scheduler = Scheduler(8)
    scheduler.request(1, demand("a"), 0)
    assert scheduler.retire(1, 1) == []
    assert scheduler.loaded(1, 1, 2) == [Grant(1, 1)]
    assert scheduler.leave(1, 3) == [Stop(1)]


def test_an_idle_model_makes_way_for_one_that_has_grown():
    scheduler = with_idle(demand("a"), demand("b"))
    assert scheduler.measured(2, {"RAM": 6}, 1) == []
    assert scheduler.measured(2, {"RAM": 7}, 1) == [Stop(1, is_eviction=True)]


def test_closing_answers_waiters_and_stops_a_load():
    scheduler = Scheduler(8)
    scheduler.request(1, demand("a"), 0)
    assert [effect.ticket for effect in scheduler.close()] == [1]
    assert isinstance(scheduler.request(2, demand("a"), 0)[0], Refuse)
    assert scheduler.stop_all() == [Stop(1)]
