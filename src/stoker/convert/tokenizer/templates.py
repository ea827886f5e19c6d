"""Chat templates, from whichever of transformers' places holds them."""

import re

import msgspec

from stoker.convert.documents import check_downloaded, read_optional_json
from stoker.convert.tensors import Metadata
from stoker.convert.tokenizer.files import NamedTemplate, TokenizerFiles
from stoker.files import read_text

TEMPLATE = "chat_template.jinja"
TEMPLATE_JSON = "chat_template.json"
MORE_TEMPLATES = "additional_chat_templates"


class _TemplateFile(msgspec.Struct):
    chat_template: str | list[NamedTemplate] | None = None


def template_metadata(files: TokenizerFiles) -> Metadata:
    templates = {re.sub(r"[^A-Za-z0-9]", "_", name): text for name, text in _named(files).items()}
    metadata: Metadata = {}
    if default := templates.pop("default", None):
        metadata["tokenizer.chat_template"] = default
    if templates:
        metadata["tokenizer.chat_templates"] = sorted(templates)
    return metadata | {f"tokenizer.chat_template.{name}": text for name, text in templates.items()}


def _named(files: TokenizerFiles) -> dict[str, str]:
    folder = files.folder
    if (folder / TEMPLATE).exists():
        paths = {path.stem: path for path in sorted((folder / MORE_TEMPLATES).glob("*.jinja"))}
        paths["default"] = folder / TEMPLATE
        for path in paths.values():
            check_downloaded(path)
        return {name: read_text(path) for name, path in paths.items()}
    separate = read_optional_json(folder / TEMPLATE_JSON, _TemplateFile).chat_template
    found = separate or files.settings.chat_template or []
    if isinstance(found, str):
        return {"default": found}
    return {template.name: template.template for template in found}
