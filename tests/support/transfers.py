"""Pulls and pushes whose progress is checked, and models large enough to be split."""

import functools
import random

from stoker.fetch.pull import pull_model, push_model
from stoker.models.manifests import WEIGHTS, Provenance
from stoker.models.names import parse_name
from stoker.models.store import Store
from stoker.notes import ignore_progress
from stoker.settings import load_settings
from stoker.units import MIB
from tests.support.ggufs import model


@functools.cache
def large_model(mebibytes=17):
    """With random weights, so that a part in the wrong place cannot pass."""
    size = mebibytes * MIB
    return model(elements=size // 4)[:-size] + random.Random(mebibytes).randbytes(size)


class Reports(list):
    """Fails the transfer if a blob's progress goes backwards or past its end."""

    def __call__(self, progress):
        if progress.digest:
            before = (p.completed for p in reversed(self) if p.digest == progress.digest)
            assert next(before, 0) <= progress.completed <= progress.total
        self.append(progress)

    @property
    def statuses(self):
        return list(dict.fromkeys(progress.task for progress in self))


def pull(name, on_progress=None, **options):
    on_progress = Reports() if on_progress is None else on_progress
    return pull_model(name, load_settings(), on_progress, **{"insecure": True, **options})


def push(name, on_progress=None):
    on_progress = Reports() if on_progress is None else on_progress
    push_model(name, load_settings(), on_progress, insecure=True)


def store():
    return Store(load_settings().paths)


def stored(name, weights):
    with store().workspace("test", ignore_progress) as workspace:
        files = [workspace.stage_bytes(WEIGHTS, weights)]
        return store().commit(workspace, parse_name(name), files, Provenance("/a test"))
