"""Holds a reply to its JSON schema: by the engine's grammar where it can, and by a last check."""
