"""From facts to findings."""

from collections.abc import Sequence

from stoker.diagnose.run import Run
from stoker.facts.findings import Finding


def find(runs: Sequence[Run]) -> list[Finding]:
    """One finding for each cause, root causes first, with their symptoms folded under them."""
    return []
