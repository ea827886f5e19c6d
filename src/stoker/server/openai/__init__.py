"""OpenAI's chat and completions: the engine speaks them, so they are relayed."""
