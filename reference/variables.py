import ast
import inspect
import itertools

from stoker.settings import (
    BYTES,
    DURATION,
    HUB_SWITCH,
    SWITCH,
    TIMEOUT,
    Address,
    Kind,
    PathVariables,
    Settings,
    declared_in,
)

_SECONDS = {"h": 3600, "m": 60, "s": 1}
_UNITS = {DURATION: _SECONDS, TIMEOUT: _SECONDS, BYTES: {"G": 2**30, "M": 2**20}}


def variable_table() -> str:
    rows = ["| Variable | Default | Meaning |", "|---|---|---|"]
    for table in (PathVariables, Settings):
        meanings = _meanings(table)
        for field, variable in declared_in(table).items():
            names = ", ".join(f"`{name}`" for name in variable.names)
            default = _default(getattr(table, field), variable.kind)
            rows.append(f"| {names} | {default} | {meanings[field]} |")
    return "\n".join(rows)


def _meanings(table: type) -> dict[str, str]:
    """The string under each field, which Python does not keep."""
    (definition,) = ast.parse(inspect.getsource(table)).body
    return {
        ast.unparse(first.target): " ".join(ast.literal_eval(second.value).split())[:-1]
        for first, second in itertools.pairwise(ast.iter_child_nodes(definition))
        if isinstance(first, ast.AnnAssign) and isinstance(second, ast.Expr)
    }


def _default(value: object, kind: Kind) -> str:
    match value:
        case bool() if kind in (SWITCH, HUB_SWITCH):
            return "`on`" if value else "`off`"
        case None | False | "" | ():
            return ""
        case Address():
            return f"`{value.host}:{value.port}`"
        case int() | float() if value:
            for unit, size in _UNITS.get(kind, {}).items():
                if value % size == 0:
                    return f"`{int(value // size)}{unit}`"
    return f"`{value}`"
