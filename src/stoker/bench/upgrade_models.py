"""Which of the user's models two engines are compared on."""

import contextlib

from stoker.engine.log import launched_models
from stoker.errors import StokerError
from stoker.facts.engine import Engine
from stoker.facts.model import Model
from stoker.facts.units import GIB
from stoker.gguf import model_facts
from stoker.settings import Settings
from stoker.store import Store, open_file

_SMALL_ON_CPU, _SMALL_ON_GPU = 2 * GIB, 10 * GIB
_MOST_TRIED = 3


def models_to_try(settings: Settings, current: Engine) -> list[Model]:
    """Models that write text first. Of those, the last used that is small, then the smallest."""
    used = launched_models(settings.paths.logs)
    models = {str(model.weights[0]): model for model in Store(settings.paths).models()}
    for path in set(used) - set(models):
        with contextlib.suppress(StokerError, OSError):
            models[path] = open_file(path)
    small = _SMALL_ON_GPU if current.devices else _SMALL_ON_CPU
    ranks = {}
    for path, model in models.items():
        recency = used.index(path) if path in used and model.size <= small else len(used)
        with contextlib.suppress(StokerError, OSError):
            ranks[path] = model_facts(model.weights).kind != "generation", recency, model.size
    return [models[path] for path in sorted(ranks, key=ranks.__getitem__)[:_MOST_TRIED]]
