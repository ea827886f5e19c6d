"""Choices that fill what the user left unset. None of them changes what a model answers."""
