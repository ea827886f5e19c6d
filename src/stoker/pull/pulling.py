"""Pulling and pushing by name: hf.co names go to Hugging Face, all others to a registry.

The network code is imported only when it is needed, so that finding a model does not pay for it.
"""

from stoker.errors import InputError, StokerError
from stoker.facts.model import Model
from stoker.facts.reports import OnProgress, Progress
from stoker.settings import Settings
from stoker.store import Store
from stoker.store.names import Name, parse_name


def pull_model(
    reference: str,
    settings: Settings,
    on_progress: OnProgress,
    *,
    token: str | None = None,
    revision: str | None = None,
    insecure: bool = False,
) -> Model:
    """Brings the name up to date with its repository, downloading only what is not on disk.

    If `on_progress` raises, the pull stops and what has arrived is kept for the next.
    """
    name = parse_name(reference)
    if name.is_on_hub:
        return _pull_from_hub(name, settings, on_progress, token, revision)
    from stoker.describe.templates import fetch_ahead
    from stoker.pull.registry.pull import pull
    from stoker.pull.registry.repository import Repository

    if revision:
        raise InputError(f"Only hf.co names have revisions. Choose a version of {name} by its tag.")
    _check_scheme(reference, insecure)
    repository = Repository(name, settings, insecure=insecure)
    model = pull(Store(settings.paths), repository, settings.max_transfer_streams, on_progress)
    fetch_ahead(model, settings.paths, on_progress)
    return model


def push_model(
    name: str, settings: Settings, on_progress: OnProgress, *, insecure: bool = False
) -> None:
    """Sends a model to the registry that its name gives. If `on_progress` raises, it stops."""
    from stoker.pull.registry.push import push
    from stoker.pull.registry.repository import Repository

    on_progress(Progress("retrieving manifest"))
    _check_scheme(name, insecure)
    store = Store(settings.paths)
    try:
        model = store.find(name)
    except StokerError:
        on_progress(Progress("couldn't retrieve manifest"))
        raise
    target = parse_name(model.name)
    if target.is_on_hub:
        raise InputError(
            f"Hugging Face takes no pushes. Run `stoker cp {target} [HOST/]NAMESPACE/MODEL`, and "
            "push that name."
        )
    repository = Repository(target, settings, insecure=insecure)
    push(store, model, repository, settings.max_transfer_streams, on_progress)


def _check_scheme(reference: str, insecure: bool) -> None:
    if reference.strip().lower().startswith("http://") and not insecure:
        refusal = InputError("insecure protocol http")
        refusal.add_note("Add --insecure to allow it.")
        raise refusal


def _pull_from_hub(
    name: Name, settings: Settings, on_progress: OnProgress, token: str | None, revision: str | None
) -> Model:
    from stoker.pull.hub import Repository
    from stoker.pull.hub_pull import HubPull

    if settings.hub_offline:
        raise StokerError(f"HF_HUB_OFFLINE is set, so {name} cannot be pulled. Unset it to pull.")
    on_progress(Progress(f"Looking up {name}"))
    repository = Repository(settings.hub_url, name.repository, token, settings.max_transfer_streams)
    listing = repository.listing(revision)
    return HubPull(Store(settings.paths), name, repository, listing, on_progress).run()
