"""A plan as `stoker plan --json` and `GET /stoker/plan` give it."""

from collections.abc import Sequence
from dataclasses import asdict, replace

from stoker.facts.launch import LaunchPlan, Option, Wishes
from stoker.facts.memory import Use
from stoker.facts.model import Model
from stoker.facts.reports import Note
from stoker.plan.arguments import render


def plan_report(
    model: Model, launch: LaunchPlan, wishes: Wishes, notes: Sequence[Note]
) -> dict[str, object]:
    devices = [
        {"name": device.name, "capacity": device.capacity, **_sizes(device.use)}
        for device in launch.devices
    ]
    return {
        "args": [*launch.engine.command, *render(launch.plan.options)],
        "env": dict(launch.plan.env),
        "notes": [*notes, *launch.plan.notes],
        "memory": _sizes(launch.use),
        "devices": devices,
        "model": model.name,
        "engine": launch.engine.name,
        "kernels": asdict(launch.engine.kernels),
        "context": launch.context,
        "slots": launch.slots,
        "largest_context": launch.largest_context,
        "options": attributed_options(launch, wishes),
    }


def attributed_options(launch: LaunchPlan, wishes: Wishes) -> list[Option]:
    """To the planner, a preset's EXTRA_ARGS and the command line's flags are one list."""
    return [
        replace(option, source="preset", reason="EXTRA_ARGS")
        if option.source == "user" and option not in wishes.options
        else option
        for option in launch.plan.options
    ]


def _sizes(use: Use) -> dict[str, int]:
    return {**asdict(use), "total": use.total}
