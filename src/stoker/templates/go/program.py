"""Compiles a template's tree to closures, and runs them.

A template runs on every request, so what the tree alone decides is settled once: which code a node
needs, which slot holds a variable, and whether a call has the right number of arguments.
"""

import functools
import inspect
import sys
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from stoker.templates.go import limits, syntax
from stoker.templates.go.functions import Functions, action_text
from stoker.templates.go.limits import ActionError, TemplateError
from stoker.templates.go.values import (
    Composite,
    Map,
    Pairs,
    Slice,
    Struct,
    is_integer,
    rejoin_bytes,
    type_name,
    valid_utf8,
)

SHORT_CIRCUITS = {"and": False, "or": True}
"""The truth value at which each of these functions stops."""


class RenderState:
    """The state of one rendering. Trees that run with it share its output and its budget."""

    def __init__(self, functions: Functions, chat_characters: int) -> None:
        self.functions = functions
        self.variables: list[Any] = []
        self.depth = 0
        self.budget = limits.RenderBudget(chat_characters)
        limits.budget.set(self.budget)
        self._output: list[str] = []
        self._written = 0

    def write(self, text: str) -> None:
        self._written += len(text)
        self.budget.check_length(self._written)
        self._output.append(text)

    def output(self) -> str:
        return valid_utf8(rejoin_bytes("".join(self._output)))


_Expression = Callable[[Any, RenderState], Any]
"""It takes the dot, and returns a value."""
_Statement = Callable[[Any, RenderState], str | None]
"""It takes the dot, and returns `break` or `continue` to leave an iteration."""


class _Scope:
    """Maps one template's variables to slots while it is compiled. Slot 0 is `$`."""

    def __init__(self, functions: Functions) -> None:
        self.functions = functions
        self.size = 1
        self._slots = ChainMap({"$": 0})

    @contextmanager
    def inner(self) -> Iterator[None]:
        self._slots = self._slots.new_child()
        yield
        self._slots = self._slots.parents

    def slot(self, name: str) -> int | None:
        return self._slots.get(name)

    def declare(self, name: str) -> None:
        self._slots[name] = self.size
        self.size += 1


class CompiledTree:
    """A compiled template. `functions` gives only the signatures; a rendering has its own."""

    def __init__(self, tree: syntax.Tree, functions: Functions) -> None:
        self._functions = functions
        self._definitions = {name: self._template(body) for name, body in tree.definitions.items()}
        self.execute = self._template(tree.body)

    def _template(self, body: syntax.Body) -> Callable[[Any, RenderState], None]:
        scope = _Scope(self._functions)
        statement = self._body(body, scope)

        def execute(dot: Any, run: RenderState) -> None:
            outer, run.variables = run.variables, [dot] + [None] * scope.size
            statement(dot, run)
            run.variables = outer

        return execute

    def _body(self, body: syntax.Body, scope: _Scope) -> _Statement:
        with scope.inner():
            statements = [(node.line, self._node(node, scope)) for node in body]

        def execute(dot: Any, run: RenderState) -> str | None:
            for line, statement in statements:
                try:
                    run.budget.spend(1)
                    if jump := statement(dot, run):
                        return jump
                except ActionError as error:
                    raise TemplateError(line, str(error)) from None
                except RecursionError:
                    raise TemplateError(line, limits.TOO_DEEP) from None
            return None

        return execute

    def _node(self, node: syntax.Node, scope: _Scope) -> _Statement:
        match node:
            case syntax.Text(_, text):
                return lambda dot, run: run.write(text)
            case syntax.Action():
                return _action(node, scope)
            case syntax.Jump(_, keyword):
                return lambda dot, run: keyword
            case syntax.Include():
                return self._include(node, scope)
            case syntax.Branch():
                compile_branch = self._loop if node.keyword == "range" else self._conditional
                with scope.inner():
                    return compile_branch(node, scope)

    def _conditional(self, node: syntax.Branch, scope: _Scope) -> _Statement:
        test = _pipeline(node.pipeline, scope)
        body, otherwise = self._body(node.body, scope), self._body(node.otherwise, scope)
        if node.keyword == "if":
            return lambda dot, run: body(dot, run) if test(dot, run) else otherwise(dot, run)
        return lambda dot, run: body(it, run) if (it := test(dot, run)) else otherwise(dot, run)

    def _loop(self, node: syntax.Branch, scope: _Scope) -> _Statement:
        subject = _pipeline(node.pipeline, scope)
        # The element's slot comes first, and then the key's.
        slots = [scope.slot(name) or 0 for name in reversed(node.pipeline.variables)]
        body, otherwise = self._body(node.body, scope), self._body(node.otherwise, scope)

        def loop(dot: Any, run: RenderState) -> str | None:
            ran, variables = False, run.variables
            for key, element in _iterations(subject(dot, run), len(slots)):
                ran = True
                run.budget.spend(1)
                if slots:
                    variables[slots[-1]] = key
                    variables[slots[0]] = element
                if body(element, run) == "break":
                    break
            # In Go a `break` in the `else` ends this range, and a `continue` reaches the outer one.
            return "continue" if not ran and otherwise(dot, run) == "continue" else None

        return loop

    def _include(self, node: syntax.Include, scope: _Scope) -> _Statement:
        argument = _pipeline(node.pipeline, scope)

        def include(dot: Any, run: RenderState) -> None:
            if node.name not in self._definitions:
                raise ActionError(f"no template named {node.name!r} is defined")
            if run.depth >= limits.DEPTH:
                raise ActionError(limits.TOO_DEEP)
            run.depth += 1
            self._definitions[node.name](argument(dot, run), run)
            run.depth -= 1

        return include


def _action(node: syntax.Action, scope: _Scope) -> _Statement:
    evaluate = _pipeline(node.pipeline, scope)

    def assign(dot: Any, run: RenderState) -> None:
        evaluate(dot, run)

    def write(dot: Any, run: RenderState) -> None:
        value = evaluate(dot, run)
        run.write(value if type(value) is str else action_text(value))

    return assign if node.pipeline.variables else write


def _iterations(value: Any, variables: int) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, Slice):
        return enumerate(value)
    if isinstance(value, Map):
        return value.pairs()
    if isinstance(value, Pairs):
        return value.entries.items() if variables == 2 else enumerate(value.entries)
    if is_integer(value):
        if variables == 2:
            raise ActionError("a range over an integer has only one variable")
        return enumerate(range(value))
    if value is None:
        return ()
    raise ActionError(f"range can't iterate over {type_name(value)}")


def _pipeline(pipeline: syntax.Pipeline, scope: _Scope) -> _Expression:
    piped: list[_Expression] = []
    for command in pipeline.commands:
        piped = [_command(command[0], [*(_operand(o, scope) for o in command[1:]), *piped], scope)]
    evaluate = piped[0]
    for name in pipeline.variables:
        if not pipeline.assigns:
            scope.declare(name)
        evaluate = _stored(evaluate, name, scope.slot(name))
    return evaluate


def _failing(reason: str) -> _Expression:
    """Defers an error until it is reached, as Go does: a branch never taken may hold one."""

    def fail(dot: Any, run: RenderState) -> Any:
        raise ActionError(reason)

    return fail


def _undefined(name: str) -> _Expression:
    return _failing(f'undefined variable "{name}"; declare it with :=')


def _stored(evaluate: _Expression, name: str, slot: int | None) -> _Expression:
    if slot is None:
        return _undefined(name)

    def store(dot: Any, run: RenderState) -> Any:
        value = run.variables[slot] = evaluate(dot, run)
        return value

    return store


def _command(first: syntax.Operand, arguments: Sequence[_Expression], scope: _Scope) -> _Expression:
    if isinstance(first, syntax.FunctionRef):
        return _call(first.name, arguments, scope)
    if arguments:
        return _failing("only a function takes arguments; is a function's name or a ( missing?")
    if first == syntax.Constant(None):
        return _failing("nil is not a command")
    return _operand(first, scope)


def _operand(operand: syntax.Operand, scope: _Scope) -> _Expression:
    match operand:
        case syntax.Constant(value):
            return lambda dot, run: value
        case syntax.Field((name,)):
            return lambda dot, run: _member(dot, name)
        case syntax.Field(names):
            return _members(lambda dot, run: dot, names)
        case syntax.VariableRef(name, names):
            if (slot := scope.slot(name)) is None:
                return _undefined(name)
            return _members(lambda dot, run: run.variables[slot], names)
        case syntax.Chain(base, names):
            return _members(_operand(base, scope), names)
        case syntax.FunctionRef(name):
            return _call(name, (), scope)
        case syntax.Pipeline():
            return _pipeline(operand, scope)


def _members(base: _Expression, names: Sequence[str]) -> _Expression:
    def follow(dot: Any, run: RenderState) -> Any:
        value = base(dot, run)
        if value is None:
            return None
        for name in names:
            if value is None:
                raise ActionError(f"nil pointer evaluating .{name}; test for it with `with`")
            value = _member(value, name)
        return value

    return follow if names else base


def _member(value: Any, name: str) -> Any:
    if isinstance(value, Struct) and name in value.fields:
        return value.fields[name]
    if isinstance(value, Composite) and name in value.methods:
        return value.methods[name](value)
    if isinstance(value, Map):
        return value.entries[name] if name in value.entries else value.missing()
    if value is None:
        return None
    known = f", which has {', '.join(value.fields)}" if isinstance(value, Struct) else ""
    raise ActionError(f"can't evaluate field {name} in type {type_name(value)}{known}")


@functools.cache
def _argument_counts(function: Callable[..., Any]) -> range:
    spec = inspect.getfullargspec(function)
    return range(len(spec.args), sys.maxsize if spec.varargs else len(spec.args) + 1)


def _call(name: str, arguments: Sequence[_Expression], scope: _Scope) -> _Expression:
    if name in SHORT_CIRCUITS and arguments:
        return _short_circuit(arguments, SHORT_CIRCUITS[name])
    if name in SHORT_CIRCUITS or len(arguments) not in _argument_counts(scope.functions[name]):
        return _failing(f"wrong number of args for {name}: got {len(arguments)}")

    def call(dot: Any, run: RenderState) -> Any:
        values, size = [], 0
        for argument in arguments:
            values.append(value := argument(dot, run))
            if type(value) is str:
                size += len(value)
        run.budget.spend(1 + size // 128)
        try:
            result = run.functions[name](*values)
        except ActionError as error:
            raise ActionError(f"error calling {name}: {error}") from None
        if type(result) is str:
            run.budget.check_length(len(result))
            run.budget.spend(len(result) // 128)
        return result

    return call


def _short_circuit(arguments: Sequence[_Expression], stops_at: bool) -> _Expression:
    def decide(dot: Any, run: RenderState) -> Any:
        for argument in arguments:
            value = argument(dot, run)
            if bool(value) is stops_at:
                break
        return value

    return decide
