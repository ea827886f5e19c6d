"""No plan changes unnoticed."""

import json

from tests.support.plan_matrix import RECORDING, cases, outcome


def test_plans_are_as_recorded(plan):
    recorded = [json.loads(line) for line in RECORDING.read_text().splitlines()]
    assert [tuple(row[:3]) for row in recorded] == cases()
    for *case, expected in recorded:
        assert outcome(plan, *case) == expected, case
