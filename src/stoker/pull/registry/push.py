"""One push: the blobs that the registry lacks, then the manifest."""

import functools
import json
from contextlib import suppress

from stoker.download.failures import with_retries
from stoker.errors import StokerError
from stoker.facts.model import Model
from stoker.facts.reports import OnProgress, Progress
from stoker.pull.registry.repository import (
    OCI_MANIFEST_TYPE,
    Repository,
    blob_progress,
    require_accepted,
)
from stoker.pull.registry.upload import Upload
from stoker.store import Store, oci
from stoker.store.names import Name, parse_name
from stoker.store.rerankers import check_shareable


def push(
    store: Store, model: Model, repository: Repository, streams: int, on_progress: OnProgress
) -> None:
    check_shareable(model)
    export = store.export(model.name)
    holders = _holders(store, model, repository.name)

    def report(blob: oci.ExportedBlob, done: int) -> None:
        on_progress(blob_progress("pushing", blob.digest, done, blob.size))

    with repository.explained():
        for blob in export.blobs:
            upload = Upload(repository, blob, streams)
            upload.run(holders.get(blob.digest), functools.partial(report, blob))
        on_progress(Progress("pushing manifest"))
        with_retries(lambda: _put_manifest(repository, export.manifest))


def _put_manifest(repository: Repository, manifest: bytes) -> None:
    # A model pulled with an OCI manifest keeps it, and a registry checks the type against it.
    media_type = json.loads(manifest).get("mediaType") or OCI_MANIFEST_TYPE
    headers = {"Content-Type": media_type, "Content-Length": str(len(manifest))}
    url = repository.address(f"manifests/{repository.name.tag}")
    require_accepted(repository.request(url, headers, method="PUT", body=lambda: [manifest]))


def _holders(store: Store, model: Model, target: Name) -> dict[str, str]:
    """By a blob's digest, another repository of this registry that is likely to have it."""
    source = store.source(model)
    # The later outranks the earlier: a stored name may never have been pushed.
    clues = [(other.name, other.name) for other in store.models()]
    clues += [(model.parent, model.name), (source.location if source else "", model.name)]
    holders: dict[str, str] = {}
    for there, here in clues:
        with suppress(StokerError):
            name = parse_name(there)
            if name.host.lower() == target.host.lower() and name.repository != target.repository:
                holders |= {blob.digest: name.repository for blob in store.export(here).blobs}
    return holders
