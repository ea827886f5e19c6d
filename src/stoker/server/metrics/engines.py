"""Each engine's own /metrics. It may answer only between two batches, which can take minutes."""

import asyncio
import contextlib
import re
from collections.abc import Mapping
from weakref import WeakKeyDictionary

from stoker.errors import StokerError
from stoker.scheduler.instance import Instance

_PATIENCE_SECONDS = 0.5
_COMMENT = re.compile(r"^# (HELP|TYPE) (\S+) .*", re.MULTILINE)
_SAMPLE = re.compile(r"^([a-zA-Z_:][\w:]*)(?:\{(.*)\})? (\S+)$", re.MULTILINE | re.ASCII)
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


class EngineReports:
    def __init__(self) -> None:
        self._latest = WeakKeyDictionary[Instance, str]()
        self._asking: dict[Instance, asyncio.Task[None]] = {}
        """One question at a time, or scrapes would use up a busy engine's HTTP threads."""

    async def fetch(self, instances: Mapping[str, Instance]) -> dict[str, str]:
        """By name. For an engine that does not answer in time, its last answer, if any."""
        for instance in set(instances.values()) - self._asking.keys():
            self._asking[instance] = asyncio.create_task(self._ask(instance))
        if instances:
            asking = [self._asking[instance] for instance in instances.values()]
            await asyncio.wait(asking, timeout=_PATIENCE_SECONDS)
        return {name: self._latest.get(instance, "") for name, instance in instances.items()}

    async def _ask(self, instance: Instance) -> None:
        try:
            with contextlib.suppress(StokerError):
                async with instance.open("/metrics") as reply:
                    self._latest[instance] = await reply.text(errors="replace")
        finally:
            del self._asking[instance]


def labelled(reports: Mapping[str, str]) -> str:
    """As one report, with the label `model`. prometheus_client's parser would rename counters."""
    families: dict[str, dict[str, str]] = {}
    for model, report in reports.items():
        for comment in _COMMENT.finditer(report):
            families.setdefault(comment[2], {})[comment[1]] = comment[0]
        for name, others, value in _SAMPLE.findall(report):
            labels = f'model="{model.translate(_ESCAPES)}"{others and ","}{others}'
            families.setdefault(name, {})[labels] = f"{name}{{{labels}}} {value}"
    return "".join(f"{line}\n" for lines in families.values() for line in lines.values())
