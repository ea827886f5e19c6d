"""Gets models into the store: from registries, Hugging Face, files and Modelfiles.

`pull` downloads from `hub` or a `registry`, once `preflight` has found that the model can work.
`importing` takes local files, and `create` builds on a `modelfile`. All prepare their files in
`staging`, so that a name changes only when its model is whole.
"""
