"""The former place of these names, until their last importer has moved."""

from stoker.launch.flags import OWN_FLAGS, SERVER_FLAGS, WITHOUT_EFFECT, beneath

__all__ = ["OWN_FLAGS", "SERVER_FLAGS", "WITHOUT_EFFECT", "beneath"]
