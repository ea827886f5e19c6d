"""The bodies of the routes that manage models."""

from collections.abc import Mapping
from typing import Any

import msgspec

from stoker.errors import InputError
from stoker.models.model import Instructions, Options, read_options
from stoker.models.names import parse_name
from stoker.templates.modelfile import with_plain_newlines


class Named(msgspec.Struct):
    model: str = ""
    name: str = ""
    """What older clients call `model`."""

    @property
    def target(self) -> str:
        return self.model or self.name


class ShowRequest(Named):
    verbose: bool = False
    system: str = ""
    options: dict[str, Any] = {}


class CopyRequest(msgspec.Struct):
    source: str = ""
    destination: str = ""


class TransferRequest(Named):
    insecure: bool = False
    stream: bool = True


class _Message(msgspec.Struct, omit_defaults=True):
    role: str
    content: str = ""
    thinking: str = ""
    images: list[str] = []
    tool_calls: list[dict[str, Any]] = []
    tool_name: str = ""
    tool_call_id: str = ""


class CreateRequest(Named):
    stream: bool = True
    base: str = msgspec.field(default="", name="from")
    files: dict[str, str] = {}
    adapters: dict[str, str] = {}
    draft_files: dict[str, str] = {}
    quantize: str = ""
    quantization: str = ""
    """What older clients call `quantize`."""
    draft_quantize: str = ""
    remote_host: str = ""
    template: str = ""
    system: str = ""
    license: str | list[str] = []
    parameters: dict[str, Any] = {}
    messages: list[_Message] = []
    renderer: str = ""
    parser: str = ""
    requires: str = ""

    def instructions(self) -> tuple[Instructions, list[str]]:
        """With the names in `parameters` that are no options.

        Ollama's own `create` sends the line endings of the Modelfile as they are.
        """
        parameters, unknown = read_options(self.parameters)
        licenses = [self.license] if isinstance(self.license, str) else self.license
        instructions = Instructions(
            template=with_plain_newlines(self.template),
            system=with_plain_newlines(self.system),
            parameters=_plain_parameters(parameters),
            messages=tuple(map(_plain_message, self.messages)),
            licenses=tuple(map(with_plain_newlines, filter(None, licenses))),
            renderer=self.renderer,
            parser=self.parser,
            requires=self.requires,
        )
        return instructions, unknown


def check_name(text: str, refusal: str = "invalid model name") -> None:
    try:
        parse_name(text)
    except InputError:
        raise InputError(refusal) from None


def _plain_parameters(parameters: Options) -> Options:
    return {
        name: tuple(map(with_plain_newlines, value)) if isinstance(value, tuple) else value
        for name, value in parameters.items()
    }


def _plain_message(message: _Message) -> Mapping[str, Any]:
    plain = {"role": message.role.lower(), "content": with_plain_newlines(message.content)}
    return {**msgspec.to_builtins(message), **plain}
