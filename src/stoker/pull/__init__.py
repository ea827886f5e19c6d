"""Getting models into the store: from registries, Hugging Face, files and conversion."""

from stoker.pull.importing import import_model
from stoker.pull.pulling import pull_model, push_model
from stoker.pull.references import find_local, obtain

__all__ = ["find_local", "import_model", "obtain", "pull_model", "push_model"]
