"""Gets models into the store: from registries, Hugging Face, files and Modelfiles."""
