"""A client of model servers. It knows nothing of click or the terminal.

`model.ModelClient` runs one model, and `management.RemoteModels` manages a server's store. Both
are built on `http.Client`. `stoker.connect` finds the server for a model, or starts one.
"""
