"""Where a model's tuned profiles and its traffic are kept. Names for the same files share them."""

from pathlib import Path

from stoker.settings import Paths


def tuning_folder(paths: Paths, model_identity: str) -> Path:
    return paths.data / "tuning" / model_identity[:32]
