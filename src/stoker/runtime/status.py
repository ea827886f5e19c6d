"""What `stoker ps` shows of a model: what its engine reported, not what was planned."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from stoker.facts.memory import RAM
from stoker.facts.status import ModelStatus
from stoker.runtime.resident import Resident
from stoker.runtime.scheduler import Usage


def describe_all(residents: Iterable[tuple[Resident, Usage]], now: float) -> list[ModelStatus]:
    """A generator that also embeds has a second engine, whose memory counts in its one row."""
    rows: list[ModelStatus] = []
    for resident, usage in sorted(residents, key=lambda pair: is_second(pair[0])):
        row = _describe(resident, usage, now)
        same = [i for i, other in enumerate(rows) if (other.id, other.state) == (row.id, row.state)]
        if same and is_second(resident):
            memory = Counter(rows[same[0]].memory) + Counter(row.memory)
            rows[same[0]] = replace(rows[same[0]], memory=dict(memory))
        else:
            rows.append(row)
    return rows


def is_second(resident: Resident) -> bool:
    plan = resident.launch.plan
    return plan.config.embedding and plan.facts.kind == "generation"


def _describe(resident: Resident, usage: Usage, now: float) -> ModelStatus:
    model, instance = resident.model, resident.instance
    status = ModelStatus(
        name=model.name,
        id=model.id,
        state="stopping" if not resident.takes_requests else "loaded" if instance else "loading",
        slots_in_use=usage.slots,
        waiting=usage.waiting,
        expires_in=max(usage.expires_at - now, 0) if usage.expires_at < math.inf else None,
    )
    if instance is None:
        return status
    has_no_gpu = not (instance.launch.plan.engine.devices or instance.placement.buffers)
    return replace(
        status,
        memory={RAM: instance.process.resident_bytes()}
        if has_no_gpu
        else instance.placement.buffers,
        weights=instance.placement.weights,
        gpu_layers=instance.placement.gpu_layers,
        layers=instance.placement.layers,
        context=instance.abilities.context,
        slots=instance.abilities.slots,
        decode_rate=instance.speed.decode_rate,
        prefill_rate=instance.speed.prefill_rate,
        notes=instance.watch.notes,
    )
