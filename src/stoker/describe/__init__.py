"""Models as Ollama describes them, for its routes and for the commands alike."""
