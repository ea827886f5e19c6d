"""Has moved to `openai`."""
