"""Models from Hugging Face: a GGUF as it is, or safetensors by conversion."""

import re

from stoker.errors import InputError, StokerError
from stoker.facts.model import Model
from stoker.facts.reports import OnProgress, Progress
from stoker.settings import Settings
from stoker.store import Store
from stoker.store.names import is_hub_address, parse_name


def pull_model(
    reference: str,
    settings: Settings,
    on_progress: OnProgress,
    *,
    token: str | None = None,
    revision: str | None = None,
) -> Model:
    """Brings the name up to date with its repository, downloading only what is not on disk."""
    # The network code is loaded only now, so that finding a stored model does not pay for it.
    from stoker.pull.hub import Repository
    from stoker.pull.hub_pull import HubPull

    if not is_hub_address(reference):
        is_repository = re.fullmatch(r"\w[\w.-]*/[\w.:-]+", reference)
        raise InputError(
            f"stoker pulls from Hugging Face, and {reference!r} is not an address there. Use "
            f"hf.co/{reference if is_repository else 'ORG/REPO[:QUANT]'}, or `stoker import` "
            "for your own files."
        )
    name = parse_name(reference)
    if settings.hub_offline:
        raise StokerError(f"HF_HUB_OFFLINE is set, so {name} cannot be pulled. Unset it to pull.")
    on_progress(Progress(f"Looking up {name}"))
    repository = Repository(settings.hub_url, name.repository, token)
    listing = repository.listing(revision)
    return HubPull(Store(settings.paths), name, repository, listing, on_progress).run()
