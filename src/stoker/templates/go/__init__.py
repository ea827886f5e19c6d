"""Go's text/template, with bounds. It knows nothing of Ollama or of chats."""
