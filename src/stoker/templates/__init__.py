"""Chat templates and Modelfiles, and the parsers for what a model writes."""
