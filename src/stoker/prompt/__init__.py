"""Pure text work: Modelfiles, Ollama's options, Go templates, and fitting a chat to a context."""
