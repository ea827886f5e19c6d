"""Go's text/template, with limits on work. It knows nothing of Ollama or of chats.

`syntax` reads a source into a tree, and `program` compiles that and runs it on `values`.
"""
