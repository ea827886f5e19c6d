"""The JSON that describes a model: manifests, their small layers, and the body of a `create`."""

import contextlib
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fuzz.mutators import json_mutator
from fuzz.samples import MESSAGES
from fuzz.target import Target, accepted, scratch
from stoker.errors import NotFoundError, StokerError
from stoker.files import load_record
from stoker.inference.messages import with_instructions
from stoker.inference.request import ChatRequest, Message
from stoker.models import manifests
from stoker.models.layers import encode_instructions, read_instructions
from stoker.models.model import OPTIONS, Model, ModelfileInstructions
from stoker.server.ollama.manage import CreateRequest
from stoker.server.ollama.requests import decode
from stoker.templates.modelfile import parse_modelfile, render_modelfile

_MODEL = Model("m", (Path("/m.gguf"),), None, "store", "", 0, 0)
_KINDS = (manifests.WEIGHTS, manifests.TEMPLATE, "application/other", manifests.CONFIG)
_LAYERS = [manifests.Layer(kind, "ab" * 32, 7) for kind in _KINDS]
_MANIFEST = json.loads(manifests.registry_form(_LAYERS, "base:latest").text)
_PARAMETERS = {"stop": ["a\r\n"], "top_p": 0.5, "num_ctx": 512, "use_mmap": False}
_DOCUMENTS = [
    _MANIFEST,
    {"manifests": [_MANIFEST | {"runner": "ggml"}, {"runner": "llamacpp", "digest": "sha256:a"}]},
    {"manifests": [{"digest": _LAYERS[0].digest}]},
    {"format": 1, "name": "m", "layers": list(map(vars, _LAYERS)), "source": {"location": "a"}},
    {"renderer": "r", "requires": "0.1", "remote_host": ""},
    {"from": "a", "system": "s", "license": ["l"], "parameters": _PARAMETERS, "messages": MESSAGES},
    _PARAMETERS,
    MESSAGES,
]
_SEEDS = [json.dumps(document).encode() for document in _DOCUMENTS]
_WORDS = [*OPTIONS, "images", "settings", "registry_form", "mlx", "../a", "sha256-" + "F" * 64]


def _check(data: bytes) -> None:
    for check in (_check_manifest, _check_record, _check_creation):
        with contextlib.suppress(StokerError):
            check(data)
    for kind in (manifests.PARAMS, manifests.MESSAGES, manifests.CONFIG):
        with contextlib.suppress(StokerError):
            _check_usable(_stored([(kind, data)]))


def _check_manifest(data: bytes) -> None:
    def fetch(digest: str) -> bytes:
        raise NotFoundError(digest)

    manifest = manifests.parse_manifest(data, fetch)
    _check_digests(manifest.layers)
    form = manifest.registry_form
    assert form is not None
    again = accepted(lambda: manifests.parse_manifest(form.text.encode(), fetch))
    assert again.layers == manifest.layers
    if [layer.kind for layer in manifest.layers].count(manifests.CONFIG) == 1:
        text = manifests.registry_form(manifest.layers, manifest.parent).text
        assert set(accepted(lambda: manifests.parse_manifest(text.encode(), fetch)).layers) == set(
            manifest.layers
        )


def _check_record(data: bytes) -> None:
    if record := load_record(scratch("record.json", data), manifests.Manifest, 1):
        _check_digests(record.layers)


def _check_digests(layers: Sequence[manifests.Layer]) -> None:
    """Checks that each digest is safe to use as a file's name."""
    assert all(re.fullmatch("[0-9a-f]{64}", layer.sha256) for layer in layers)


def _check_creation(data: bytes) -> None:
    given, _ = decode(data, CreateRequest)[0].instructions()
    stored = _stored(encode_instructions(given))
    assert stored.parameters == given.parameters
    assert len(stored.messages) == len(given.messages)
    _check_usable(stored)


def _stored(contents: Sequence[tuple[str, bytes]]) -> ModelfileInstructions:
    paths = {
        manifests.Layer(kind, f"{number:064}", len(data)): scratch(f"layer-{number}", data)
        for number, (kind, data) in enumerate(contents)
    }
    return read_instructions(list(paths), paths.__getitem__)


def _check_usable(instructions: ModelfileInstructions) -> None:
    with_instructions(ChatRequest([Message("user")]), instructions)
    shown = render_modelfile(replace(_MODEL, instructions=replace(instructions, template="")))
    parse_modelfile(shown)


TARGET = Target(_check, _SEEDS, _WORDS, json_mutator(_SEEDS, _WORDS))
