"""Go's text/template, with limits on work. It knows nothing of Ollama or of chats.

`parser` reads a source into `nodes`, and `program` compiles those and runs them on `values`.
"""
