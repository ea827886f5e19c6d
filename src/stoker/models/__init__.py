"""Finds and stores models: in stoker's own store, Ollama's, and Hugging Face's cache.

`store.Store` is the entry point, and gives a `model.Model` for a name. A stored model is a manifest
(`manifests`) of layers, each a blob named by its SHA-256 (`blobs`). To add one, stage its files in
a `Store.workspace`, then `Store.commit` them.
"""
