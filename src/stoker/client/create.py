"""A `create` on another server, which is sent the files that it lacks."""

from collections.abc import Mapping
from pathlib import Path

from stoker.client.management import RemoteModels
from stoker.errors import InputError
from stoker.fetch.create import Creation
from stoker.notes import OnProgress


def create_remotely(
    server: RemoteModels, name: str, creation: Creation, on_progress: OnProgress
) -> None:
    if creation.settings:
        raise InputError(
            "Engine flags and preset keys cannot be sent to a server. Run `stoker create` on its "
            "machine, or leave them out."
        )

    def uploaded(files: Mapping[str, Path | str]) -> dict[str, str]:
        return {file: server.upload(Path(path), on_progress) for file, path in files.items()}

    given = creation.instructions
    fields = {
        "model": name,
        "from": creation.base,
        "files": uploaded(creation.files),
        "adapters": uploaded(creation.adapters),
        "draft_files": uploaded(creation.draft_files),
        "quantize": creation.quantization,
        "draft_quantize": creation.draft_quantization,
        "template": given.template,
        "system": given.system,
        "parameters": given.parameters,
        "messages": given.messages,
        "license": given.licenses,
        "renderer": given.renderer,
        "parser": given.parser,
        "requires": given.requires,
    }
    server.follow(
        "/api/create", {key: value for key, value in fields.items() if value}, on_progress
    )
