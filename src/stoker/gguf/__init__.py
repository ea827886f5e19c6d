"""Reads GGUF headers, in bounded time and memory and without the tensors."""
