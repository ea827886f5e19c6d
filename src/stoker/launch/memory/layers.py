"""The former place of these names, until their last importer has moved."""

from stoker.launch.architectures import MOST_LAYERS, Hparams, describe_layers

__all__ = ["MOST_LAYERS", "Hparams", "describe_layers"]
