"""OpenAI's custom tools take free text. A model knows each as a function of one string."""

import contextlib

import msgspec

from stoker.scheduler.instance import Json
from stoker.server.chat_body import function_tool

_KEY = "input"
# A cut may fall inside an escape, of which a surrogate pair is the longest.
_LONGEST_ESCAPE = len(r"\ud83d\ude00")


class Grammar(msgspec.Struct):
    syntax: str = ""
    definition: str = ""


def custom_function(name: str, description: str | None, grammar: Grammar | None) -> Json:
    """The model is shown the grammar, but is not held to it."""
    about = "The tool's whole input, as plain text."
    if grammar and grammar.definition:
        about += f" It follows this {grammar.syntax} grammar:\n{grammar.definition}"
    properties = {_KEY: {"type": "string", "description": about}}
    parameters = {"type": "object", "properties": properties, "required": [_KEY]}
    return function_tool(name, description, parameters)


def custom_arguments(text: str) -> str:
    return msgspec.json.encode({_KEY: text}).decode()


def custom_input(arguments: str) -> str:
    """The text in a call's arguments, as far as it goes if the call was cut short."""
    closed = (arguments[: len(arguments) - cut] + '"}' for cut in range(_LONGEST_ESCAPE))
    for candidate in (arguments, arguments + "}", *closed):
        with contextlib.suppress(msgspec.DecodeError):
            given = msgspec.json.decode(candidate, type=Json)
            # Under a Go template nothing holds the model to the parameter's name.
            values = [given[_KEY]] if _KEY in given else list(given.values())
            return values[0] if len(values) == 1 and isinstance(values[0], str) else arguments
    return ""
