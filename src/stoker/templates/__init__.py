"""Chat templates and Modelfiles, and the parsers for what a model generates.

`choice` decides between a model's Go template and a Jinja one, which the engine renders itself.
For a Go template, `template` renders the prompt and `output` parses the reply.
"""
