"""The check of this machine."""

from stoker import hardware
from stoker.engine import Engines
from stoker.engine.advising import assess
from stoker.facts.findings import Finding
from stoker.settings import Settings


def check_machine(settings: Settings, *, is_serving: bool = False) -> list[Finding]:
    """Blocks for a second or so, and may run in a thread. A server's own port is no fault."""
    notes = assess(hardware.detect(), Engines(settings).current())
    return [Finding(note.code, note.severity, note.text, (), "") for note in notes]
