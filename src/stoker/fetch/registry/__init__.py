"""The registry protocol, as Ollama speaks it and as plain OCI registries do."""
