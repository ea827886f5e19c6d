"""One listing from those of all nodes. Pure."""

import re
import statistics
from collections.abc import Callable, Iterator, Mapping

import msgspec

from stoker.runtime.instance import Json

Merge = Callable[[Mapping[str, bytes]], bytes]
"""From the bodies by node."""

_SERIES = re.compile(r"([^{ ]+)\{?(.*)")


def _rows(bodies: Mapping[str, bytes], field: str) -> Iterator[tuple[str, Json]]:
    for node, body in bodies.items():
        yield from ((node, row) for row in msgspec.json.decode(body)[field])


def _once_each(bodies: Mapping[str, bytes], field: str, key: str) -> list[Json]:
    rows: dict[str, Json] = {}
    for _, row in _rows(bodies, field):
        if row[key] not in rows or row.get("status") == {"value": "loaded"}:
            rows[row[key]] = row
    return list(rows.values())


def _with(bodies: Mapping[str, bytes], **fields: list[Json]) -> bytes:
    return msgspec.json.encode(msgspec.json.decode(next(iter(bodies.values()))) | fields)


def deletions(bodies: Mapping[str, bytes]) -> bytes:
    counts = (msgspec.json.decode(body)["deleted"] for body in bodies.values())
    return msgspec.json.encode({"deleted": sum(counts)})


def ollama_models(bodies: Mapping[str, bytes]) -> bytes:
    return _with(bodies, models=_once_each(bodies, "models", "name"))


def openai_models(bodies: Mapping[str, bytes]) -> bytes:
    listed = _once_each(bodies, "models", "name")
    return _with(bodies, data=_once_each(bodies, "data", "id"), models=listed)


def loaded_models(bodies: Mapping[str, bytes]) -> bytes:
    return _with(bodies, models=[row | {"node": node} for node, row in _rows(bodies, "models")])


def activity(bodies: Mapping[str, bytes]) -> bytes:
    """Counts are added up. Rates are of one request, and so are averaged."""
    by_name: dict[str, list[Json]] = {}
    for _, row in _rows(bodies, "models"):
        by_name.setdefault(row.pop("name"), []).append(row)

    def merged(field: str, rows: list[Json]) -> list[float | None]:
        steps = zip(*(row[field] for row in rows), strict=False)
        known = ([value for value in step if value is not None] for step in steps)
        combine = statistics.fmean if field.endswith("_rate") else sum
        return [combine(values) if values else None for values in known]

    models = [
        {"name": name} | {field: merged(field, rows) for field in rows[0]}
        for name, rows in by_name.items()
    ]
    return _with(bodies, models=models)


def metrics(bodies: Mapping[str, bytes]) -> bytes:
    """Each series gets the label `node`, and stays with its family."""
    families: dict[str, dict[str, None]] = {}
    for node, body in bodies.items():
        family = ""
        for line in body.decode().split("\n"):
            if line.startswith("# "):
                family = line.split(" ")[2]
            elif series := _SERIES.match(line):
                name, rest = series.groups()
                line = f'{name}{{node="{node}"{"}" if rest.startswith(" ") else ","}{rest}'
            if line:
                families.setdefault(family, {})[line] = None
    return "".join(f"{line}\n" for lines in families.values() for line in lines).encode()
