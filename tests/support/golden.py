"""Launches recorded by Loki (MIT, Copyright (c) 2026 Jean contributors), beside the checkout."""

import functools
import json
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
GOLDEN = ROOT.parent / "shared" / "planner" / "golden.json"

needs_golden = pytest.mark.skipif(
    not GOLDEN.exists(), reason="Loki's recorded launches are not in ../shared/planner"
)


@functools.cache
def golden():
    return json.loads(GOLDEN.read_text("utf-8"))
