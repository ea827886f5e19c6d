"""OpenAI's chat, completions and audio. The engine speaks them too, so its own fields pass."""
