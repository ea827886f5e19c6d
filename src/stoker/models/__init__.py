"""Models on disk: stoker's own store, Ollama's, and Hugging Face's cache."""
