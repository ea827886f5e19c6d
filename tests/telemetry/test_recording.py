"""The recorder's history and bounds, with a clock of the test's own."""

from pathlib import Path

from stoker.models.model import Model
from stoker.server.metrics import labelled, render
from stoker.telemetry.requests import MOST_MODELS, STEP_SECONDS, STEPS, History, Recorder, Work


def model(name):
    return Model(name, (Path("m.gguf"),), None, "file", name, 1, 0)


def test_levels_hold_between_events_and_a_step_shows_its_peak():
    history = History()
    history.change(1 * STEP_SECONDS, running=1)
    history.change(3 * STEP_SECONDS, waiting=2)
    history.change(3 * STEP_SECONDS, waiting=-1)
    history.change(5 * STEP_SECONDS, running=-1, waiting=-1)
    activity = history.activity("m", 6 * STEP_SECONDS)
    assert activity.running[-7:] == [0, 1, 1, 1, 1, 1, 0]
    assert activity.waiting[-7:] == [0, 0, 0, 2, 1, 1, 0]


def test_a_rate_is_weighted_by_time_and_absent_where_nothing_was_written():
    history = History()
    history.add(Work(generated_tokens=11, timed_tokens=10, decode_seconds=1), 0)
    history.add(Work(generated_tokens=10, timed_tokens=10, decode_seconds=3), 0)
    activity = history.activity("m", STEP_SECONDS)
    assert (activity.decode_rate[-2:], activity.generated_tokens[-2:]) == ([5, None], [21, 0])


def test_an_idle_model_leaves_the_activity_but_one_in_a_long_prefill_stays():
    idle, busy, later = History(), History(), STEPS * STEP_SECONDS
    idle.add(Work(generated_tokens=1), 0)
    busy.change(0, running=1)
    assert idle.activity("m", later - 1).generated_tokens[0] == 1
    assert idle.activity("m", later) is None
    assert busy.activity("m", later).running == [1] * STEPS


def test_the_models_are_bounded_and_a_busy_one_is_not_forgotten():
    recorder = Recorder()
    recorder.of(model("busy")).history.change(0, running=1)
    for number in range(2 * MOST_MODELS):
        recorder.of(model(str(number)))
    assert len(recorder.tallies) == MOST_MODELS
    assert recorder.tallies[0].name == "busy"


def test_a_finding_is_counted_under_a_name_that_needs_escaping():
    recorder = Recorder()
    recorder.count_finding(model('my "model"\n'), "cpu-fallback")
    expected = r'stoker_findings_total{code="cpu-fallback",model="my \"model\"\n"} 1.0'
    assert expected in render(recorder.tallies, ()).splitlines()


def test_engines_series_are_merged_under_their_own_names():
    report = '# TYPE a:max counter\na:max {0}\n# TYPE a:b gauge\na:b{{position="1"}} {0}\n'
    reports = {"x": report.format(1), "odd": "<html> no </html>", 'y"': report.format("1e+06")}
    assert labelled(reports).splitlines() == [
        "# TYPE a:max counter",
        'a:max{model="x"} 1',
        r'a:max{model="y\""} 1e+06',
        "# TYPE a:b gauge",
        'a:b{model="x",position="1"} 1',
        r'a:b{model="y\"",position="1"} 1e+06',
    ]


def test_a_histogram_that_only_a_later_report_fills_stays_with_its_type():
    empty, filled = "# TYPE h histogram\n# TYPE g gauge\n", "# TYPE h histogram\nh_sum 2\n"
    assert labelled({"x": empty, "y": filled}, "node").splitlines() == [
        "# TYPE h histogram",
        'h_sum{node="y"} 2',
        "# TYPE g gauge",
    ]
