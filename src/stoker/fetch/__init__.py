"""Gets models into the store: from registries, Hugging Face, files and Modelfiles.

`pull` downloads from the `hub` or a `registry`, once `preflight` has found that the model can work,
and `push` goes the other way, with a `login`. `importing` takes local files, and `create` builds on
a `modelfile`. `settings` changes a stored model's preset keys.
"""
