"""Finds and stores models: in stoker's `own` store, in `ollama`'s, and as files `in_place`.

`store.Store` is the entry point, and gives a `model.Model` for a name. A stored model is a manifest
(`manifests`) of `layers`, each a blob named by its SHA-256. To add one, stage its files in a
`Store.workspace` (`staging`), then `Store.commit` them.
"""
